"""All that one server runs: a model that generates, models that encode, or both."""

from dataclasses import asdict, dataclass
from functools import cached_property

from latentserve.kernels.backend import Backend
from latentserve.model.digest import digest_of
from latentserve.model.encoders.spec import EncoderTask
from latentserve.model.errors import ModelError
from latentserve.model.spec import ModelSpec
from latentserve.service.engine.embedder import Embedder, load_encoders
from latentserve.service.engine.engine import Engine
from latentserve.service.engine.loading.start import OnlyEncodes, backend_for
from latentserve.service.engine.options import EngineOptions

FOR_GENERATING = ("lora", "draft_model", "enable_weight_updates", "prefix_cache_dir", "tokenizer", "chat_template")


@dataclass(frozen=True)
class Engines:
    generator: Engine | None
    encoders: dict[EncoderTask, Embedder]  # with no generator, the first is the served model

    @classmethod
    def load(cls, options: EngineOptions) -> "Engines":
        try:
            engine = Engine.load(**asdict(options))
        except OnlyEncodes as error:
            clashing = [name for name in (*FOR_GENERATING, f"{error.kind}_model") if getattr(options, name)]
            for name in (*clashing, *["pipeline_parallel_size"] * (options.stages > 1)):
                problem = f"{options.model} is for {error.kind}, so --{name.replace('_', '-')} has no use."
                raise ModelError(f"{problem} Leave it out.") from error
            return cls(None, load_encoders(options, backend_for(options), served=error.kind))
        return cls(engine, engine.encoders)

    @property
    def all(self) -> list[Engine | Embedder]:
        return [*filter(None, [self.generator]), *self.encoders.values()]

    @property
    def backend(self) -> Backend:
        return self.generator.decoder.backend if self.generator else next(iter(self.encoders.values())).encoder.backend

    @property
    def spec(self) -> ModelSpec:
        """The served model's."""
        return self.generator.decoder.spec if self.generator else next(iter(self.encoders.values())).encoder.spec.model

    @cached_property
    def fingerprint(self) -> str:
        """Of all the models and adapters that it started with. If there is only one, it is that one's."""
        each = (self.generator.fingerprints if self.generator else {}).items()
        named = sorted(
            [
                *((name, one.name) for name, one in each),
                *((kind, one.fingerprint.name) for kind, one in self.encoders.items()),
            ]
        )
        return f"fp_{digest_of(named)[:16]}" if named[1:] else named[0][1]

    def warm_up(self) -> None:
        for engine in self.all:
            engine.warm_up()
