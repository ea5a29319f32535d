"""What we take from the `gguf` package: ggml's tensor types, and its dequantiser.

No other module imports the package, and this one waits until a GGUF file is read, so safetensors load without it.
"""

from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from latentserve.model.fields import ModelError


class TensorType(NamedTuple):
    number: int
    name: str
    block_weights: int
    block_bytes: int


def tensor_type(number: int) -> TensorType | None:
    """The type that a file's header means by this number, if ggml has one."""
    gguf = _package()
    if number not in gguf.GGML_QUANT_SIZES:
        return None
    return TensorType(number, gguf.GGMLQuantizationType(number).name, *gguf.GGML_QUANT_SIZES[number])


def dequantize(rows: Tensor, kind: TensorType) -> Tensor:
    """Widen whole blocks. rows [N, bytes] uint8 -> [N, C] fp32. Raises NotImplementedError for a type that it lacks."""
    gguf = _package()
    return torch.from_numpy(gguf.dequantize(rows.numpy(), gguf.GGMLQuantizationType(kind.number)))


def _package() -> ModuleType:
    try:
        import gguf
    except ImportError as error:
        raise ModelError("Reading a GGUF file needs the gguf package. Install it with: pip install gguf") from error
    return gguf
