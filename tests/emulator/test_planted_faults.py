"""The emulator catches faults that are planted in our own compiled kernels, and in the use of its device."""

import inspect
from dataclasses import replace

import pytest
import torch

from latentserve.kernels.operands import Matrix, Norm
from latentserve.kernels.triton.attention import paged
from latentserve.kernels.triton.runtime import policy
from tests.conftest import shared_backend
from tests.emulator import is_emulated
from tests.emulator.memory import Fault
from tests.kernels.helpers import assert_near, check, paged_case, randn

pytestmark = pytest.mark.skipif(not is_emulated(), reason="it runs under the PTX emulator's plugin")


@pytest.fixture
def triton():
    return shared_backend("triton", "bfloat16")


@pytest.fixture
def remove(monkeypatch):
    """A function that removes the instructions that match a predicate from every kernel that is launched later."""
    from tests.emulator import driver

    def remove_where(is_removed, run_grid=driver.run_grid):
        def run_without(kernel, *launch):
            nothing = replace(kernel.instructions[0], opcode="fence.proxy.async", operands=())
            kept = [nothing if is_removed(instruction) else instruction for instruction in kernel.instructions]
            run_grid(replace(kernel, instructions=kept), *launch)

        monkeypatch.setattr(driver, "run_grid", run_without)

    return remove_where


def check_gemm(backend):
    x, matrix = randn(backend, 3, 320, dtype=torch.bfloat16), randn(backend, 40, 320, seed=1) / 18
    assert_near(backend.linear(x, backend.pack(Matrix(matrix))), x.float() @ matrix.T, torch.bfloat16)


def test_triton_without_its_barriers_races_in_shared_memory(triton, remove):
    check_gemm(triton)
    remove(lambda instruction: instruction.opcode == "bar.sync")
    with pytest.raises(Fault, match=r"linear_kernel.*a race"):
        check_gemm(triton)


def test_triton_without_one_barrier_of_ours_races_in_global_memory(triton, remove, monkeypatch):
    """A prompt's splits are written to global memory, and then added to the total by other warps."""
    monkeypatch.setattr(policy, "SHARES_OF_A_STEP", 1)  # so that one program takes all of a tile's splits
    case = paged_case(triton, [(17, 600)], dtype=torch.bfloat16)
    check(case)
    lines = [line.strip() for line in inspect.getsource(paged).splitlines()]
    barrier = lines.index("tl.debug_barrier()") + 1
    remove(lambda instruction: (instruction.opcode, instruction.source) == ("bar.sync", f"paged.py:{barrier}"))
    with pytest.raises(Fault, match=r"attend_kernel.*ld\.global.*a race"):
        check(case)


def test_triton_without_its_wait_for_copies_reads_them_early(triton, remove):
    remove(lambda instruction: instruction.opcode == "cp.async.wait_group")
    with pytest.raises(Fault, match=r"a cp\.async that has not been waited for"):
        check_gemm(triton)


def test_triton_without_its_wait_for_wgmma_leaves_one_running(triton, remove):
    if torch.cuda.get_device_properties(0).major < 9:
        pytest.skip("only Hopper has wgmma")
    remove(lambda instruction: instruction.opcode.startswith("wgmma.wait_group"))
    with pytest.raises(Fault, match="wgmma"):
        check_gemm(triton)


def test_triton_loading_the_row_past_a_tables_end_is_out_of_bounds(triton):
    table = triton.pack(Matrix(randn(triton, 5, 8)))
    ids = torch.tensor([4], dtype=torch.int32, device=triton.device)
    assert_near(triton.embed(ids, table), table.values[4:])
    with pytest.raises(Fault, match=r"embed_kernel.*ld\.global.*out of bounds.* at offset 80 of an allocation of 80"):
        triton.embed(ids + 1, table)


def test_triton_reading_an_empty_tensor_is_caught(triton):
    with pytest.raises(Fault, match="uninitialised"):
        triton.norm(triton.empty(1, 8), Norm(randn(triton, 8), 1e-6))


def test_tritons_device_keeps_cudas_rules(triton):
    x = randn(triton, 1, 8)
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(1, 8)
    with pytest.raises(RuntimeError, match="while a CUDA graph is being captured"):
        triton.launch.capture(x.tolist)
    graph = triton.launch.capture(lambda: triton.scale(x, 2.0))
    x.fill_(3)
    graph.replay()
    assert graph.result.tolist() == [[6] * 8]
    graph.owned.clear()
    x = None
    with pytest.raises(Fault, match="was freed"):
        graph.replay()
