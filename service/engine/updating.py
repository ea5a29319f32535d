"""Loading the served model's weights: those that it starts with, and a trainer's in their place."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path
from typing import Any

from latentserve.model.adapter import CONFIG_FILE, Adapter
from latentserve.model.config import ModelConfig, ModelError
from latentserve.model.convert import convert
from latentserve.model.decoder import Decoder
from latentserve.model.fetch import fetch, local_folder
from latentserve.model.weight_files import open_weights, weight_files

MAY_DIFFER = ("eos_token_ids", "tied_head", "fp8_block")  # the engine keeps the end tokens that it started with


@dataclass(frozen=True)
class Origin:
    """Where a decoder came from, and how another like it is loaded."""

    model: str
    commit: str | None
    folder: Path
    config: ModelConfig
    converted: bool  # from the Llama that `model` names, which is what a trainer has
    load: Callable[..., Decoder]

    def with_adapter(self, name: str) -> Decoder:
        load = partial(self.load, dummy=False, kept_as=self.folder)
        adapter = Adapter(_folder(name))
        _check_finite([adapter.path])
        if not self.converted:
            return load(self.folder, adapter=adapter)
        with _converted(fetch(self.model, self.commit), adapter=adapter) as folder:
            return load(folder)

    def updated(self, name: str) -> Decoder:
        """What a fresh start would load: `name` as its model or, if that is an adapter, as its `lora`."""
        if ((folder := _folder(name)) / CONFIG_FILE).exists():
            return self.with_adapter(name)
        new, served = ModelConfig.read(fetch(str(folder))), self.config
        if served.model_type != new.model_type == "llama":  # it may be the source of a converted model
            with _converted(folder, weights=False) as converted:
                new = ModelConfig.read(converted)
        _check_same_shape(new, served, name)
        _check_finite(weight_files(folder))
        return self.load(folder, dummy=False, kept_as=self.folder)


@contextmanager
def _converted(source: Path, **options: Any) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="latentserve-") as temporary:
        convert(str(source), folder := Path(temporary, "model"), durable=False, **options)
        yield folder


def _folder(name: str) -> Path:
    if not (folder := local_folder(str(name))):
        raise ModelError(f"{name} is not a folder. Give the one that the trainer saved.")
    return folder


def _check_same_shape(new: ModelConfig, served: ModelConfig, name: str) -> None:
    for field in fields(served):
        if field.name not in MAY_DIFFER and getattr(new, field.name) != getattr(served, field.name):
            theirs, ours = (str(getattr(config, field.name))[:150] for config in (new, served))
            raise ModelError(f"{name} has another {field.name} than the served model: {theirs}, not {ours}.")


def _check_finite(paths: list[Path]) -> None:
    """A training run that has diverged must not replace weights that work."""
    for path in paths:
        for name in (file := open_weights(path)).names:
            if not file.mapped(name).bfloat16().sum().isfinite():
                raise ModelError(f"{path}: {name} holds NaN or infinity. Give weights from before training diverged.")
