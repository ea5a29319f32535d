"""An `mmproj` file, in which llama.cpp keeps a GGUF model's vision tower: its metadata as a config, and its tensors."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import torch
from torch import Tensor

from latentserve.model.config import Config
from latentserve.model.digest import digest_of, file_digest
from latentserve.model.errors import ModelError
from latentserve.model.gguf import types
from latentserve.model.gguf.header import Header, TensorInfo, read_header
from latentserve.model.gguf.metadata import ConfigDict
from latentserve.model.vision.processor import CHANNELS
from latentserve.model.vision.spec import PREFIX, VisionSpec
from latentserve.model.weights.files import file_stamp
from latentserve.model.weights.source import LazyTensor, StoredTensor, Values, WeightSource, dequantized

AUDIO = ("a.", "mm.a.")  # an audio tower may share the file
TOP_LEVEL_NAMES = {
    "v.patch_embd": "patch_embedding",
    "v.position_embd": "position_embedding",
    "v.post_ln": "projector.patch_norm",
    "v.std_bias": "projector.std_bias",
    "v.std_scale": "projector.std_scale",
    "mm.soft_emb_norm": "projector.norm",
    "mm.0": "projector.up_proj",
    **dict.fromkeys(["mm.2", "mm.model.fc", "mm.input_projection"], "projector.out_proj"),
}
BLOCK_NAMES = {
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in ("q", "k", "v", "qkv")},
    **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
    "attn_out": "self_attn.o_proj",
    "ln1": "pre_attention_norm",
    "ln2": "pre_mlp_norm",
    "attn_post_norm": "post_attention_norm",
    "ffn_post_norm": "post_mlp_norm",
}
SWAPPED_MLP_NAMES = {"ffn_up": "mlp.down_proj", "ffn_down": "mlp.up_proj"}
DEEPSTACK_NAMES = {"norm": "norm", "fc1": "up_proj", "fc2": "out_proj"}
PATCH_WEIGHT = "v.patch_embd.weight"
SECOND_FRAME = f"{PATCH_WEIGHT}.1"


@dataclass(frozen=True)
class Mmproj:
    """The header of an `mmproj` file, with the questions that the families ask of it."""

    header: Header

    @classmethod
    def read(cls, path: Path) -> "Mmproj":
        header = read_header(path.absolute())
        if header.metadata.get("general.architecture") != "clip":
            raise header.metadata.error("general.architecture", "that of an mmproj file is clip")
        return cls(header)

    @property
    def path(self) -> Path:
        return self.header.paths[0]

    @cached_property
    def keys(self) -> Config:
        """The metadata, without `clip.` or `clip.vision.` before each key. The tower's own keys win."""
        values = self.header.metadata.values
        general = {key.removeprefix("clip."): value for key, value in values.items()}
        own = {key.removeprefix("vision."): value for key, value in general.items() if key.startswith("vision.")}
        return Config(self.path, general | own)

    def shape(self, name: str) -> tuple[int, ...]:
        if name not in self.header.tensors:
            raise ModelError(f"{self.path} lacks {name}.")
        return self.header.tensors[name].shape

    @cached_property
    def mlp_is_swapped(self) -> bool:
        """Whether `ffn_up` and `ffn_down` have each other's names, as in llama.cpp's first files."""
        return self.shape("v.blk.0.ffn_down.weight")[0] != self.keys.integer("embedding_length")

    @cached_property
    def stored_bits(self) -> float | None:
        """The mean bits per weight of the blocks' matrices, if any of them is quantised."""
        tensors = self.header.tensors
        matrices = [info for name, info in tensors.items() if name.startswith("v.blk.") and len(info.shape) == 2]
        if all(info.type.name in types.FLOAT_TYPES for info in matrices):
            return None
        return 8 * sum(info.size for info in matrices) / sum(math.prod(info.shape) for info in matrices)

    def vision_config(self) -> ConfigDict:
        """Return the fields that all families' `vision_config`s spell alike."""
        keys = self.keys
        keys.expect("use_silu", False)
        return {
            "hidden_size": keys.integer("embedding_length"),
            "intermediate_size": self.shape(f"v.blk.0.ffn_{'down' if self.mlp_is_swapped else 'up'}.weight")[0],
            "num_hidden_layers": keys.integer("block_count"),
            "num_attention_heads": keys.integer("attention.head_count"),
            "layer_norm_eps": keys.number("attention.layer_norm_epsilon"),
            "image_size": keys.integer("image_size"),
            "patch_size": keys.integer("patch_size"),
        }

    def processor_settings(self) -> ConfigDict:
        return {"do_normalize": True, **{name: self.keys.get(name) for name in ("image_mean", "image_std")}}


@dataclass(frozen=True)
class ProjectorType:
    """What llama.cpp calls one `clip.projector_type`."""

    text_types: tuple[str, ...]  # the `model_type`s of the GGUF models that it serves
    token: str  # a token that such a model has only if it was trained with images
    # From the file and the model's config, it gives a config.json and the image processor's settings.
    configs: Callable[[Mmproj, Config], tuple[ConfigDict, ConfigDict]]
    image_token: str | None = None  # if it is not the one that the model was published with


class MmprojSource(WeightSource):
    """An `mmproj` file's tensors, under the tower's names and in the layouts that they had before conversion."""

    def __init__(self, mmproj: Mmproj, spec: VisionSpec) -> None:
        self.path = mmproj.path
        self.paths = mmproj.header.paths
        self.stamps = list(map(file_stamp, self.paths))
        if read_header(self.path).digest != mmproj.header.digest:
            raise self._changed()
        self.quantized = mmproj.stored_bits is not None
        self.stored: dict[str, StoredTensor] = {}
        for name, info in mmproj.header.tensors.items():
            if not name.startswith(AUDIO) and name != SECOND_FRAME:
                types.check_readable(info)
                self.stored[f"{PREFIX}.{_tower_name(mmproj, spec, name)}"] = _restored(mmproj, spec, info)
        self.unread = set(self.stored)

    @cached_property
    def digest(self) -> str:
        return digest_of(map(file_digest, self.paths))

    def __contains__(self, name: str) -> bool:
        return name in self.stored

    def values(self, name: str, *shape: int, index: int | None = None) -> Values:
        if name not in self.stored:
            raise ModelError(f"{self.path} lacks {name}, which its metadata calls for.")
        stored = self.stored[name]
        if stored.shape != shape:
            raise ModelError(f"{self.path}: {name} has shape {list(stored.shape)}, and must have {list(shape)}.")
        self.unread.discard(name)
        return stored.read(index)

    def finish(self) -> None:
        if list(map(file_stamp, self.paths)) != self.stamps:
            raise self._changed()
        if self.unread:
            raise ModelError(f"{self.path} holds {min(self.unread)!a:.80}, which its metadata does not call for.")

    def _changed(self) -> ModelError:
        return ModelError(f"{self.path} changed while it was being loaded. Try again once it has been saved.")


def _tower_name(mmproj: Mmproj, spec: VisionSpec, name: str) -> str:
    """Return a tensor's name below the tower's prefix. An unknown one keeps its own."""
    if match := re.fullmatch(r"v\.(blk|deepstack)\.(\d{1,9})\.(\w+)\.(\w+)", name):
        stack, layer, module, suffix = match.groups()
        if stack == "blk":
            names = BLOCK_NAMES | (SWAPPED_MLP_NAMES if mmproj.mlp_is_swapped else {})
            return f"layers.{layer}.{names.get(module, module)}.{suffix}"
        if int(layer) in spec.deepstack_layers:
            return f"deepstack.{spec.deepstack_layers.index(int(layer))}.{DEEPSTACK_NAMES.get(module, module)}.{suffix}"
    module, _, suffix = name.rpartition(".")
    return TOP_LEVEL_NAMES.get(name, f"{TOP_LEVEL_NAMES.get(module, module)}.{suffix}")


def _restored(mmproj: Mmproj, spec: VisionSpec, info: TensorInfo) -> StoredTensor:
    """Undo what the converter did to a tensor's shape and values."""
    if info.name == PATCH_WEIGHT:
        return _patch_weight(mmproj, spec, info)
    if info.name == "mm.soft_emb_norm.weight":
        return LazyTensor(info.shape, lambda: _floats(info).float() - 1)
    if info.shape == (1,):  # a bound of a clipped projection
        return LazyTensor((), lambda: _floats(info)[0])
    return LazyTensor(info.shape, partial(types.read if len(info.shape) == 2 else _floats, info))


def _patch_weight(mmproj: Mmproj, spec: VisionSpec, info: TensorInfo) -> StoredTensor:
    """The file always has a convolution [C, 3, P, P], and another for a second frame."""
    patch_size = spec.processor.patch_size
    frames = [info, *filter(None, [mmproj.header.tensors.get(SECOND_FRAME)])]
    convolution = spec.hidden_size, CHANNELS, patch_size, patch_size
    for frame in frames:
        if frame.shape != convolution:
            raise ModelError(f"{frame.path}: {frame.name} has shape {list(frame.shape)}, not {list(convolution)}.")
    if len(frames) > 1:
        shape = spec.hidden_size, CHANNELS, len(frames), patch_size, patch_size
        return LazyTensor(shape, lambda: torch.stack([_floats(frame).float() for frame in frames], dim=2))
    if len(spec.patch_shape) == 1:
        return LazyTensor((spec.hidden_size, *spec.patch_shape), lambda: _floats(info).permute(0, 2, 3, 1).flatten(1))
    return LazyTensor(convolution, partial(_floats, info))


def _floats(info: TensorInfo) -> Tensor:
    return dequantized(types.read(info)).reshape(info.shape)
