"""A start that is interrupted, or that the machine fails."""

import signal
import subprocess
import sys

import pytest

IMPORTING = """
class Finder:
    def find_spec(name, *_):
        if name == "typer":
            {}
sys.meta_path.insert(0, Finder)
"""
LOADING = """
from latentserve.service.engine.engine import Engine
def load(**_):
    {}
Engine.load = load
"""


def serve(moment, action):
    """Run the program, which does `action` at that moment of its start."""
    script = f"import os, sys, time\n{moment.format(action)}\nfrom latentserve.service.__main__ import main\nmain()"
    done = subprocess.run([sys.executable, "-c", script, "serve", "--port", "0"], capture_output=True, timeout=120)
    return done.returncode, [line for line in done.stderr.decode().splitlines() if "Listening on" not in line]


@pytest.mark.parametrize(
    ("moment", "number"),
    [(IMPORTING, signal.SIGINT), (IMPORTING, signal.SIGTERM), (LOADING, signal.SIGTERM)],
    ids=["ctrl-c", "importing", "loading"],
)
def test_a_signal_ends_a_start_quietly(moment, number):
    assert serve(moment, f"os.kill(os.getpid(), {number.value}); time.sleep(600)") == (0, [])


@pytest.mark.parametrize(
    ("moment", "error", "words"),
    [(LOADING, "OSError(28, 'No space left', '/cache')", "/cache"), (IMPORTING, "MemoryError", "not enough memory")],
    ids=["disk", "memory"],
)
def test_a_failing_machine_gives_one_line(moment, error, words):
    status, (line,) = serve(moment, f"raise {error}")
    assert status == 1 and words in line
