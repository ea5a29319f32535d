"""What adapters add to a product."""

import torch
from torch import Tensor

from latentserve.kernels.low_rank import Bank


def change(x: Tensor, bank: Bank | None, adapters: Tensor, matrix: int = 0) -> Tensor | float:
    """To one of a stack's matrices. x [T, C], or token ids [T] -> [T, N]."""
    if not bank:
        return 0.0
    total = x.new_zeros(len(x), bank.shape[1], dtype=torch.promote_types(x.dtype, torch.float32))
    for place, factors in enumerate(bank.factors):
        if factors and (own := adapters == place).any():
            down, up = (one[matrix % len(one)].to(total) for one in (factors.down, factors.plain_up))
            total[own] = (x[own] @ down.T if x.is_floating_point() else down.T[x[own]]) @ up.T
    return total
