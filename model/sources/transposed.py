"""Stacked experts that a checkpoint stores as [experts, inputs, outputs].

Qwen3-VL's mixtures were published that way. transformers now saves them as [experts, outputs, inputs] under the same
names, so only the shapes tell the two apart.
"""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from latentserve.model.sources.weight_files import Plain

GATE_UP, DOWN = "gate_up_proj", "down_proj"


class Transposed(NamedTuple):
    """A stack of matrices, or of their scales, that is read with its last two axes swapped."""

    stored: Plain

    @property
    def shape(self) -> tuple[int, ...]:
        count, rows, columns = self.stored.shape
        return count, columns, rows

    @property
    def dtype(self) -> torch.dtype:
        return self.stored.dtype

    def read(self, index: int | None = None) -> Tensor:
        return self.stored.read(index).mT.contiguous()


def with_outputs_first(tensors: Mapping[str, Plain]) -> dict[str, Plain | Transposed]:
    """The same tensors, with every stack of experts as [experts, outputs, inputs]."""
    modules = [name.removesuffix(GATE_UP) for name in tensors if name.endswith(f".experts.{GATE_UP}")]
    swapped = [module for module in modules if _has_inputs_first(tensors, module)]
    prefixes = tuple(module + stack for module in swapped for stack in (GATE_UP, DOWN))
    return {
        name: Transposed(tensor) if name.startswith(prefixes) and len(tensor.shape) == 3 else tensor
        for name, tensor in tensors.items()
    }


def _has_inputs_first(tensors: Mapping[str, Plain], module: str) -> bool:
    """Whether `down_proj` is [experts, width, hidden] and `gate_up_proj` is [experts, hidden, 2 * width]."""
    down = tensors.get(module + DOWN)
    if down is None or len(down.shape) != 3:
        return False
    count, width, hidden = down.shape
    return tensors[module + GATE_UP].shape == (count, hidden, 2 * width)
