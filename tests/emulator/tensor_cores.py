"""Matrix instructions: Ampere's `mma`, by one warp, and Hopper's `wgmma`, by a warpgroup of four.

Both compute D = A @ B.T + C with K = 16, and give each warp 16 rows. The emulator sums in float64 and rounds once,
where a card rounds in a way that is not documented.
"""

import numpy as np

from tests.emulator.arithmetic import CANONICAL_NAN, widen
from tests.emulator.memory import SEVERAL_WARPS, Fault
from tests.emulator.threads import WARP, UnknownInstruction, instruction

WARPGROUP = 4 * WARP
K = 16
CHUNK_BYTES = 16  # the unit that a swizzle moves: 8 values
SWIZZLE_BYTES = np.array([0, 128, 64, 32])  # by a matrix descriptor's two top bits


def _fragment(threads, register, kind):
    """The [warps, 8, 8] matrix that one register holds across each warp."""
    return widen(threads.get(register, "b32").view(np.uint16), kind).reshape(-1, 8, 8)


def _a_from_registers(threads, registers, kind):
    top_left, bottom_left, top_right, bottom_right = (_fragment(threads, register, kind) for register in registers)
    return np.block([[top_left, top_right], [bottom_left, bottom_right]])


def _accumulate(threads, out, product, addend):
    """Write product [warps, 16, N] + addend [registers, threads] to the registers `out`.

    Each 8 columns take four registers: two neighbouring columns of a row in the top half, and the same in the bottom.
    """
    warps, _, columns = product.shape
    product = product.reshape(warps, 2, 8, columns // 8, 4, 2)  # warp, half, row, column block, lane in row, neighbour
    by_register = product.transpose(3, 1, 5, 0, 2, 4).reshape(len(out), threads.count)
    sums = (by_register + addend).astype(np.float32)
    sums[np.isnan(sums)] = CANONICAL_NAN
    for register, values in zip(out, sums, strict=True):
        threads.set(register, values)


@instruction(r"mma\.sync\.aligned\.m16n8k16\.row\.col\.f32\.(?P<kind>bf16|f16)\.(?P=kind)\.f32")
def mma(threads, out, a, b, c, kind):
    threads.require_together(WARP)
    left = _a_from_registers(threads, a, kind).astype(np.float64)
    right = np.concatenate([_fragment(threads, register, kind) for register in b], axis=2).astype(np.float64)
    _accumulate(threads, out, left @ right.swapaxes(1, 2), np.stack([threads.get(register, "f32") for register in c]))


def _chunk_addresses(descriptors, rows, transposed):
    """The shared addresses of a [rows, K] tile's chunks, for each of the [warpgroups, 1, 1] matrix descriptors.

    They come as [warpgroups, rows, 2] or, for a tile that is stored transposed, as [warpgroups, K, rows / 8].
    """
    start = (descriptors & 0x3FFF) << 4
    leading_offset = (descriptors >> 16 & 0x3FFF) << 4
    stride_offset = (descriptors >> 32 & 0x3FFF) << 4
    swizzle = SWIZZLE_BYTES[descriptors >> 62 & 3]
    if not swizzle.all() or (descriptors >> 49 & 7).any():
        raise UnknownInstruction("The emulator knows only swizzled matrix descriptors with no base offset.")
    lines, values_in_line = (K, rows) if transposed else (rows, K)
    line = np.arange(lines)[:, None]
    byte = np.arange(0, 2 * values_in_line, CHUNK_BYTES)
    plain = start + line % 8 * swizzle + line // 8 * stride_offset + byte % swizzle + byte // swizzle * leading_offset
    return plain ^ (plain >> 7 << 4) % swizzle


def _tile_from_shared(threads, descriptor, rows, transposed, kind):
    """Read each warpgroup's [rows, K] tile. A card may read it at any time before the wait, so it must not change."""
    leaders = np.flatnonzero(threads.active[::WARPGROUP]) * WARPGROUP
    addresses = _chunk_addresses(threads.get(descriptor, "s64")[leaders, None, None], rows, transposed)
    owners = leaders.repeat(addresses[0].size)
    offsets = threads.shared_offsets(addresses.ravel(), CHUNK_BYTES, owners)

    def read(chunks):
        return threads.shared_memory.read(offsets[chunks], CHUNK_BYTES, threads.stamps[owners[chunks]] | SEVERAL_WARPS)

    def read_again(chunks):
        if (read(chunks) != data[chunks]).any():
            raise Fault("a tile was overwritten while a wgmma that had not been waited for was reading it")

    data = read(slice(None))
    threads.wgmmas.issue(owners, read_again)
    values = widen(data.view(np.uint16), kind).reshape(*addresses.shape[:2], -1)
    tiles = np.zeros((threads.count // WARPGROUP, rows, K))
    tiles[leaders // WARPGROUP] = values.swapaxes(1, 2) if transposed else values
    return tiles


@instruction(r"wgmma\.mma_async\.sync\.aligned\.m64n(?P<n>\d+)k16\.f32\.(?P<kind>bf16|f16)\.(?P=kind)")
def wgmma(threads, out, a, b, keeps_sum, sign_a, sign_b, *transposed, n, kind):
    """A is in registers, or else in shared memory as B is. `transposed` has a flag for each that is in memory."""
    threads.require_together(WARPGROUP)
    if isinstance(a, tuple):
        left = _a_from_registers(threads, a, kind).reshape(-1, 64, K).astype(np.float64)
    else:
        left = _tile_from_shared(threads, a, 64, int(transposed[0]), kind)
    right = _tile_from_shared(threads, b, int(n), int(transposed[-1]), kind)
    product = int(sign_a) * int(sign_b) * left @ right.swapaxes(1, 2)
    sums = np.stack([threads.get(register, "f32") for register in out])
    _accumulate(threads, out, product.reshape(-1, 16, int(n)), np.where(threads.get(keeps_sum, "pred"), sums, 0))


@instruction(r"wgmma\.commit_group\.sync\.aligned")
def commit_wgmmas(threads):
    threads.wgmmas.commit(threads.active)


@instruction(r"wgmma\.wait_group\.sync\.aligned")
def wait_for_wgmmas(threads, may_remain):
    threads.wgmmas.wait(threads.active, int(may_remain))


@instruction(r"wgmma\.fence\.sync\.aligned|fence\.proxy\.async(\.shared)?")
def fence(threads):
    """The emulator has one view of registers and memory, so it cannot tell that one of these is missing."""
