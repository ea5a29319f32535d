"""The command line, with a wrong kernel, and a model that goes on loading until a file exists.

python -m tests.end_to_end.faulty_server FILE serve ...
"""

import sys
from pathlib import Path

from latentserve.kernels.cpu import backend
from latentserve.service.cli.main import app
from latentserve.service.engine.engine import Engine
from tests.end_to_end.servers import wait_until
from tests.service.faults import WrongScale

if __name__ == "__main__":
    loaded = Path(sys.argv.pop(1))
    backend.CpuBackend = WrongScale
    Engine.warm_up = lambda _: wait_until(loaded.exists)
    app(prog_name="latentserve")
