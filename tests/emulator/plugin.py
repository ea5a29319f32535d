"""A pytest plugin that runs a session on the emulated GPU: `EMULATED_ARCH=80 pytest -p tests.emulator.plugin`."""

import os

from tests.emulator.driver import install

ARCH = int(os.environ.get("EMULATED_ARCH", 90))

install(ARCH)  # as the plugin is imported, because a conftest.py may import the kernels before any hook runs


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line(f"The device was a PTX emulator for sm_{ARCH}, and not a GPU.")
