"""Running a launch: its thread blocks, many at a time, through the kernel's branches."""

import numpy as np

from tests.emulator import arithmetic, loads, tensor_cores, warps  # noqa: F401 (they declare the instructions)
from tests.emulator.memory import Fault, GlobalMemory
from tests.emulator.threads import DTYPES, Threads, find_instruction

THREADS_AT_ONCE = 4096  # enough to hide Python's cost for each instruction
BRANCHES = ("bra", "bra.uni")


def run_grid(kernel, grid, arguments, allocations):
    """Run a kernel. `arguments` are numbers, and `allocations` has the size of each live allocation by its address."""
    for instruction in kernel.instructions:  # an unknown one is an error even on a path that is not taken
        if instruction.opcode not in (*BRANCHES, "ret"):
            find_instruction(instruction.opcode)
    parameters = {
        name: np.array([value]).astype(DTYPES[kind]).view(np.uint8)
        for (name, kind), value in zip(kernel.parameters.items(), arguments, strict=True)
    }
    global_memory = GlobalMemory(allocations)
    blocks = np.arange(np.prod(grid))
    step = THREADS_AT_ONCE // kernel.block_threads
    for first in range(0, len(blocks), step):
        threads = Threads(kernel, blocks[first : first + step], grid, parameters, global_memory)
        try:
            with np.errstate(all="ignore"):  # idle threads compute on garbage, and a GPU does not trap
                _run(threads)
        except Fault as fault:
            last = threads.instruction
            raise Fault(f"{kernel.name}, {last.source}, {last.opcode}: {fault}") from None


def _run(threads):
    """Run until all threads have exited. Those that are furthest behind go first, so paths meet where they join."""
    waiting = {0: threads.active}  # by the index of their next instruction
    while waiting:
        position = min(waiting)
        running = waiting.pop(position)
        for destination, going in _run_straight(threads, position, running, min(waiting, default=None)):
            if going.any():
                waiting[destination] = waiting.get(destination, False) | going
    if threads.wgmmas.pending:
        raise Fault("a wgmma has not been waited for")


def _run_straight(threads, position, running, next_waiting):
    """Run up to a branch, or to where other threads wait. Returns each destination with the threads that go there."""
    kernel = threads.kernel
    while position != next_waiting:
        instruction = threads.instruction = kernel.instructions[position]
        position += 1
        active = running
        if instruction.guard:
            active = running & (threads.get(instruction.guard, "pred") != instruction.negated)
        if instruction.opcode in BRANCHES:
            return [(kernel.labels[instruction.operands[0]], active), (position, running & ~active)]
        if instruction.opcode == "ret":
            return [(position, running & ~active)]
        if active is running or active.any():
            threads.active = active
            threads.is_divergent = active is not running or next_waiting is not None
            find_instruction(instruction.opcode)(threads, *instruction.operands)
    return [(position, running)]
