"""A PTX emulator and a stand-in CUDA device, so that tests run the compiled Triton kernels with no GPU.

| Module | Job |
| --- | --- |
| `plugin` | `pytest -p tests.emulator.plugin` installs the device before any test is imported |
| `device`, `graphs`, `driver` | What torch and Triton see: tensors on `cuda:0`, CUDA graphs, and a driver |
| `ptx` | The parser |
| `grid` | A launch: its thread blocks and their control flow |
| `threads` | Registers, and the table of instructions |
| `arithmetic`, `warps`, `loads`, `tensor_cores` | The instructions |
| `memory` | Global and shared memory, which check every access |

The instructions follow NVIDIA's "Parallel Thread Execution ISA". Only those that our kernels compile to are here.
"""

import torch

DEVICE_NAME = "PTX emulator"


def is_emulated():
    return torch.cuda.is_available() and torch.cuda.get_device_name().startswith(DEVICE_NAME)
