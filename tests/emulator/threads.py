"""The state of some thread blocks that run in lockstep, and the table of the instructions that change it.

A register is an array with one value for each thread, so an instruction is a few NumPy operations.
"""

import functools
import re

import numpy as np

from tests.emulator.memory import UNINITIALISED, Fault, Memory, make_stamps, mark_uninitialised

WARP = 32
SHARED_BASE = 1024  # where dynamic shared memory starts on a card, after what the driver reserves

DTYPES = {
    "pred": np.dtype(bool),
    **{f"b{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"u{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"s{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"f{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
}

_INSTRUCTIONS = []


class UnknownInstruction(NotImplementedError):
    pass


def instruction(pattern):
    """Declare a function as the meaning of the opcodes that match the whole pattern.

    It is called with the threads and the operands, and with the pattern's named groups as keywords.
    """

    def declare(function):
        _INSTRUCTIONS.append((re.compile(pattern), function))
        return function

    return declare


@functools.cache
def find_instruction(opcode):
    for pattern, function in _INSTRUCTIONS:
        if match := pattern.fullmatch(opcode):
            return functools.partial(function, **match.groupdict())
    raise UnknownInstruction(f"The emulator does not know {opcode}. Add it under tests/emulator, from the PTX manual.")


class AsyncGroups:
    """The asynchronous operations of one kind that threads have issued, committed in groups, and not waited for."""

    def __init__(self, count):
        self.committed = np.zeros(count, np.int64)
        self.pending = []

    def issue(self, owners, finish):
        """Start an operation with a part for each entry of `owners`. `finish` is called with the parts that end."""
        self.pending.append((np.arange(len(owners)), owners, self.committed[owners], finish))

    def commit(self, active):
        self.committed += active

    def wait(self, active, may_remain):
        """End all but the latest `may_remain` groups of the active threads."""
        first_remaining = np.where(active, self.committed - may_remain, 0)
        still_pending = []
        for parts, owners, groups, finish in self.pending:
            ends = groups < first_remaining[owners]
            if not ends.any():
                still_pending.append((parts, owners, groups, finish))
                continue
            finish(parts[ends])
            if not ends.all():
                still_pending.append((parts[~ends], owners[~ends], groups[~ends], finish))
        self.pending = still_pending


class Threads:
    def __init__(self, kernel, blocks, grid, parameters, global_memory):
        """`blocks` are the numbers of the grid's blocks to run, and `parameters` has each one's bytes by its name."""
        self.kernel = kernel
        self.parameters = parameters
        self.global_memory = global_memory
        self.count = len(blocks) * kernel.block_threads
        self.index = np.arange(self.count)
        self.lane = self.index % WARP
        thread_in_block = self.index % kernel.block_threads
        block = np.repeat(blocks, kernel.block_threads)
        self.stamps = make_stamps(block, 0, thread_in_block // WARP)

        self.instruction = None
        self.active = np.ones(self.count, bool)  # the threads that run this instruction
        self.is_divergent = False  # whether others, which have not exited, must keep their registers

        block_shared_bytes = -(-kernel.shared_bytes // 16) * 16
        self.shared_memory = Memory(np.empty(len(blocks) * block_shared_bytes, np.uint8))
        mark_uninitialised(self.shared_memory.contents)
        self.shared_start = self.index // kernel.block_threads * block_shared_bytes
        self.copies = AsyncGroups(self.count)
        self.wgmmas = AsyncGroups(self.count)

        special = {"%tid.x": thread_in_block, "%laneid": self.lane, "%lanemask_lt": (1 << self.lane) - 1}
        for axis, position, size in zip("xyz", np.unravel_index(block, grid, order="F"), grid, strict=True):
            special[f"%ctaid.{axis}"] = position
            special[f"%nctaid.{axis}"] = np.full(self.count, size)
        self.registers = {name: values.astype(np.uint32) for name, values in special.items()}
        self._literals = {}

    def get(self, operand, kind):
        """The values of a register or a literal, as a PTX type. A wider register gives its low bits."""
        dtype = DTYPES[kind]
        values = self.registers.get(operand)
        if values is None:
            return self._literal(operand, kind)
        if values.itemsize != dtype.itemsize:
            values = values.astype(f"u{dtype.itemsize}")
        return values.view(dtype)

    def set(self, register, values):
        """Write a register of the active threads. Narrower values are extended according to their sign."""
        dtype = self._register_dtype(register)
        values = values.view(dtype) if values.itemsize == dtype.itemsize else values.astype(dtype)
        if self.is_divergent:
            values = np.where(self.active, values, self.get(register, f"b{8 * dtype.itemsize}").view(dtype))
        self.registers[register] = values

    def address(self, operand):
        base, offset = operand
        values = self.registers.get(base)
        return (self.get(base, "u32") if values is None else values).astype(np.int64) + offset

    def shared_offsets(self, addresses, width, owners):
        """Check the shared addresses that the threads `owners` give, and return their offsets in `shared_memory`."""
        offsets = addresses - SHARED_BASE
        if len(offsets) and (offsets.min() < 0 or offsets.max() + width > self.kernel.shared_bytes):
            raise Fault(f"out of bounds: the block has {self.kernel.shared_bytes} bytes of shared memory")
        return offsets + self.shared_start[owners]

    def require_together(self, size):
        """Check that each run of `size` threads is all active or all idle, as a collective instruction needs."""
        together = self.active.reshape(-1, size)
        if (together != together[:, :1]).any():
            raise Fault(f"only some of {size} threads reach an instruction that needs them all")

    def _register_dtype(self, register):
        return DTYPES[self.kernel.register_types[register.rstrip("0123456789")]]

    def _literal(self, text, kind):
        if (text, kind) not in self._literals:
            if text.startswith("%"):  # a register that was never written is the compiler's undefined value
                self._register_dtype(text)
                bits = 0 if kind == "pred" else UNINITIALISED
            elif text.startswith("global_smem"):
                bits = SHARED_BASE + int(text.removeprefix("global_smem") or 0)
            elif text.startswith(("0f", "0d")):
                bits = int(text[2:], 16)
            else:
                bits = int(text.removesuffix("U"), 0)
            size = DTYPES[kind].itemsize
            bits = bits != 0 if kind == "pred" else bits % 256**size
            self._literals[text, kind] = np.full(self.count, bits, f"u{size}").view(DTYPES[kind])
        return self._literals[text, kind]
