"""The block formats that GGUF files and quantised safetensors have in common."""

import torch
from torch import Tensor
from torch.nn import functional

from latentserve.kernels.blocks import E2M1, Blocks, Form

Q8_0 = Form(range(-128, 128))
MXFP4 = Form(E2M1, scales=torch.bfloat16)


def mxfp4(codes: Tensor, exponents: Tensor) -> Blocks:
    """Build an MXFP4 matrix from codes [N, C], and a byte for each 32 of them that stands for 2 ** (byte - 127)."""
    return Blocks.of(MXFP4, codes, scales=mxfp4_scales(exponents))


def mxfp4_scales(exponents: Tensor) -> Tensor:
    return (exponents.view(torch.float8_e8m0fnu).float() / 2).bfloat16()  # E2M1's levels are twice the floats


def requantize_int8(values: Tensor) -> Blocks:
    """Requantise to int8 a matrix that no `Form` can hold as stored. int8 is far finer than its original format."""
    inputs = values.shape[1]
    groups = functional.pad(values.float(), (0, -inputs % 32)).unflatten(1, (-1, 32))
    scales = (groups.abs().amax(dim=2) * ((1 + 2**-8) / 127)).bfloat16()  # with a margin for rounding to bf16
    codes = (groups / scales[..., None]).nan_to_num(0).round().clamp(-127, 127).add(128).byte()
    return Blocks.of(Form(Q8_0.levels, scales=torch.bfloat16), codes.flatten(1)[:, :inputs], scales=scales)
