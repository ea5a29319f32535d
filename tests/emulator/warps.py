"""Instructions by which threads exchange values or wait for each other. A warp's threads run in lockstep."""

import numpy as np

from tests.emulator.arithmetic import OPERATIONS
from tests.emulator.threads import WARP, UnknownInstruction, instruction

ONE_BARRIER = 1 << 8  # in a stamp


def _require_whole_warps(threads, members):
    if (threads.get(members, "s32")[threads.active] != -1).any():
        raise UnknownInstruction(f"The emulator knows {threads.instruction.opcode} only for whole warps.")
    threads.require_together(WARP)


@instruction(r"shfl\.sync\.(?P<mode>bfly|idx|up)\.b32")
def shuffle(threads, out, source, argument, bounds, members, mode):
    _require_whole_warps(threads, members)
    if int(bounds, 0) != (0 if mode == "up" else WARP - 1):
        raise UnknownInstruction("The emulator knows no shuffle within part of a warp.")
    lane = threads.lane
    given = threads.get(argument, "s32") % WARP
    if mode == "bfly":
        source_lane = lane ^ given
    elif mode == "up":
        source_lane = np.where(lane < given, lane, lane - given)
    else:
        source_lane = given
    threads.set(out, threads.get(source, "b32")[threads.index - lane + source_lane])


@instruction(r"redux\.sync\.(?P<name>add|min|max|and|or|xor)\.(?P<kind>[bsu]32)")
def reduce(threads, out, source, members, name, kind):
    _require_whole_warps(threads, members)
    values = threads.get(source, kind).reshape(-1, WARP)
    threads.set(out, OPERATIONS[name].reduce(values, axis=1, dtype=values.dtype).repeat(WARP))


@instruction(r"bar\.sync")
def block_barrier(threads, number):
    threads.require_together(threads.kernel.block_threads)
    threads.stamps = threads.stamps + ONE_BARRIER * threads.active


@instruction(r"bar\.warp\.sync")
def warp_barrier(threads, members):
    _require_whole_warps(threads, members)
