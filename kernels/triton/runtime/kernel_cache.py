"""Triton's cache of compiled kernels, checked against digests, so that a damaged file costs only a compilation."""

import hashlib
from contextlib import suppress
from pathlib import Path

from triton.runtime.cache import FileCacheManager


class VerifiedCache(FileCacheManager):
    """Triton keeps a kernel as a group of files, and compiles it again if `get_group` returns None."""

    def get_group(self, filename: str) -> dict[str, str] | None:
        with suppress(OSError, ValueError):
            group = super().get_group(filename)
            digest_path = self.get_file(f"{filename}.sha256")
            if group and digest_path and Path(digest_path).read_bytes() == _digest(group):
                return group
        return None

    def put_group(self, filename: str, group: dict[str, str]) -> str:
        self.put(_digest(group), f"{filename}.sha256")
        return super().put_group(filename, group)


def _digest(group: dict[str, str]) -> bytes:
    return hashlib.sha256(b"".join(Path(path).read_bytes() for path in sorted(group.values()))).digest()
