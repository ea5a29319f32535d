"""What stages tell each other, as JSON and tensors. Reading it runs no code, and makes only the types listed here."""

import json
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from latentserve.kernels.masks import Mask
from latentserve.model.layers.kv_cache import CacheSize
from latentserve.model.layers.residual import HiddenStates
from latentserve.service.engine.request import Token
from latentserve.service.engine.sizing import Room, Spare
from latentserve.service.engine.step.inputs import Limits
from latentserve.service.engine.step.plan import Plan, Write

KINDS = {kind.__name__: kind for kind in (Plan, Write, Mask, HiddenStates, Token, Room, Limits, CacheSize, Spare)}
DTYPES = {str(one): one for one in (torch.float32, torch.float64, torch.int32, torch.int64, torch.bool)}


def encode(value: Any) -> tuple[bytes, list[Tensor]]:
    """The tensors are copies."""
    tensors: list[Tensor] = []

    def plain(own: Any) -> Any:
        if own is None or type(own) in (int, float, str, bool):
            return own
        if type(own) is list:
            return [plain(one) for one in own]
        if isinstance(own, Tensor | np.ndarray):
            tensors.append(
                tensor := torch.from_numpy(own.copy()) if isinstance(own, np.ndarray) else own.clone().contiguous()
            )
            kind = "array" if isinstance(own, np.ndarray) else "card" if tensor.is_cuda else "tensor"
            return {kind: [str(tensor.dtype), list(tensor.shape)]}
        if isinstance(own, np.generic):
            return own.item()
        if is_dataclass(own):
            return {type(own).__name__: [plain(getattr(own, field.name)) for field in fields(own)]}
        return {type(own).__name__: plain([*map(list, own.items())] if isinstance(own, dict) else list(own))}

    return json.dumps(plain(value)).encode(), tensors


def decode(text: bytes, receive: Callable[[list[int], torch.dtype, bool], Tensor]) -> Any:
    """`receive(shape, dtype, on_card)` gives each tensor in turn."""

    def made(plain: dict[str, Any]) -> Any:
        ((kind, parts),) = plain.items()
        if kind in ("array", "tensor", "card"):
            tensor = receive(parts[1], DTYPES[parts[0]], kind == "card")
            return tensor.numpy() if kind == "array" else tensor
        return dict(parts) if kind == "dict" else tuple(parts) if kind == "tuple" else KINDS[kind](*parts)

    return json.loads(text, object_hook=made)
