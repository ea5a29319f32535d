"""Compiling a grammar in a child process first, to learn what it costs.

llguidance cannot be interrupted, and some small schemas take it hours, but a process can be killed. This file is also
the child's program, so it imports nothing of ours.
"""

import json
import resource
import select
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress

from llguidance import LLMatcher

MAX_BYTES = 256 * 2**20
POLL_SECONDS = 0.02


class Trial:
    """Keeps one child process, which tries one grammar at a time and ends when this process does."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds  # of processor time, so that a busy machine gives the same verdict
        self._child: subprocess.Popen[bytes] | None = None

    def cost(self, source: str, checkpoint: Callable[[], None]) -> float | None:
        """Return the seconds that compiling took, or None if it ran out of time or memory.

        `checkpoint` is called while this waits, and may raise to stop it.
        """
        child = self._running_child()
        assert child.stdin and child.stdout
        try:
            child.stdin.write(json.dumps(source).encode() + b"\n")
            child.stdin.flush()
            poller = select.poll()
            poller.register(child.stdout, select.POLLIN)
            while not poller.poll(1000 * POLL_SECONDS):
                checkpoint()
            if verdict := child.stdout.readline():
                return float(verdict)
            if child.wait() >= 0:
                raise RuntimeError(f"The process that tries grammars left with status {child.returncode}.")
        except BaseException:
            self.close()
            raise
        return None

    def close(self) -> None:
        if child := self._child:
            self._child = None
            with suppress(BrokenPipeError), child:
                child.kill()

    def _running_child(self) -> subprocess.Popen[bytes]:
        if self._child is None or self._child.poll() is not None:
            self.close()
            self._child = subprocess.Popen(
                [sys.executable, "-P", __file__, str(self.seconds)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                start_new_session=True,  # so that Ctrl-C does not reach it
            )
        return self._child


def _try_each_line(seconds: float) -> None:
    """Run the child's loop: compile the grammar on each line of stdin, and print the seconds that it took.

    Past a limit, a signal ends the process: SIGPROF for time, and SIGABRT for memory.
    """
    for limit, value in ((resource.RLIMIT_DATA, MAX_BYTES), (resource.RLIMIT_CORE, 0)):
        with suppress(ValueError):  # the limit is lower already
            resource.setrlimit(limit, (value, value))
    for line in sys.stdin:
        start = time.thread_time()
        signal.setitimer(signal.ITIMER_PROF, seconds)
        LLMatcher.validate_grammar(json.loads(line))
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(time.thread_time() - start, flush=True)


if __name__ == "__main__":
    _try_each_line(float(sys.argv[1]))
