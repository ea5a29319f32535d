"""The program's entry. It imports nothing slow before it has taken over the signals."""

import os
import signal
import sys
from types import FrameType


def _leave(number: int, _: FrameType | None) -> None:
    """At once: unwinding through an import or a compiler prints a traceback, or aborts. A server is meant to stop."""
    os._exit(0 if sys.argv[1:2] == ["serve"] else 128 + number)


def main() -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _leave)
    try:
        from latentserve.service.cli.main import app

        app(prog_name="latentserve")
    except OSError as error:
        sys.exit(f"Error: {error}")
    except MemoryError:
        sys.exit("Error: There is not enough memory. Raise the limit, lower --kv-cache-tokens, or use a smaller model.")


if __name__ == "__main__":
    main()
