"""Loading the served model's weights: those that it starts with, and a trainer's in their place."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from latentserve.kernels.contract import Backend
from latentserve.model.adapter import CONFIG_FILE, Adapter
from latentserve.model.checkpoint import Checkpoint
from latentserve.model.config import ModelConfig
from latentserve.model.convert import convert
from latentserve.model.decoder import Decoder
from latentserve.model.fetch import fetch, local_folder
from latentserve.model.fields import ModelError
from latentserve.model.sources import DEFAULT_MODEL
from latentserve.model.unchanged import Unchanged
from latentserve.model.weight_files import weight_files
from latentserve.service.engine import machine

MAY_DIFFER = ("eos_token_ids", "tied_head", "fp8_block")  # the engine keeps the end tokens that it started with
CONVERSION_BYTES = 8  # for each weight: in fp32, and again in a temporary folder that may be a RAM disk


class Base(NamedTuple):
    """The checkpoint being served, apart from any adapter."""

    folder: Path
    file_digests: list[str]
    is_default: bool = False  # converted from a Llama, which is what a trainer has


@dataclass(frozen=True)
class Origin:
    """Where a decoder came from, and how another like it is loaded."""

    commit: str | None
    config: ModelConfig
    backend: Backend
    load: Callable[..., Decoder]
    base: Base

    def with_adapter(self, name: str) -> Decoder:
        adapter = Adapter(_folder(name))
        if self.base.is_default:
            with _converted(fetch(DEFAULT_MODEL, self.commit), adapter=adapter) as merged:
                return self.load(merged, weights=Checkpoint(merged, update=True))
        with Unchanged(self.base.folder), adapter.unchanged:
            weights = self._served(self.base.folder, adapter)
            self._check_shape(self.base.folder)
            return self.load(self.base.folder, weights=weights)

    def updated(self, name: str) -> tuple[Decoder, "Origin"]:
        """What a fresh start would load: `name` as its model or, if that is an adapter, as the served one's `lora`."""
        folder = _folder(name)
        try:
            return self._adapted(name) if (folder / CONFIG_FILE).exists() else self._replaced(folder)
        except (MemoryError, torch.OutOfMemoryError) as error:
            raise ModelError(f"Memory ran out while {name} was loaded. Lower --kv-cache-tokens.") from error

    def _adapted(self, name: str) -> tuple[Decoder, "Origin"]:
        self._check_room(self.base.folder, CONVERSION_BYTES * self.config.weight_count * self.base.is_default)
        if self.base.is_default and not self.commit:  # so only its conversion can show that this source is the one
            with _converted(fetch(DEFAULT_MODEL)) as plain:
                self._served(plain)
        return self.with_adapter(name), self

    def _replaced(self, folder: Path) -> tuple[Decoder, "Origin"]:
        with Unchanged(folder):
            self._check_shape(fetch(str(folder)))
            self._check_room(folder)
            decoder = self.load(folder, weights=(weights := Checkpoint(folder, update=True)))
        return decoder, replace(self, base=Base(folder.absolute(), weights.file_digests))

    def _served(self, folder: Path, adapter: Adapter | None = None) -> Checkpoint:
        with suppress(ModelError):
            if (weights := Checkpoint(folder, adapter, update=True)).file_digests == self.base.file_digests:
                return weights
        raise ModelError(
            f"An adapter is merged into the weights being served, and {self.base.folder} does not hold them now. "
            "First update to the checkpoint that the adapter was trained on, and leave its folder as it is."
        )

    def _check_shape(self, folder: Path) -> None:
        new, served = ModelConfig.read(folder), self.config
        if served.model_type != new.model_type == "llama":  # it may be the source of a converted model
            with _converted(folder, weights=False) as converted:
                new = ModelConfig.read(converted)
        for field in fields(served):
            if field.name not in MAY_DIFFER and getattr(new, field.name) != getattr(served, field.name):
                theirs, ours = (str(getattr(config, field.name))[:150] for config in (new, served))
                raise ModelError(f"{folder} has another {field.name} than the served model: {theirs}, not {ours}.")

    def _check_room(self, folder: Path, more: int = 0) -> None:
        if self.backend.device.type == "cpu":  # a pickle is read whole
            more += sum(path.stat().st_size for path in weight_files(folder) if path.suffix == ".bin" and path.exists())
        needed, free = update_bytes(self.config, self.backend) + more, machine.free_memory(self.backend.device)
        if needed > free:
            raise ModelError(
                f"New weights take {needed / 1e9:.2f} GB beside the old while they load, and {free / 1e9:.2f} GB of "
                "memory is free. Give the server more, lower --kv-cache-tokens, or clear any RAM disk that it uses."
            )


def update_bytes(config: ModelConfig, backend: Backend) -> int:
    """A second set of weights, and the largest matrix in fp32 before it is packed."""
    return int(config.weight_count * backend.bytes_per_weight) + 4 * config.vocab_size * config.hidden_size


@contextmanager
def _converted(source: Path, **options: Any) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="latentserve-") as temporary:
        convert(str(source), folder := Path(temporary, "model"), durable=False, **options)
        yield folder


def _folder(name: str) -> Path:
    if not (folder := local_folder(str(name))):
        raise ModelError(f"{name} is not a folder. Give the one that the trainer saved.")
    return folder
