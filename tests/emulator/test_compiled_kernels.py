"""A part of `make ptx-check`. It runs in a new process, as this one has imported the kernels for the interpreter."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

TESTS = {
    90: [
        "tests/emulator/test_planted_faults.py",
        "tests/kernels/test_recording.py",
        "tests/kernels/test_attention.py::test_half_precision",
        "tests/service/engine/test_execution.py::test_a_triton_graph_serves_later_batches_of_other_lengths[v32]",
    ],
    80: [
        "tests/emulator/test_planted_faults.py",
        "tests/kernels/test_triton.py::test_an_expert_with_several_tiles_in_bfloat16",
    ],
}


@pytest.mark.skipif(torch.cuda.is_available(), reason="the kernel tests run on the GPU itself")
@pytest.mark.parametrize("arch", TESTS)
def test_the_compiled_kernels_pass_in_the_emulator(arch):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "tests.emulator.plugin", "-k", "triton", *TESTS[arch]]
    environment = os.environ | {"EMULATED_ARCH": str(arch), "TRITON_INTERPRET": "0"}
    done = subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert f"PTX emulator for sm_{arch}" in done.stdout
