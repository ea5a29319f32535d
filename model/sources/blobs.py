"""Checking a download. The hub's cache keeps each file as a link to a blob, which is named by the file's ETag.

The hub's ETag is the SHA-256 of a large file, and git's SHA-1 of a small one.
"""

import hashlib
from contextlib import suppress
from pathlib import Path

from latentserve.kernels.cache_folder import cache_folder
from latentserve.model.digest import file_digest

SHA1_DIGITS, SHA256_DIGITS = 40, 64


def blob_of(path: Path) -> Path | None:
    """Return the blob that a snapshot's file links to, or None if the file is not such a link."""
    target = path.resolve()
    return target if path.is_symlink() and target.parent.name == "blobs" else None


def differs_from_etag(path: Path) -> bool:
    """Return whether a snapshot's file has other content than the hub gave for it."""
    blob = blob_of(path)
    if blob is None or len(blob.name) not in (SHA1_DIGITS, SHA256_DIGITS):
        return False
    with suppress(OSError):
        return _confirmation(blob).read_text() != file_digest(blob)
    return blob.name != (_git_digest(blob) if len(blob.name) == SHA1_DIGITS else file_digest(blob))


def confirm(path: Path) -> None:
    """Take a file's present content as the right one, for a mirror whose ETags are not the hub's digests."""
    note = _confirmation(path.resolve())
    with suppress(OSError):  # with a read-only cache folder, the next start downloads it again
        note.parent.mkdir(parents=True, exist_ok=True)
        note.write_text(file_digest(path))


def _confirmation(blob: Path) -> Path:
    return cache_folder() / "digests" / f"etag-{blob.name}"


def _git_digest(path: Path) -> str:
    header = b"blob %d\0" % path.stat().st_size
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.sha1(header, usedforsecurity=False)).hexdigest()
