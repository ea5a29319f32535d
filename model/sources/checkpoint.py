"""A folder of weights as transformers saves them, perhaps with an adapter merged in."""

from functools import cached_property
from itertools import product
from pathlib import Path

import torch
from torch import Tensor

from latentserve.kernels.progress import tracked
from latentserve.model.digest import digest_of, file_digest
from latentserve.model.families import describe
from latentserve.model.fields import Fields, ModelError
from latentserve.model.sources.source import Source
from latentserve.model.sources.unchanged import Unchanged
from latentserve.model.sources.weight_files import FLOATS, Stored, check_finite, open_weights, weight_files
from latentserve.model.weights.adapter import Adapter

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


class Checkpoint(Source):
    def __init__(self, folder: Path, adapter: Adapter | None = None, *, update: bool = False) -> None:
        """An `update`, such as one step of a trainer's, must be finite, and leaves nothing in the cache folder."""
        self.folder, self.adapter, self.update, self.unchanged = folder, adapter, update, Unchanged(folder)
        self.naming, self.fp8_block, self.paths = describe(folder).naming, read_fp8_block(folder), weight_files(folder)
        self.stored: dict[str, Stored] = {}
        for path in self.paths:
            tensors = self.naming.applied(open_weights(path, may_change=update))
            for name in sorted(tensors.keys() & self.stored.keys()):
                raise ModelError(f"{path} holds {name}, and so does another shard. They are not of one checkpoint.")
            self.stored |= tensors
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

    def tensor(self, name: str, *shape: int, index: int | None = None) -> Tensor:
        # An adapter changes the head and the embedding apart.
        untied = self.adapter and name == HEAD and name not in self.stored
        values = self._widened(EMBEDDING if untied else name, shape, index)
        if self.update:
            check_finite(values, f"{self.folder}: {name}")
        return self.adapter.merged(name, values) if self.adapter else values

    def _widened(self, name: str, shape: tuple[int, ...], index: int | None) -> Tensor:
        values = self._read(name, shape, index)
        if values.dtype == torch.float8_e4m3fn and self.fp8_block and values.ndim == 2:
            rows, columns = self.fp8_block
            grid = *shape[:-2], -(-shape[-2] // rows), -(-shape[-1] // columns)
            values = values.float()
            for band, own in zip(values.split(rows), self._scales(f"{name}_scale_inv", grid, index), strict=True):
                band *= own.repeat_interleave(columns)[: shape[-1]]
        if values.dtype not in FLOATS:
            raise ModelError(f"{name} is stored as {values.dtype}. Use bf16, fp16, fp32, or fp8 with block scales.")
        return values

    def _scales(self, name: str, shape: tuple[int, ...], index: int | None) -> Tensor:
        scales = self._read(name, shape, index)
        if scales.dtype in (torch.uint8, torch.float8_e8m0fnu):  # a byte stands for 2 ** (byte - 127)
            return scales.view(torch.float8_e8m0fnu).float()
        if scales.dtype not in FLOATS:
            raise ModelError(f"{name} is stored as {scales.dtype}. A scale is bf16, fp16, fp32, or a uint8 exponent.")
        return scales.float()

    def _read(self, name: str, shape: tuple[int, ...], index: int | None) -> Tensor:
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
            if not name.startswith(skipped):
                raise ModelError(f"The weights in {self.folder} hold {name}, which config.json does not call for.")


def read_fp8_block(folder: Path) -> tuple[int, int] | None:
    """The rows and columns that share a scale. Weights that are quantised in any other way are refused."""
    outer = Fields.read(folder / "config.json")
    for config, name in product((outer, outer.section("text_config")), ("quantization_config", "quantization")):
        if config.get(name):
            settings = config.section(name)
            if (method := settings.get("quant_method", "an unnamed method")) != "fp8":
                advice = "Use a bf16 or fp8 release, with --quantization if need be."
                raise ModelError(f"{config.path}: {name} says that the weights are quantised ({method}). {advice}")
            settings.choice("activation_scheme", "dynamic")
            settings.numbers("weight_block_size", 2)
            rows, columns = settings.integers("weight_block_size")
            return rows, columns
    return None
