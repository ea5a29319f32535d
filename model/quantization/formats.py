"""What the formats of several kinds of file share."""

import torch
from torch import Tensor

from latentserve.kernels.blocks import E2M1, Blocks, Form

Q8_0 = Form(range(-128, 128))
MXFP4 = Form(E2M1, scales=torch.bfloat16)


def mxfp4(codes: Tensor, exponents: Tensor) -> Blocks:
    """codes [N, C], and a byte for each 32 that stands for 2 ** (byte - 127)."""
    return Blocks.of(MXFP4, codes, scales=(exponents.view(torch.float8_e8m0fnu).float() / 2).bfloat16())


def in_8_bits(values: Tensor) -> Blocks:
    """For a matrix that no form holds as it is. It is rounded again, far more finely than it was."""
    groups = torch.nn.functional.pad(values.float(), (0, -values.shape[1] % 32)).unflatten(1, (-1, 32))
    scales = (groups.abs().amax(dim=2) * ((1 + 2**-8) / 127)).bfloat16()
    codes = (groups / scales[..., None]).nan_to_num(0).round().clamp(-127, 127).add(128).byte()
    return Blocks.of(Form(Q8_0.levels, scales=torch.bfloat16), codes.flatten(1)[:, : values.shape[1]], scales=scales)
