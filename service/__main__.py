"""The program's entry. It imports nothing slow before it has taken over the signals."""

import os
import signal
import sys
from types import FrameType

from latentserve.service.cli.imports import long_lived_imports


def _exit_at_once(number: int, _: FrameType | None) -> None:
    """Exit without unwinding the stack. Unwinding an import or a compiler prints a traceback, or aborts."""
    is_server = sys.argv[1:2] == ["serve"]  # for which a signal is the normal way to stop
    os._exit(0 if is_server else 128 + number)


def main() -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _exit_at_once)
    try:
        with long_lived_imports():
            from latentserve.service.cli.main import app

        app(prog_name="latentserve")
    except OSError as error:
        sys.exit(f"Error: {error}")
    except MemoryError:
        sys.exit("Error: There is not enough memory. Raise the limit, lower --kv-cache-tokens, or use a smaller model.")


if __name__ == "__main__":
    main()
