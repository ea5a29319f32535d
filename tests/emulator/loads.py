"""Instructions that move data between registers, shared memory and global memory."""

import numpy as np

from tests.emulator.arithmetic import OPERATIONS
from tests.emulator.memory import ATOMIC, COPY_IN_FLIGHT, Fault
from tests.emulator.threads import DTYPES, WARP, UnknownInstruction, instruction

ACCESS = r"(?P<space>global|shared)(\.c[ag])?(\.v[24])?\.(?P<kind>[bsuf](8|16|32|64))"
MATRICES = r"sync\.aligned\.m8n8\.x[124](?P<transposed>\.trans)?\.shared\.b16"
MATRIX_ROW_BYTES = 16


def _locate(threads, space, address, width, owners):
    """Check the addresses that the threads `owners` give. Returns the memory, and the addresses as it takes them."""
    addresses = threads.address(address)[owners]
    if (addresses & (width - 1)).any():
        raise Fault(f"a misaligned access of {width} bytes")
    if space == "global":
        return threads.global_memory, addresses
    return threads.shared_memory, threads.shared_offsets(addresses, width, owners)


def _read(threads, space, address, width, reading):
    """Return [threads, width] bytes, with zeros for the threads that are not `reading`."""
    owners = np.flatnonzero(reading)
    memory, addresses = _locate(threads, space, address, width, owners)
    data = np.zeros((threads.count, width), np.uint8)
    used_bytes = threads.instruction.used_bytes
    if used_bytes is None:
        data[owners] = memory.read(addresses, width, threads.stamps[owners])
    else:
        for byte in (byte for byte in range(width) if used_bytes >> byte & 1):
            data[owners, byte] = memory.read(addresses + byte, 1, threads.stamps[owners])[:, 0]
    return data


def _write(threads, space, address, data, writing):
    owners = np.flatnonzero(writing)
    memory, addresses = _locate(threads, space, address, data.shape[1], owners)
    memory.write(addresses, data[owners], threads.stamps[owners])


def _as_vector(operand):
    return operand if isinstance(operand, tuple) else (operand,)


def _set_vector(threads, registers, data, dtype):
    for register, values in zip(registers, np.ascontiguousarray(data.view(dtype).T), strict=True):
        threads.set(register, values)


@instruction(r"ld\.param\.(?P<kind>[bsuf](8|16|32|64))")
def load_parameter(threads, out, address, kind):
    name, offset = address
    value = threads.parameters[name][offset : offset + DTYPES[kind].itemsize].view(DTYPES[kind])
    threads.set(out, value.repeat(threads.count))


@instruction(rf"ld\.{ACCESS}")
def load(threads, out, address, space, kind):
    registers = _as_vector(out)
    data = _read(threads, space, address, len(registers) * DTYPES[kind].itemsize, threads.active)
    _set_vector(threads, registers, data, DTYPES[kind])


@instruction(rf"st\.{ACCESS}")
def store(threads, address, source, space, kind):
    values = np.stack([threads.get(register, kind) for register in _as_vector(source)], axis=1)
    _write(threads, space, address, values.view(np.uint8), threads.active)


@instruction(r"atom\.global\.gpu\.acq_rel\.(?P<name>add|or)\.(?P<kind>[bu]32)")
def atomic(threads, out, address, operand, name, kind):
    owners = np.flatnonzero(threads.active)
    memory, addresses = _locate(threads, "global", address, 4, owners)
    operands = threads.get(operand, kind)
    previous = np.zeros(threads.count, DTYPES[kind])
    for owner, one_address in zip(owners, addresses[:, None], strict=True):
        stamp = threads.stamps[[owner]] | ATOMIC
        value = memory.read(one_address, 4, stamp).view(DTYPES[kind])
        memory.write(one_address, OPERATIONS[name](value, operands[owner]).view(np.uint8), stamp)
        previous[owner] = value.item()
    threads.set(out, previous)


# Asynchronous copies from global to shared memory


@instruction(r"cp\.async\.c[ag]\.shared\.global")
def copy_async(threads, destination, source, size, source_size=None):
    """The bytes count as written when their thread waits for them. A thread whose `source_size` is 0 writes zeros."""
    width = int(size, 0)
    available = threads.get(source_size or size, "u32")
    if (available[threads.active] % width).any():
        raise UnknownInstruction("The emulator knows no cp.async that is partly zeros.")
    data = _read(threads, "global", source, width, threads.active & (available > 0))
    owners = np.flatnonzero(threads.active)
    shared, offsets = _locate(threads, "shared", destination, width, owners)
    shared.write(offsets, data[owners], threads.stamps[owners])
    shared.restamp_writes(offsets, width, np.full(len(owners), COPY_IN_FLIGHT))
    threads.copies.issue(owners, lambda done: shared.restamp_writes(offsets[done], width, threads.stamps[owners[done]]))


@instruction(r"cp\.async\.commit_group")
def commit_copies(threads):
    threads.copies.commit(threads.active)


@instruction(r"cp\.async\.wait_group")
def wait_for_copies(threads, may_remain):
    threads.copies.wait(threads.active, int(may_remain))


# 8 by 8 matrices of 16-bit values. Thread 8 * m + r gives the address of row r of matrix m. In registers, a matrix is
# one register of each thread of the warp, which together hold its values in row-major order.


@instruction(rf"ldmatrix\.{MATRICES}")
def load_matrices(threads, out, address, transposed):
    threads.require_together(WARP)
    rows = _read(threads, "shared", address, MATRIX_ROW_BYTES, threads.active & (threads.lane < 8 * len(out)))
    matrices = rows.view(np.uint16).reshape(-1, 4, 8, 8)
    if transposed:
        matrices = matrices.swapaxes(2, 3)
    for number, register in enumerate(out):
        threads.set(register, matrices[:, number].ravel().view(np.uint32))


@instruction(rf"stmatrix\.{MATRICES}")
def store_matrices(threads, address, source, transposed):
    threads.require_together(WARP)
    matrices = np.zeros((threads.count // WARP, 4, 8, 8), np.uint16)
    for number, register in enumerate(source):
        matrices[:, number] = threads.get(register, "b32").view(np.uint16).reshape(-1, 8, 8)
    if transposed:
        matrices = matrices.swapaxes(2, 3)
    rows = matrices.ravel().view(np.uint8).reshape(threads.count, MATRIX_ROW_BYTES)
    _write(threads, "shared", address, rows, threads.active & (threads.lane < 8 * len(source)))
