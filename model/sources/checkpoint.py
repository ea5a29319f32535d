"""A folder of weights as transformers saves them, perhaps with an adapter merged in."""

from functools import cached_property
from pathlib import Path

from torch import Tensor

from latentserve.kernels.blocks import Blocks
from latentserve.kernels.progress import tracked
from latentserve.model.digest import digest_of, file_digest
from latentserve.model.families import describe
from latentserve.model.families.quantization import read_quantization
from latentserve.model.fields import ModelError
from latentserve.model.sources.quantized import gathered
from latentserve.model.sources.source import Source
from latentserve.model.sources.stored import Stored, Values, widened
from latentserve.model.sources.unchanged import Unchanged
from latentserve.model.sources.weight_files import FLOATS, check_finite, open_weights, weight_files
from latentserve.model.weights.adapter import Adapter

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


class Checkpoint(Source):
    def __init__(self, folder: Path, adapter: Adapter | None = None, *, update: bool = False) -> None:
        """An `update`, such as one step of a trainer's, must be finite, and leaves nothing in the cache folder."""
        self.folder, self.adapter, self.update, self.unchanged = folder, adapter, update, Unchanged(folder)
        spec, quantization = describe(folder), read_quantization(folder)
        self.naming, self.quantised = spec.naming, any(spec.stored_bits)
        if quantization and quantization.method == "gguf":
            from latentserve.model.sources.gguf.folder import open_folder  # a bare GPU host lacks its package

            self.paths, stored = open_folder(folder)
            self.stored = self.naming.applied(stored)
        else:
            self.paths = weight_files(folder)
            stored = self._open(self.paths)
            self.stored = gathered(quantization, stored) if quantization else stored
        self.unread = set(self.stored)

    def __contains__(self, name: str) -> bool:
        return name in self.stored or bool(
            self.adapter and name == HEAD and any(map(self.adapter.changes, (HEAD, EMBEDDING)))
        )

    @cached_property
    def file_digests(self) -> list[str]:
        return [file_digest(path, passing=self.update) for path in tracked(self.paths, "Hashing the weights")]

    @property
    def digest(self) -> str:
        return digest_of([*self.file_digests, *([self.adapter.digest] if self.adapter else [])])

    def values(self, name: str, *shape: int, index: int | None = None) -> Values:
        # An adapter changes the head and the embedding apart.
        untied = self.adapter and name == HEAD and name not in self.stored
        values = self._read(EMBEDDING if untied else name, shape, index)
        if isinstance(values, Tensor) and values.dtype not in FLOATS:
            raise ModelError(f"{name} is stored as {values.dtype}, and no quantization_config says how to read that.")
        if self.update:
            check_finite(values.scales if isinstance(values, Blocks) else values, f"{self.folder}: {name}")
        return self.adapter.merged(name, widened(values)) if self.adapter and self.adapter.changes(name) else values

    def _open(self, paths: list[Path]) -> dict[str, Stored]:
        stored: dict[str, Stored] = {}
        for path in paths:
            tensors = self.naming.applied(open_weights(path, may_change=self.update))
            for name in sorted(tensors.keys() & stored.keys()):
                raise ModelError(f"{path} holds {name}, and so does another shard. They are not of one checkpoint.")
            stored |= tensors
        return stored

    def _read(self, name: str, shape: tuple[int, ...], index: int | None) -> Values:
        if name not in self.stored:
            raise ModelError(f"The weights in {self.folder} lack {name}, which config.json calls for.")
        self.unread.discard(name)
        if (stored := self.stored[name]).shape != shape:
            raise ModelError(f"{name} has shape {list(stored.shape)}, but config.json calls for {list(shape)}.")
        return stored.read(index)

    def finish(self) -> None:
        """Call this once all has been read, and before anything made from it is used or kept."""
        self.unchanged.check()
        if self.adapter:
            self.adapter.finish()
        # transformers declares such a layer by default, so one must also have the projection that only they do.
        predicting = [f"model.layers.{layer}." for layer in self.naming.predicting]
        skipped = tuple(layer for layer in predicting if f"{layer}eh_proj.weight" in self.stored)
        # A weight that nothing asked for belongs to a feature that would otherwise be left out in silence.
        for name in sorted(self.unread):
            if not name.startswith(skipped) and not self._is_idle_bias(name):
                raise ModelError(f"The weights in {self.folder} hold {name}, which config.json does not call for.")

    def _is_idle_bias(self, name: str) -> bool:
        """AutoGPTQ gave every module one, of zeros."""
        return self.quantised and name.endswith(".bias") and not widened(self.stored[name].read()).any()
