"""Counting what a kernel's inner loops do, from its machine code (SASS).

The counts are static: every instruction between a loop's start and its backward branch counts once, for every thread,
even if a branch or a predicate would skip it. They say how much work an iteration issues, and nothing of its time.
"""

import math
import re
from dataclasses import dataclass

from latentserve.kernels.triton.runtime.policy import WARP

INSTRUCTION = re.compile(r"/\*(?P<address>[0-9a-f]{4,})\*/\s+(?:@!?\w+\s+)?(?P<text>[^;]+);")
BRANCH = re.compile(r"BRA\b.*\b0x(?P<target>[0-9a-f]+)")
GLOBAL_LOAD = re.compile(r"LDG(?:STS)?(?P<modifiers>\.\S+)")  # into registers, or asynchronously into shared memory
LOAD_BITS = re.compile(r"\.[US]?(8|16|64|128|256)\b")  # a load with no such modifier has 32
WARP_MMA = re.compile(r"HMMA\.(16)(8)(8|16)\.")
WARPGROUP_MMA = re.compile(r"HGMMA\.(\d+)x(\d+)x(\d+)\S* R\d")  # one that writes RZ only closes a group
WARPS_IN_WARPGROUP = 4


@dataclass(frozen=True)
class Loop:
    """One iteration of a loop, summed over the warps of one program."""

    instructions: int  # each is issued for a whole warp
    bytes_loaded: int  # from global memory
    flop: int  # on the tensor cores


def inner_loops(sass: str, num_warps: int) -> list[Loop]:
    """List a kernel's innermost loops that use the tensor cores."""
    code = {int(found["address"], 16): found["text"] for found in INSTRUCTION.finditer(sass)}
    ends = {}  # a loop may branch back to its start from several places, and the last one is its end
    for address, text in code.items():
        branch = BRANCH.match(text)
        if branch and int(branch["target"], 16) < address:
            ends[int(branch["target"], 16)] = address
    loops = {}
    for start, end in ends.items():
        body = [text for address, text in code.items() if start <= address <= end]
        loops[start] = Loop(
            instructions=num_warps * len(body),
            bytes_loaded=num_warps * sum(map(_bytes_loaded, body)),
            flop=num_warps * sum(map(_flop, body)),
        )
    starts = [start for start, loop in loops.items() if loop.flop]
    return [loops[start] for start in starts if not any(start < other < ends[start] for other in starts)]


def _bytes_loaded(instruction: str) -> int:
    """Return the bytes that one warp asks of global memory in this instruction."""
    load = GLOBAL_LOAD.match(instruction)
    if not load:
        return 0
    bits = LOAD_BITS.search(load["modifiers"])
    return WARP * (int(bits[1]) if bits else 32) // 8


def _flop(instruction: str) -> int:
    """Return one warp's share of this instruction's tensor-core FLOP."""
    if shape := WARP_MMA.match(instruction):
        return 2 * math.prod(map(int, shape.groups()))
    if shape := WARPGROUP_MMA.match(instruction):
        return 2 * math.prod(map(int, shape.groups())) // WARPS_IN_WARPGROUP
    return 0
