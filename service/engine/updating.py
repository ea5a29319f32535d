"""Loading the served model's weights: those that it starts with, and a trainer's in their place."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, fields, is_dataclass, replace
from itertools import starmap
from pathlib import Path
from typing import Any, NamedTuple

import torch

from latentserve.kernels.contract import Backend
from latentserve.model.conversion.convert import convert
from latentserve.model.decoder import Decoder
from latentserve.model.families import describe
from latentserve.model.fields import ModelError
from latentserve.model.load import load
from latentserve.model.sizes import sizes_of
from latentserve.model.sources.checkpoint import Checkpoint
from latentserve.model.sources.fetch import fetch, local_folder
from latentserve.model.sources.prepare import DEFAULT_MODEL
from latentserve.model.sources.source import Source
from latentserve.model.sources.unchanged import Unchanged
from latentserve.model.sources.weight_files import weight_files
from latentserve.model.spec import ModelSpec, RopeSpec
from latentserve.model.weights.adapter import CONFIG_FILE, Adapter
from latentserve.model.weights.calibration import Calibration
from latentserve.service.engine import machine
from latentserve.service.engine.options import EngineOptions
from latentserve.service.engine.sizing import update_bytes

MAY_DIFFER = (
    "eos_token_ids",
    "tied_head",
    "naming",
    "stored_bits",
)  # the engine keeps the end tokens that it started with
CONVERSION_BYTES = 8  # for each weight: in fp32, and again in a temporary folder that may be a RAM disk


class Base(NamedTuple):
    """The checkpoint being served, apart from any adapter."""

    folder: Path
    file_digests: list[str]
    is_default: bool = False  # converted from a Llama, which is what a trainer has


@dataclass(frozen=True)
class Loader:
    """How an engine loads any weights."""

    backend: Backend
    options: EngineOptions
    calibration: Calibration

    def describe(self, folder: Path) -> ModelSpec:
        return describe(folder, self.options.max_model_len)

    def __call__(self, folder: Path, source: Source) -> Decoder:
        settings: dict[str, Any] = {"forms": self.options.forms, "int8_cache": self.options.kv_cache_dtype == "int8"}
        return load(self.describe(folder), source, self.backend, calibration=self.calibration, **settings)


@dataclass(frozen=True)
class Origin:
    """Where a decoder came from, and how another like it is loaded."""

    commit: str | None
    spec: ModelSpec
    load: Loader
    base: Base

    def with_adapter(self, name: str) -> Decoder:
        adapter = Adapter(_folder(name), self.spec.naming)
        if self.base.is_default:
            with _converted(fetch(DEFAULT_MODEL, self.commit), adapter=adapter) as merged:
                return self.load(merged, Checkpoint(merged, update=True))
        with Unchanged(self.base.folder), adapter.unchanged:
            weights = self._served(self.base.folder, adapter)
            self._check_shape(self.base.folder)
            return self.load(self.base.folder, weights)

    def updated(self, name: str) -> tuple[Decoder, "Origin"]:
        """What a fresh start would load: `name` as its model or, if that is an adapter, as the served one's `lora`."""
        folder = _folder(name)
        try:
            return self._adapted(name) if (folder / CONFIG_FILE).exists() else self._replaced(folder)
        except (MemoryError, torch.OutOfMemoryError) as error:
            raise ModelError(f"Memory ran out while {name} was loaded. Lower --kv-cache-tokens.") from error

    def _adapted(self, name: str) -> tuple[Decoder, "Origin"]:
        self._check_room(self.base.folder, CONVERSION_BYTES * sizes_of(self.spec).total * self.base.is_default)
        if self.base.is_default and not self.commit:  # so only its conversion can show that this source is the one
            with _converted(fetch(DEFAULT_MODEL)) as plain:
                self._served(plain)
        return self.with_adapter(name), self

    def _replaced(self, folder: Path) -> tuple[Decoder, "Origin"]:
        with Unchanged(folder):
            self._check_shape(fetch(str(folder)))
            self._check_room(folder)
            decoder = self.load(folder, weights := Checkpoint(folder, update=True))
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
        new, served = self.load.describe(folder), self.spec
        if served.model_type != new.model_type == "llama":  # it may be the source of a converted model
            with _converted(folder, weights=False) as converted:
                new = self.load.describe(converted)
        if difference := _difference(replace(new, **{name: getattr(served, name) for name in MAY_DIFFER}), served):
            raise ModelError(
                "{} has another {} than the served model: {!s:.150}, not {!s:.150}.".format(folder, *difference)
            )

    def _check_room(self, folder: Path, more: int = 0) -> None:
        backend = self.load.backend
        if backend.device.type == "cpu":  # a pickle is read whole
            more += sum(path.stat().st_size for path in weight_files(folder) if path.suffix == ".bin" and path.exists())
        needed, free = update_bytes(self.spec, backend) + more, machine.free_memory(backend.device)
        if needed > free:
            raise ModelError(
                f"New weights take {needed / 1e9:.2f} GB beside the old while they load, and {free / 1e9:.2f} GB of "
                "memory is free. Give the server more, lower --kv-cache-tokens, or clear any RAM disk that it uses."
            )


def _difference(theirs: Any, ours: Any, name: str = "") -> tuple[str, Any, Any] | None:
    """The first part of two specs that differs, by its name."""
    if theirs == ours:
        return None
    if is_dataclass(ours) and type(theirs) is type(ours) and not isinstance(ours, RopeSpec):
        names = sorted((field.name for field in fields(ours)), key="scale".__eq__)  # a scale follows from the others
        parts = [(getattr(theirs, name), getattr(ours, name), name) for name in names]
        return next(filter(None, starmap(_difference, parts)))
    if name != "layers":
        return name, theirs, ours
    return next(filter(None, map(_difference, theirs, ours)), ("number of layers", len(theirs), len(ours)))


@contextmanager
def _converted(source: Path, **options: Any) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="latentserve-") as temporary:
        convert(str(source), folder := Path(temporary, "model"), durable=False, **options)
        yield folder


def _folder(name: str) -> Path:
    if not (folder := local_folder(str(name))):
        raise ModelError(f"{name} is not a folder. Give the one that the trainer saved.")
    return folder
