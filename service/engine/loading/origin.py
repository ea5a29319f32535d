"""Where the served weights came from, and how a trainer's are loaded in their place or beside them."""

import math
import os
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, fields, is_dataclass, replace
from itertools import starmap
from pathlib import Path
from typing import Any

import torch

from latentserve.kernels.backend import Backend
from latentserve.model.adapters.adapter import Adapter, load_adapter
from latentserve.model.adapters.peft import WEIGHT_FILES
from latentserve.model.decoder import Decoder
from latentserve.model.errors import ModelError
from latentserve.model.families.registry import read_model_spec
from latentserve.model.load import load
from latentserve.model.loader.checkpoint import Checkpoint
from latentserve.model.loader.convert import convert
from latentserve.model.loader.fetch import fetch
from latentserve.model.loader.prepare import commit_of
from latentserve.model.pipeline import SINGLE_PROCESS, ModelPart, PipelineGroup
from latentserve.model.quantization.calibration import Calibration
from latentserve.model.spec import ModelSpec, RopeSpec
from latentserve.model.weights.files import ChangeGuard, FileTensor, weight_files
from latentserve.model.weights.source import DummySource, StoredTensor, WeightSource
from latentserve.service.engine.options import EngineOptions
from latentserve.service.engine.sizing import free_memory, update_bytes

MAY_DIFFER = "eos_token_ids", "tied_head", "naming", "stored_bits"  # the engine keeps its first end tokens
FINER_THAN_BF16 = torch.float32, torch.float16


@dataclass(frozen=True)
class Loader:
    """How a stage loads any weights."""

    backend: Backend
    options: EngineOptions
    calibration: Calibration
    part: ModelPart
    peers: PipelineGroup = SINGLE_PROCESS

    def describe(self, folder: Path) -> ModelSpec:
        return read_model_spec(folder, self.options.max_model_len)

    def open(self, folder: Path, *, update: bool = False) -> Checkpoint:
        return Checkpoint(folder, self.describe(folder), self.part, self.peers, update=update)

    def __call__(self, folder: Path, source: WeightSource) -> Decoder:
        settings: dict[str, Any] = {
            "mla_options": self.options.forms,
            "int8_cache": self.options.kv_cache_dtype == "int8",
        }
        return load(
            self.describe(folder), source, self.backend, calibration=self.calibration, part=self.part, **settings
        )


@dataclass(frozen=True)
class Origin:
    commit: str | None
    spec: ModelSpec
    load: Loader
    folder: Path
    file_digests: dict[str, str] | None  # dummy weights have none
    is_default: bool = False  # converted from a Llama, which is what a trainer has

    def replaced(self, name: str) -> tuple[Decoder, "Origin"]:
        """What a fresh start would load, with this folder as its model."""
        with ChangeGuard(folder := trainers_folder(name)):
            self._check_shape(fetch(str(folder)))
            pickles = [path for path in weight_files(folder) if path.suffix == ".bin" and self._on_host]  # read whole
            self._check_room(update_bytes(self.spec, self.load.backend, self.load.part) + _size(pickles))
            weights = self.load.open(folder, update=True)
            self._check_precision(weights)
            decoder = self.load(folder, weights)
        return decoder, Origin(
            commit_of(folder.resolve()), self.spec, self.load, folder.absolute(), weights.file_digests
        )

    def adapter(self, name: str, base: Decoder) -> Adapter:
        folder = trainers_folder(name)
        self._check_room(2 * _size(folder / file for file in WEIGHT_FILES))
        return load_adapter(folder, base, self._served, for_source=self.is_default)

    @property
    def _on_host(self) -> bool:
        return self.load.backend.device.type == "cpu"

    def _served(self) -> WeightSource:
        if self.file_digests is None:
            return DummySource()
        with suppress(ModelError):
            if (weights := self.load.open(self.folder, update=True)).file_digests == self.file_digests:
                return weights
        raise ModelError(
            f"An adapter with whole tensors needs the weights being served, and {self.folder} does not hold them now. "
            "First update to the checkpoint that the adapter was trained on, and leave its folder as it is."
        )

    def _check_shape(self, folder: Path) -> None:
        new, served = self.load.describe(folder), self.spec
        if served.model_type != new.model_type == "llama":  # it may be the source of a converted model
            with tempfile.TemporaryDirectory(prefix="latentserve-") as temporary:
                convert(str(folder), converted := Path(temporary, "model"), weights=False)
                new = self.load.describe(converted)
        if difference := _difference(replace(new, **{name: getattr(served, name) for name in MAY_DIFFER}), served):
            raise ModelError(
                "{} has another {} than the served model: {!s:.150}, not {!s:.150}.".format(folder, *difference)
            )

    def _check_precision(self, weights: Checkpoint) -> None:
        """Refuse to round an update unless a flag asks for it. A small training step would be lost without a sign."""
        options = self.load.options
        if options.dtype != "auto" or options.quantization or self.load.backend.dtype != torch.bfloat16:
            return
        tensors = weights.stored.values()
        finer = [tensor for tensor in tensors if isinstance(tensor, FileTensor) and tensor.dtype in FINER_THAN_BF16]
        # A bf16 checkpoint may keep its norms and routers in fp32, and those are never rounded.
        if 2 * _count_values(finer) > _count_values(tensors):
            raise ModelError(
                f"{weights.folder} holds {finer[0].dtype} weights, and rounding them to bfloat16 would lose most of a "
                "small training step. Start with --dtype float32 to keep it, or with --dtype bfloat16 to have them "
                "rounded, or train an adapter."
            )

    def _check_room(self, needed: int) -> None:
        if needed > (free := free_memory(self.load.backend, self.load.options)):
            raise ModelError(
                f"New weights take {needed / 1e9:.2f} GB beside the old while they load, and {free / 1e9:.2f} GB of "
                "memory is free. Give the server more, lower --kv-cache-tokens, or clear any RAM disk that it uses."
            )


def _count_values(tensors: Iterable[StoredTensor]) -> int:
    return sum(math.prod(tensor.shape) for tensor in tensors)


def _size(files: Iterable[Path]) -> int:
    return sum(path.stat().st_size for path in files if path.exists())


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


def trainers_folder(name: str) -> Path:
    if not name or not (folder := Path(os.path.expanduser(name))).is_dir():
        raise ModelError(f"{name} is not a folder. Give the one that the trainer saved.")
    return folder
