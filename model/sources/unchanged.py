"""Making sure that all that was read from a folder is of one moment, as a trainer may save over it at any time."""

from contextlib import AbstractContextManager, suppress
from pathlib import Path

from latentserve.model.fields import ModelError

READ = ("*config.json", "tokenizer.json", "*.index.json", "*.safetensors", "*model*.bin", "*.gguf")


class Unchanged(AbstractContextManager["Unchanged"]):
    """Make it before reading. As a context, it checks at the end, and names a change in place of any error it made."""

    def __init__(self, folder: Path) -> None:
        self.stamps = {path: _stamp(path) for pattern in READ for path in folder.glob(pattern)}

    def check(self) -> None:
        for path, stamp in self.stamps.items():
            if _stamp(path) != stamp:
                raise ModelError(f"{path} changed while it was being loaded. Try again once it has been saved.")

    def __exit__(self, *_: object) -> None:
        self.check()


def _stamp(path: Path) -> tuple[int, ...] | None:
    """A rename moves the time of the last change too, so a file that left and came back shows."""
    with suppress(OSError):
        facts = path.stat()
        return facts.st_ino, facts.st_size, facts.st_mtime_ns, facts.st_ctime_ns
    return None
