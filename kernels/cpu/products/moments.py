"""What a matrix's sample inputs say about how to round it: a balance for each input, and where errors can cancel.

An error e in a row of weights costs e H e, where H holds the inputs' second moments. With H = U' D U, that is the sum
of D[k] (e[k] + U[k, k + 1:] . e[k + 1:]) ** 2. So rounding goes from the last input to the first, and aims each weight
to cancel the errors already made (GPTQ, in QuIP's form). H is kept only in blocks along its diagonal.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from latentserve.kernels.blocks import HADAMARD_SIZE
from latentserve.kernels.cpu import rows
from latentserve.kernels.cpu.products.groups import load_group, store_group, times, turn
from latentserve.kernels.cpu.runtime.jit import Arguments, Regions, floats, inline
from latentserve.kernels.cpu.runtime.launcher import Launcher
from latentserve.kernels.cpu.simd.pointer import Pointer, row
from latentserve.kernels.cpu.simd.small_product import KEPT, multiply
from latentserve.kernels.cpu.simd.transpose import transpose
from latentserve.kernels.cpu.simd.vector import LANES, fma, load, root, splat, store
from latentserve.kernels.operands import Norm

BLOCK = 512  # inputs whose errors may cancel each other
STRIDE = BLOCK + LANES
AT_ONCE = 64  # samples
PRIOR = 16.0  # samples' worth of belief that all inputs are alike, for an expert that saw few tokens
DAMPING = 0.02  # of the mean moment, added to the diagonal; and more, the fewer the samples


class Moments(NamedTuple):
    balance: Tensor  # [depth]
    feedback: Tensor  # [blocks, BLOCK, STRIDE]: U, above its diagonal


@inline
def find_balance(a: Arguments, start: int, depth: int) -> None:
    """An input's mean square, to the power -1/4. A busy input's weights are thus rounded more finely."""
    for c in range(start, start + depth, LANES):
        squares = splat(PRIOR)
        for t in range(a.count):
            x = load(row(a.samples, t) + c, a.inputs - c)
            squares = fma(x, x, squares)
        store(a.balance + c, root(root((a.count + PRIOR) / squares)))


@inline
def add_moments(a: Arguments, start: int, depth: int, moments: Pointer, scratch: Pointer) -> None:
    staged, columns = scratch + a.staged_at, scratch + a.columns_at
    for first in range(0, a.count, AT_ONCE):
        count = min(AT_ONCE, a.count - first)
        for t in range(count):
            for c in range(start, start + depth, HADAMARD_SIZE):
                x = times(
                    load_group(row(a.samples, first + t) + c, a.inputs - c), load_group(a.balance + c, HADAMARD_SIZE)
                )
                store_group(staged + (t * STRIDE + c - start), turn(x))
        for t in range(0, count, LANES):
            transpose(staged + t * STRIDE, STRIDE, depth, columns + t, AT_ONCE)
        multiply((columns, AT_ONCE), (staged, STRIDE), (moments, STRIDE), depth, count, depth, staged, KEPT)


@inline
def eliminate(moments: Pointer, depth: int) -> None:
    """H becomes U, by Gaussian elimination."""
    for k in range(depth):
        pivot = moments + k * STRIDE
        inverse = np.float32(1) / pivot[k]
        for i in range(k + 1, depth):
            own, factor = moments + i * STRIDE, -pivot[i] * inverse
            for j in range(i // LANES * LANES, depth, LANES):
                store(own + j, fma(load(pivot + j), factor, load(own + j)))
        for j in range(k // LANES * LANES, depth, LANES):
            store(pivot + j, load(pivot + j) * inverse)


def moments_kernel(a: Arguments, block: int, scratch: int) -> None:
    start, moments = block * BLOCK, row(a.feedback, block)
    depth = min(BLOCK, a.depth - start)
    find_balance(a, start, depth)
    add_moments(a, start, depth, moments, floats(scratch))
    trace = 0.0
    for k in range(depth):
        trace += moments[k * STRIDE + k]
    for k in range(depth):
        moments[k * STRIDE + k] += (trace / depth + 1e-6) * (DAMPING + depth / (8 * a.count + PRIOR))
    eliminate(moments, depth)


def moments(launch: Launcher, samples: Tensor) -> Moments:
    """samples [T, C]. Each is normed first, or the few tokens with huge activations would decide everything."""
    count, inputs = samples.shape
    depth, blocks = inputs + -inputs % HADAMARD_SIZE, -(-inputs // BLOCK)
    samples = rows.norm(launch, samples, Norm(torch.ones(inputs), 1e-30), torch.empty(count, inputs)).nan_to_num_(
        0, 0, 0
    )
    found = Moments(torch.empty(depth), torch.zeros(blocks, BLOCK, STRIDE))
    scratch = Regions(staged=AT_ONCE * STRIDE, columns=STRIDE * AT_ONCE)
    sizes = {"count": count, "inputs": inputs, "depth": depth}
    launch(moments_kernel, blocks, scratch.size, **scratch.starts, samples=samples, **found._asdict(), **sizes)
    return found
