"""The process's log, on standard error: lines of text, or one JSON object a line.

Only the commands and the stages that they start set it up, as the library may be running inside a trainer.
"""

import io
import logging
import sys
import threading
from types import TracebackType
from typing import Any, Literal, NamedTuple

LogLevel = Literal["debug", "info", "warning", "error"]
LogFormat = Literal["text", "json"]

logger = logging.getLogger("latentserve")


class LogSettings(NamedTuple):
    level: LogLevel = "info"
    format: LogFormat = "text"


class _CurrentStderr:
    """A log stream that looks `sys.stderr` up at each write, as rich replaces that while it draws progress bars."""

    def write(self, text: str) -> None:
        print(text, end="", file=sys.stderr, flush=True)


class _LoggedWrites(io.BytesIO):
    """A stream that logs what is written to it as errors."""

    def write(self, data: Any) -> int:
        if text := bytes(data).decode(errors="replace").strip():
            logging.getLogger("stderr").error("%s", text)
        return len(data)


_handler = logging.StreamHandler[Any](_CurrentStderr())
_settings = LogSettings()


def log_settings() -> LogSettings:
    """Return the settings that are in force, for a child process."""
    return _settings


def configure_logging(settings: LogSettings) -> None:
    """Set the level and the format. Other libraries log only warnings and errors, except at the level `debug`."""
    global _settings
    _settings = settings
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", handlers=[_handler])
    _handler.setLevel(settings.level.upper())
    logger.setLevel(settings.level.upper())
    if settings.level == "debug":
        logging.root.setLevel(logging.INFO)  # at DEBUG, Numba logs every bytecode that it compiles
    if settings.format == "json":
        _write_json()
        _capture_other_output()


def _write_json() -> None:
    from pythonjsonlogger.json import JsonFormatter  # here, so that the kernel tools run without it

    names = {"levelname": "level", "name": "logger", "exc_info": "traceback"}
    _handler.setFormatter(JsonFormatter("%(levelname)s %(name)s %(message)s", rename_fields=names, timestamp=True))
    _handler.setStream(sys.stderr)


def _capture_other_output() -> None:
    """Send to the log all else that Python would write to standard error."""
    import huggingface_hub.utils.logging  # noqa: F401  # which adds a handler when it is imported, as torch has

    for library_logger in list(logging.root.manager.loggerDict.values()):
        if isinstance(library_logger, logging.Logger) and logging.StreamHandler in map(type, library_logger.handlers):
            library_logger.handlers.clear()
            library_logger.propagate = True
    logging.captureWarnings(True)
    sys.excepthook = _log_uncaught
    threading.excepthook = _log_uncaught_in_thread
    sys.stderr = io.TextIOWrapper(_LoggedWrites(), "utf-8", "backslashreplace", line_buffering=True)
    logging.raiseExceptions = False  # or a failure to write the log would be reported to the log, for ever


def _log_uncaught(_: type[BaseException], error: BaseException | None, __: TracebackType | None) -> None:
    logger.critical("Uncaught exception in the thread %s.", threading.current_thread().name, exc_info=error)


def _log_uncaught_in_thread(failure: threading.ExceptHookArgs) -> None:
    _log_uncaught(failure.exc_type, failure.exc_value, failure.exc_traceback)
