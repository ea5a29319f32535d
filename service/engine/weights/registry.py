"""The weight registry: the checkpoints and LoRA adapters that a process has loaded, and loading more while it serves.

Each has an id, which is the same on every pipeline stage. Loading changes nothing for requests until `switching.py`
makes the result active.
"""

import logging
import math
import os
import tempfile
import threading
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, fields, is_dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch

from latentserve.kernels.backend import Backend
from latentserve.model.decoder import Decoder
from latentserve.model.errors import ModelError
from latentserve.model.families.registry import read_model_spec
from latentserve.model.load import load
from latentserve.model.loader.checkpoint import Checkpoint
from latentserve.model.loader.convert import convert
from latentserve.model.loader.fetch import ADAPTER_FILE, fetch
from latentserve.model.loader.prepare import commit_of
from latentserve.model.lora.adapter import LoRAAdapter, load_adapter
from latentserve.model.lora.peft import WEIGHT_FILES
from latentserve.model.pipeline import SINGLE_PROCESS, ModelPart, PipelineGroup
from latentserve.model.quantization.calibration import Calibration
from latentserve.model.spec import ModelSpec, RopeSpec
from latentserve.model.vision.load import find_tower
from latentserve.model.vision.spec import VisionSpec
from latentserve.model.vision.tower import VisionTower, tower_bytes
from latentserve.model.weights.files import ChangeGuard, FileTensor, weight_files
from latentserve.model.weights.source import DummySource, StoredTensor, WeightSource
from latentserve.service.engine.memory_plan import free_memory, update_bytes
from latentserve.service.engine.options import EngineOptions
from latentserve.service.engine.sequence import LoRARef
from latentserve.service.engine.weights.mtp import with_mtp_head

DEFAULT_ADAPTER = ""  # the name of an adapter that applies to the served model itself
# The fields of `ModelSpec` that a new checkpoint may change. The engine keeps the EOS tokens that it started with.
MAY_DIFFER_IN_UPDATE = ("eos_token_ids", "tied_head", "naming", "stored_bits")
FINER_THAN_BF16 = (torch.float32, torch.float16)

logger = logging.getLogger("latentserve")


class WeightSet(NamedTuple):
    """A checkpoint, with the LoRA adapters that requests can choose on top of it."""

    checkpoint_id: int
    adapters: dict[str, LoRARef]  # by name
    commit: str | None = None  # of the checkpoint, on the hub

    @property
    def ids(self) -> set[int]:
        return {self.checkpoint_id, *(lora.id for lora in self.adapters.values())}


class AdapterFolder(NamedTuple):
    """Where an adapter can be read again."""

    path: str
    digest: str  # of the adapter that was read from it


@dataclass(frozen=True)
class WeightLoader:
    """Loads one pipeline stage's part of any checkpoint, as the engine's options say."""

    backend: Backend
    options: EngineOptions
    calibration: Calibration
    part: ModelPart
    pipeline: PipelineGroup = SINGLE_PROCESS

    def read_spec(self, folder: Path) -> ModelSpec:
        return read_model_spec(folder, self.options.max_model_len)

    def open(self, folder: Path, *, update: bool = False) -> Checkpoint:
        return Checkpoint(folder, self.read_spec(folder), self.part, self.pipeline, update=update)

    def load(self, folder: Path, source: WeightSource) -> Decoder:
        return load(
            self.read_spec(folder),
            source,
            self.backend,
            calibration=self.calibration,
            part=self.part,
            mla_options=self.options.mla_options,
            int8_cache=self.options.kv_cache_dtype == "int8",
        )


@dataclass(frozen=True)
class CheckpointOrigin:
    """Where the served checkpoint came from, which decides what may replace it or be applied to it."""

    loader: WeightLoader
    spec: ModelSpec
    folder: Path
    commit: str | None
    file_digests: dict[str, str] | None  # dummy weights have none
    is_default: bool = False  # the default model is a converted Llama, and its adapters are trained on that Llama
    loads_mtp_head: bool = False  # the server started with an MTP head, so the memory plan has room for one
    vision: VisionSpec | None = None  # of the tower that this stage started with

    def load_replacement(self, path: str) -> tuple[Decoder, VisionTower | None, "CheckpointOrigin"]:
        """Load what a fresh start would, with this folder as its model."""
        folder = _local_folder(path)
        with ChangeGuard(folder):
            self._check_same_shape(fetch(str(folder)))
            needed = update_bytes(self.spec, self.loader.backend, self.loader.part)
            if self.loader.backend.device.type == "cpu":  # a pickled file is read whole
                needed += _total_size(file for file in weight_files(folder) if file.suffix == ".bin")
            if self.vision:
                needed += tower_bytes(self.vision, self.loader.backend)
            self._check_memory(needed)
            tower = self._load_replacement_tower(folder) if self.vision else None
            checkpoint = self.loader.open(folder, update=True)
            self._check_precision(checkpoint)
            decoder = self.loader.load(folder, checkpoint)
            if self.loads_mtp_head:
                decoder = with_mtp_head(decoder, folder, self.loader.options, update=True)
                if not decoder.mtp_head:
                    logger.info("The weights in %s are served without an MTP head.", folder)
        commit = commit_of(folder.resolve())
        digests = checkpoint.file_digests
        return (
            decoder,
            tower,
            replace(self, folder=folder.absolute(), commit=commit, file_digests=digests, is_default=False),
        )

    def load_adapter(self, path: str, base: Decoder) -> LoRAAdapter:
        folder = _local_folder(path)
        self._check_memory(2 * _total_size(folder / name for name in WEIGHT_FILES))
        return load_adapter(folder, base, self._reopen, trained_on_llama=self.is_default)

    def _load_replacement_tower(self, folder: Path) -> VisionTower:
        files = find_tower(str(folder), None, folder)
        if files is None:
            raise ModelError(
                f"{folder} has no vision tower, and the served model has one. Save the whole model with its "
                "processor, or start with --language-model-only."
            )
        if difference := _first_difference(files.spec, self.vision):
            name, new, served = difference
            raise ModelError(f"{folder} has a vision tower with another {name}: {new!s:.150}, not {served!s:.150}.")
        return VisionTower.load(files.spec, files.open(), self.loader.backend)

    def _reopen(self) -> WeightSource:
        """Open the served checkpoint again, for an adapter that replaces some of its tensors."""
        if self.file_digests is None:
            return DummySource()
        with suppress(ModelError):
            checkpoint = self.loader.open(self.folder, update=True)
            if checkpoint.file_digests == self.file_digests:
                return checkpoint
        raise ModelError(
            f"An adapter with whole tensors needs the weights being served, and {self.folder} does not hold them now. "
            "First update to the checkpoint that the adapter was trained on, and leave its folder as it is."
        )

    def _check_same_shape(self, folder: Path) -> None:
        spec = self.loader.read_spec(folder)
        if spec.model_type == "llama" and self.spec.model_type != "llama":  # it may be the source of a converted model
            with tempfile.TemporaryDirectory(prefix="latentserve-") as temporary:
                converted = Path(temporary, "model")
                convert(str(folder), converted, weights=False)
                spec = self.loader.read_spec(converted)
        spec = replace(spec, **{name: getattr(self.spec, name) for name in MAY_DIFFER_IN_UPDATE})
        if difference := _first_difference(spec, self.spec):
            name, new, served = difference
            raise ModelError(f"{folder} has another {name} than the served model: {new!s:.150}, not {served!s:.150}.")

    def _check_precision(self, checkpoint: Checkpoint) -> None:
        """Refuse to round an update unless a flag asks for it. A small training step would be lost without a sign."""
        options = self.loader.options
        if options.dtype != "auto" or options.quantization or self.loader.backend.dtype != torch.bfloat16:
            return
        tensors = checkpoint.stored.values()
        finer = [tensor for tensor in tensors if isinstance(tensor, FileTensor) and tensor.dtype in FINER_THAN_BF16]
        # A bf16 checkpoint may keep its norms and routers in fp32, and those are never rounded.
        if 2 * _count_values(finer) > _count_values(tensors):
            raise ModelError(
                f"{checkpoint.folder} holds {finer[0].dtype} weights, and rounding them to bfloat16 would lose most of "
                "a small training step. Start with --dtype float32 to keep it, or with --dtype bfloat16 to have them "
                "rounded, or train an adapter."
            )

    def _check_memory(self, needed: int) -> None:
        free = free_memory(self.loader.backend, self.loader.options)
        if needed > free:
            raise ModelError(
                f"New weights take {needed / 1e9:.2f} GB beside the old while they load, and {free / 1e9:.2f} GB of "
                "memory is free. Give the server more, lower --kv-cache-tokens, or clear any RAM disk that it uses."
            )


class WeightRegistry:
    """Loads weights on every pipeline stage together, from any thread. If a load fails on one stage, none keeps it."""

    def __init__(
        self,
        decoder: Decoder,
        origin: CheckpointOrigin | None = None,
        pipeline: PipelineGroup = SINGLE_PROCESS,
        tower: VisionTower | None = None,
    ) -> None:
        self.origin = origin  # of the latest checkpoint
        self.pipeline = pipeline
        self.checkpoints = {0: decoder}  # by id, until the executor releases them
        self.adapters: dict[int, LoRAAdapter] = {}  # likewise
        self.towers = WeakKeyDictionary[Decoder, VisionTower]({decoder: tower} if tower else {})  # on the first stage
        self.latest = WeightSet(0, {}, origin.commit if origin else None)
        self._last_id = 0
        self._persistent: dict[str, AdapterFolder] = {}  # by name, the adapters that a new checkpoint gets again
        self._lock = threading.Lock()

    def load_update(self, path: str) -> WeightSet:
        """Load what a trainer has saved: a checkpoint of the same shape, or a peft adapter for the served model."""
        if (_local_folder(path) / ADAPTER_FILE).exists():
            return self.load_adapter(DEFAULT_ADAPTER, path)
        return self._load_on_every_stage(path, {})

    def load_adapter(self, name: str, path: str) -> WeightSet:
        return self._load_on_every_stage(None, {name: path})

    def unload_adapter(self, name: str) -> WeightSet:
        return self._load_on_every_stage(None, {name: None})

    def load_initial_adapters(self, paths: dict[str, str]) -> None:
        """Load the adapters given with `--lora`. Every stage calls this, with its own paths."""
        self._load(None, dict(paths), initial=True)

    def follow_next_load(self) -> None:
        """On a later stage, wait for the first stage's next load, and do this stage's part of it."""
        self._load_on_every_stage(None, {})

    def _load_on_every_stage(self, checkpoint_path: str | None, adapter_paths: dict[str, str | None]) -> WeightSet:
        """Run `_load` on all stages together, with the first stage's arguments."""
        with self._lock:
            checkpoint_path, adapter_paths = self.pipeline.gather([checkpoint_path, adapter_paths])[0]
            return self._load(checkpoint_path, adapter_paths)

    def _load(
        self, checkpoint_path: str | None, adapter_paths: dict[str, str | None], *, initial: bool = False
    ) -> WeightSet:
        """Load a checkpoint, or else adapters by their folders. An adapter whose folder is None is unloaded."""
        origin = self.origin
        if not origin:
            raise ModelError("Only an engine from Engine.load can take new weights.")
        origin.loader.backend.begin_load()
        last_id = self._last_id
        checkpoint_id = self.latest.checkpoint_id
        decoder = self.checkpoints[checkpoint_id]
        new_adapters: dict[int, LoRAAdapter] = {}
        try:
            with self.pipeline.together():
                if checkpoint_path is None:
                    refs = {name: lora for name, lora in self.latest.adapters.items() if name not in adapter_paths}
                    paths = {name: path for name, path in adapter_paths.items() if path is not None}
                    by_name = {name: origin.load_adapter(path, decoder) for name, path in paths.items()}
                else:
                    decoder, tower, origin = origin.load_replacement(checkpoint_path)
                    if tower:
                        self.towers[decoder] = tower
                    last_id += 1
                    checkpoint_id = last_id
                    refs = {}
                    by_name = {name: _reload(origin, decoder, name, saved) for name, saved in self._persistent.items()}
                for name, adapter in by_name.items():
                    last_id += 1
                    new_adapters[last_id] = adapter
                    refs[name] = self._agree_on(last_id, adapter, decoder)
                persistent = self._persistent_after(adapter_paths, refs, initial)
        except (MemoryError, torch.OutOfMemoryError) as error:
            raise ModelError("Memory ran out while the weights were loaded. Lower --kv-cache-tokens.") from error
        self.checkpoints[checkpoint_id] = decoder
        self.adapters.update(new_adapters)
        self.origin = origin
        self.latest = WeightSet(checkpoint_id, refs, origin.commit)
        self._persistent = persistent
        self._last_id = last_id
        self.pipeline.gather(None)  # a barrier: no step may use the new ids before every stage has their weights
        return self.latest

    def _persistent_after(
        self, adapter_paths: dict[str, str | None], refs: dict[str, LoRARef], initial: bool
    ) -> dict[str, AdapterFolder]:
        """Return the adapters that a new checkpoint gets again: the named ones, and the default one of `--lora`."""
        persistent = dict(self._persistent)
        for name, path in adapter_paths.items():
            if path:
                folder = str(_local_folder(path).absolute())
                is_same_folder = name in persistent and persistent[name].path == folder
                if name != DEFAULT_ADAPTER or initial or is_same_folder:
                    persistent[name] = AdapterFolder(folder, refs[name].digest)
            elif name != DEFAULT_ADAPTER:
                persistent.pop(name, None)
        return persistent

    def _agree_on(self, lora_id: int, adapter: LoRAAdapter, base: Decoder) -> LoRARef:
        """Check that every stage has loaded the same adapter."""
        replaces_tensors = adapter.decoder is not base
        digests, replacing = zip(*self.pipeline.gather([adapter.digest, replaces_tensors]), strict=True)
        if len(set(digests)) > 1:
            raise ModelError("The stages have different adapters under one name. Give each machine the same files.")
        return LoRARef(lora_id, adapter.digest, needs_own_batch=any(replacing))


def _reload(origin: CheckpointOrigin, base: Decoder, name: str, saved: AdapterFolder) -> LoRAAdapter:
    """Read an adapter again for a new checkpoint. It must have the digest that it had."""
    what = f"The adapter {name!r}" if name else "The adapter of --lora"
    problem = f"{what} must be read again from {saved.path}"
    advice = f"{'Unload it first' if name else 'Start without that flag'}, or restore its files."
    try:
        adapter = origin.load_adapter(saved.path, base)
    except (ModelError, OSError) as error:
        raise ModelError(f"{problem}, and cannot be. {advice} {error}") from error
    if adapter.digest != saved.digest:
        raise ModelError(f"{problem}, which now holds another. {advice}")
    return adapter


def _local_folder(path: str) -> Path:
    folder = Path(os.path.expanduser(path))
    if not path or not folder.is_dir():
        raise ModelError(f"{path} is not a folder. Give the one that the trainer saved.")
    return folder


def _count_values(tensors: Iterable[StoredTensor]) -> int:
    return sum(math.prod(tensor.shape) for tensor in tensors)


def _total_size(files: Iterable[Path]) -> int:
    return sum(file.stat().st_size for file in files if file.exists())


def _first_difference(new: Any, served: Any, name: str = "") -> tuple[str, Any, Any] | None:
    """Return the name and the two values of the first part in which two specs differ."""
    if new == served:
        return None
    if is_dataclass(served) and type(new) is type(served) and not isinstance(served, RopeSpec):
        # A scale follows from other fields, so it is blamed last.
        names = sorted((field.name for field in fields(served)), key=lambda name: name == "scale")
        differences = (_first_difference(getattr(new, name), getattr(served, name), name) for name in names)
        return next(filter(None, differences))
    if name == "layers":
        differences = (_first_difference(*layers) for layers in zip(new, served, strict=False))
        return next(filter(None, differences), ("number of layers", len(new), len(served)))
    return name, new, served
