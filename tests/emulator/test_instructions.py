"""Small programs in PTX, with results and faults that are worked out by hand from the manual."""

import numpy as np
import pytest

from tests.emulator import ptx
from tests.emulator.grid import run_grid
from tests.emulator.memory import Fault
from tests.emulator.threads import UnknownInstruction

# %rd0 is the buffer, %r0 the thread's number, %rd1 the address of its word, and %r9 that of its word of shared memory.
PROGRAM = """
.entry tiny(
    .param .u64 tiny_param_0
)
.reqntid 64
{{
    .reg .pred %p<2>; .reg .b16 %rs<2>; .reg .b32 %r<10>; .reg .b64 %rd<3>;
    ld.param.b64 %rd0, [tiny_param_0];
    mov.u32 %r0, %tid.x;
    mad.wide.u32 %rd1, %r0, 4, %rd0;
    mad.lo.s32 %r9, %r0, 4, global_smem;
    {body};
    ret;
}}
"""
STORE = "st.global.b32 [%rd1], %r1"


def run(*statements, blocks=1):
    """Return the buffer's 64 words, which start as zeros."""
    words = np.zeros(64, np.uint32)
    kernel = ptx.parse(PROGRAM.format(body=";\n".join(statements)), shared_bytes=256)
    run_grid(kernel, (blocks, 1, 1), [words.ctypes.data], {words.ctypes.data: words.nbytes})
    return words.tolist()


@pytest.mark.parametrize(
    ("statement", "expected"),
    [
        ("div.s32 %r1, -7, 2", 0xFFFFFFFD),
        ("rem.s32 %r1, -7, 2", 0xFFFFFFFF),
        ("mul.hi.u32 %r1, 0x80000000, 6", 3),
        ("shr.s32 %r1, -8, 40", 0xFFFFFFFF),
        ("shl.b32 %r1, 1, 32", 0),
        ("bfe.s32 %r1, 0x00000F00, 8, 4", 0xFFFFFFFF),
        ("bfi.b32 %r1, 0xFF, 0x1001, 4, 4", 0x10F1),
        ("prmt.b32 %r1, 0x33228100, 0x77665544, 0x7091U", 0x7700FF81),
        ("cvt.rn.bf16x2.f32 %r1, 0f3F818000, 0f3F808000", 0x3F823F80),  # both are ties, and go to the even one
        ("cvt.rzi.s32.f32 %r1, 0f7F800000", 0x7FFFFFFF),
        ("fma.rn.f32 %r1, 0f3F800001, 0f3F800001, 0fBF800002", 0x28800000),  # 2 ** -46, if it rounds only once
        ("redux.sync.add.s32 %r1, %r0, -1", 496),
        ("shfl.sync.bfly.b32 %r1, %r0, 5, 31, -1", 5),
    ],
)
def test_an_instruction_gives_the_manuals_result(statement, expected):
    assert run(statement, STORE)[0] == expected


def test_threads_leave_a_loop_at_different_times_and_meet_again():
    loop = "loop:\nadd.s32 %r1, %r1, 3", "setp.lt.u32 %p0, %r1, %r0", "@%p0 bra loop"
    assert run("mov.b32 %r1, 0", *loop, "bar.sync 0", STORE)[:8] == [3, 3, 3, 3, 6, 6, 6, 9]


def test_warps_exchange_values_across_a_barrier():
    other_warps = "xor.b32 %r2, %r9, 128", "ld.shared.b32 %r1, [%r2]"
    assert run("st.shared.b32 [%r9], %r0", "bar.sync 0", *other_warps, STORE) == [*range(32, 64), *range(32)]
    with pytest.raises(Fault, match="a read after another warp's write"):
        run("st.shared.b32 [%r9], %r0", *other_warps)


@pytest.mark.parametrize(
    ("statements", "blocks", "message"),
    [
        (["ld.global.b32 %r1, [%rd1+4]"], 1, "4 bytes at offset 256 of an allocation of 256"),
        (["st.shared.b32 [%r9+4], %r0"], 1, "out of bounds"),
        (["ld.global.b32 %r1, [%rd0+2]"], 1, "misaligned"),
        (["ld.shared.b32 %r1, [%r9]"], 1, "uninitialised"),
        (["ld.global.b32 %r1, [%rd0]", "st.global.b32 [%rd1], 7"], 1, "a write after another warp's read"),
        (["mov.u32 %r1, %ctaid.x", "bar.sync 0", STORE], 2, "a write after another warp's write"),
        (["setp.lt.u32 %p0, %r0, 2", "@%p0 st.global.b32 [%rd0], %r0"], 1, "different values at one address"),
        (["setp.lt.u32 %p0, %r0, 32", "@%p0 bar.sync 0"], 1, "only some of 64 threads"),
        (["atom.global.gpu.acq_rel.add.u32 %r1, [%rd0], 1", "ld.global.b32 %r1, [%rd0]"], 1, "a race"),
    ],
)
def test_a_fault_is_named(statements, blocks, message):
    with pytest.raises(Fault, match=message):
        run(*statements, blocks=blocks)


def test_atomics_do_not_race_with_each_other():
    assert run("atom.global.gpu.acq_rel.add.u32 %r1, [%rd0], 1", blocks=3)[0] == 192


@pytest.mark.parametrize("statement", ["brev.b32 %r1, %r0", "add.rz.f32 %r1, %r0, %r0"])
def test_an_unknown_instruction_or_modifier_raises_even_if_it_is_not_reached(statement):
    with pytest.raises(UnknownInstruction, match=statement.split()[0]):
        run("ret", statement)
