"""A folder of checked files that keeps to a size. Several processes may share it, and any may be killed."""

import errno
import os
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from latentserve.kernels.staging import staged
from latentserve.model.errors import ModelError

CHECK_BYTES = 4
BLOCK = 4096  # a file is counted in whole blocks, and one more for its name
KEPT_SHARE = 0.9  # of the size, once files have to go. Finding the oldest takes a look at all of them.
LOCK_PATIENCE = 10.0  # seconds
OURS = re.compile(r"[0-9a-f]{40}(\..*\.partial)?")


class Folder:
    def __init__(self, path: Path, size: int) -> None:
        self.path, self.size = path, size
        self.lock, self.tally = FileLock(path / "lock", LOCK_PATIENCE, mode=0o600), path / "tally"
        try:
            path.mkdir(mode=0o700, parents=True, exist_ok=True)
            if path.stat().st_uid != os.geteuid():
                raise PermissionError(None, "it is another user's")
            path.chmod(0o700)
        except OSError as error:
            raise ModelError(
                f"Cannot keep pages in {path}: {error.strerror}. Choose another --prefix-cache-dir."
            ) from error

    def fits(self, size: int) -> bool:
        return _counted(size + CHECK_BYTES) <= self.size * KEPT_SHARE

    def read(self, name: str, size: int) -> memoryview | None:
        """A file that is cut, damaged or under another's name is a miss, and is removed so as to be written again."""
        with suppress(OSError):
            with (self.path / name).open("rb") as file:
                count = file.readinto(data := memoryview(bytearray(size + CHECK_BYTES + 1)))
            if count == size + CHECK_BYTES and data[size:count] == _check(name, data[:size]):
                return data[:size]
            (self.path / name).unlink()
        return None

    def touch(self, name: str) -> bool:
        """Note that it was used, if it is there."""
        with suppress(OSError):
            os.utime(self.path / name)
            return True
        return False

    def write(self, name: str, data: memoryview) -> None:
        check, size = _check(name, data), _counted(len(data) + CHECK_BYTES)
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        with self._locked():
            self._reserve(size)
            with staged(self.path / name) as staging, open(staging, "wb", opener=_privately) as file:
                file.writelines([data, check])

    def trim(self) -> None:
        with self._locked():
            self._reserve(0)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """Hold the lock. After one wait in vain, later calls fail at once until it is free, so no queue builds up."""
        try:
            with self.lock:
                self.lock.timeout = LOCK_PATIENCE
                yield
        except Timeout as error:
            self.lock.timeout = 0
            raise OSError(errno.EBUSY, "another process keeps its lock") from error

    def _reserve(self, size: int) -> None:
        """The tally is raised before a file is written, so it is never too low."""
        try:
            used = abs(int(self.tally.read_bytes()))
        except (OSError, ValueError):
            used = self.size + 1
        if used + size > self.size:
            used = self._evict_to(int(self.size * KEPT_SHARE) - size)
        with open(self.tally, "wb", opener=_privately) as file:
            file.write(b"%d" % (used + size))

    def _evict_to(self, size: int) -> int:
        files = []
        for entry in os.scandir(self.path):
            with suppress(OSError):
                if OURS.fullmatch(entry.name):
                    files.append((entry.stat().st_mtime_ns, _counted(entry.stat().st_size), entry.path))
        used = sum(own for _, own, _ in files)
        for _, own, path in sorted(files):
            if used > size:
                Path(path).unlink(missing_ok=True)
                used -= own
        return used


def _check(name: str, data: memoryview) -> bytes:
    return zlib.crc32(data, zlib.crc32(name.encode())).to_bytes(CHECK_BYTES)


def _counted(size: int) -> int:
    return size + -size % BLOCK + BLOCK


def _privately(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
