"""The log's levels and formats, each in a process of its own."""

import json
import subprocess
import sys

import pytest

EVERY_WAY_TO_WRITE = """
import logging, sys, threading, warnings
from latentserve.service.logs import LogSettings, configure_logging

library = logging.getLogger("library")  # as torch sets its loggers up
library.addHandler(logging.StreamHandler())
library.propagate = False

configure_logging(LogSettings(*sys.argv[1:]))
logging.getLogger("latentserve").info("Two\\nlines")
library.info("Chatter")
library.warning("From a library")
logging.getLogger("huggingface_hub").warning("From the hub")
warnings.warn("Deprecated")
print("Error:", "printed", file=sys.stderr)
thread = threading.Thread(target=lambda: {}["in a thread"])
thread.start()
thread.join()
1 / 0
"""
EXPECTED = {
    "Two\nlines": "INFO",
    "Chatter": "INFO",
    "From a library": "WARNING",
    "From the hub": "WARNING",
    "UserWarning: Deprecated": "WARNING",
    "Error: printed": "ERROR",
    "KeyError: 'in a thread'": "CRITICAL",
    "ZeroDivisionError": "CRITICAL",
}


@pytest.mark.parametrize(("level", "left_out"), [("debug", []), ("info", ["Chatter"]), ("error", [*EXPECTED][:5])])
def test_all_that_python_writes_is_one_json_object_a_line(level, left_out):
    result = subprocess.run([sys.executable, "-c", EVERY_WAY_TO_WRITE, level, "json"], capture_output=True, text=True)
    lines = [json.loads(line) for line in result.stderr.splitlines()]
    expected = {text: its_level for text, its_level in EXPECTED.items() if text not in left_out}
    assert [line["level"] for line in lines] == list(expected.values())
    for line, text in zip(lines, expected, strict=True):
        assert text in line["message"] + line.get("traceback", "")
    assert result.returncode == 1
