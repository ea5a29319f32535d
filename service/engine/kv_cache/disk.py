"""The disk tier of prefix caching (`--prefix-cache-dir`): pages and snapshots that outlive eviction and restarts.

`DiskTier` decides what is saved and loaded. `DiskKVStore` copies between the cache's tensors and files, and writes on
a thread of its own, so that no step waits for the disk. `BoundedFolder` checks the files and keeps them to a size.
"""

import errno
import hashlib
import logging
import os
import re
import time
import zlib
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
from filelock import FileLock, Timeout
from torch import Tensor

from latentserve.kernels.staging import staged
from latentserve.model.errors import ModelError
from latentserve.model.layers.kv_cache import CacheSize, KVCache
from latentserve.model.spec import GqaSpec, MlaSpec, ModelSpec
from latentserve.service.engine.kv_cache.groups import (
    FullAttentionGroup,
    KVCacheGroup,
    RecurrentStateGroup,
    SlidingWindowGroup,
)
from latentserve.service.engine.kv_cache.page_pool import CachedPage, PagePool
from latentserve.service.engine.sequence import Sequence, TokenCounts

MAX_READ_SECONDS = 0.02  # between two steps
LOCK_TIMEOUT = 10.0  # seconds
CHECKSUM_BYTES = 4
BLOCK_BYTES = 4096  # of the file system
LOW_WATERMARK = 0.9  # the share of a folder's size that eviction leaves, as finding the oldest files means a full scan
PAGE_FILE = re.compile(r"[0-9a-f]{40}(\..*\.partial)?")

logger = logging.getLogger("latentserve")


class DiskTier:
    """Saves sequences' pages as they fill, and loads a waiting sequence's back into the prefix cache."""

    def __init__(self, store: "DiskKVStore", full: FullAttentionGroup, others: tuple[KVCacheGroup, ...]) -> None:
        self.store = store
        self.full = full
        self.others = others
        self._loads: dict[Sequence, Iterator[bool]] = {}

    def commit(self, computed: TokenCounts) -> None:
        """Save the full-attention pages that a step has filled and, at the end of a prompt, those of every group."""
        for sequence, num_tokens in computed.items():
            for page_index in self.full.filled_pages(sequence, num_tokens):
                self.store.save(self.full, self.full.key(sequence, page_index))
            if 0 <= sequence.num_computed_tokens - sequence.num_prompt_tokens < num_tokens:
                self.save(sequence)

    def save(self, sequence: Sequence) -> None:
        """Save all that is cached of a sequence. The last page goes first, so a prefix outlives its continuations."""
        for page_index in reversed(range(sequence.num_computed_tokens // self.full.page_size)):
            key = self.full.key(sequence, page_index)
            for group in (self.full, *self.others):
                self.store.save(group, key)

    def load(self, sequence: Sequence, started: float) -> bool:
        """Go on loading a sequence's pages until `MAX_READ_SECONDS` after `started`. Returns whether any was read."""
        if sequence not in self._loads:
            self._loads[sequence] = self._load_pages(sequence)
        any_read = False
        for was_read in self._loads[sequence]:
            any_read |= was_read
            if any_read and time.monotonic() > started + MAX_READ_SECONDS:
                break
        return any_read

    def cancel_load(self, sequence: Sequence) -> None:
        self._loads.pop(sequence, None)

    def _load_pages(self, sequence: Sequence) -> Iterator[bool]:
        """Load the full-attention pages, and then what the other groups need for the longest hit among those.

        After each page, it yields whether the page was read from the disk.
        """
        keys: list[bytes] = []
        while not sequence.needs_prompt_scores and (key := self.full.key(sequence, len(keys))):  # files lack logprobs
            yield self._fetch(self.full, key)
            if key not in self.full.pool.cached:
                break
            keys.append(key)
        num_hit_pages = len(keys)
        for group in self.others:
            num_hit_pages = min(num_hit_pages, group.max_hit_pages(sequence))
            for page_index in reversed(range(num_hit_pages)):
                yield self._fetch(group, keys[page_index])
                if keys[page_index] not in group.pool.cached:
                    num_hit_pages = page_index
                elif page_index <= group.first_page_needed(num_hit_pages):
                    break

    def _fetch(self, group: KVCacheGroup, key: bytes) -> bool:
        """Load a page, and return whether it was read. One that is in memory becomes the last to be evicted."""
        if key in group.pool.cached:
            group.pool.free([group.pool.share(key)])
            return False
        return self.store.load(group, key)


class DiskKVStore:
    """Keeps one file for each cached page of each group, named by the model's fingerprint and the page's key."""

    def __init__(self, path: Path, max_bytes: int) -> None:
        self.folder = BoundedFolder(path / "latentserve-pages", max_bytes)
        self.writer = ThreadPoolExecutor(1, "pages")  # an orderly exit waits for it
        self.writer.submit(self.folder.trim)
        self._queued: dict[str, CachedPage] = {}  # by file name
        self._clearing: Future[None] | None = None  # the last call of `clear`
        self._has_warned = False
        self._tensors: dict[str, list[Tensor]] = {}  # by a group's name. The first axis of each is the page.
        self._name_prefixes: dict[str, bytes] = {}

    def bind(
        self, spec: ModelSpec, cache: KVCache, pages: CacheSize, fingerprint: str, mtp_tensors: list[Tensor]
    ) -> None:
        """Serve this model's cache from now on. `mtp_tensors` are what its MTP head keeps for each page, if any."""
        self._tensors = _tensors_by_group(spec, cache, pages)
        self._tensors[FullAttentionGroup.name] += mtp_tensors
        for group_name, tensors in self._tensors.items():
            if not self.folder.fits(sum(tensor[0].nbytes for tensor in tensors)):
                raise ModelError("--prefix-cache-gb is too small for one of this model's pages or snapshots. Raise it.")
            shapes = [tuple(tensor.shape[1:]) for tensor in tensors]
            self._name_prefixes[group_name] = repr((fingerprint, group_name, shapes)).encode()

    def save(self, group: KVCacheGroup, key: bytes) -> None:
        """Queue a page to be written, if it is cached. It is skipped if it is evicted before its turn."""
        if entry := group.pool.cached.get(key):
            name = self._file_name(group, key)
            if self._queued.get(name) is not entry:
                self._queued[name] = entry
                self.writer.submit(self._write, name, self._tensors[group.name], group.pool, key, entry)

    def load(self, group: KVCacheGroup, key: bytes) -> bool:
        """Read a page into the prefix cache, where nobody holds it. Returns whether that could be done."""
        if not group.pool.num_free or (self._clearing and not self._clearing.done()):
            return False
        tensors = self._tensors[group.name]
        sizes = [tensor[0].nbytes for tensor in tensors]
        data = self.folder.read(self._file_name(group, key), sum(sizes))
        if data is None:
            return False
        page = group.pool.allocate()
        for tensor, part in zip(tensors, torch.frombuffer(data, dtype=torch.uint8).split(sizes), strict=True):
            tensor[page].view(torch.uint8).copy_(part.view(*tensor.shape[1:-1], -1))
        group.pool.cache(key, page).on_disk = True
        group.pool.free([page])
        return True

    def clear(self) -> Future[None]:
        """Delete every file, after the writes that are queued. No page is loaded meanwhile."""
        self._clearing = self.writer.submit(self.folder.clear)
        return self._clearing

    def flush(self, timeout: float) -> bool:
        """Wait up to `timeout` seconds for the queued pages to be written. Returns whether they were."""
        return bool(wait([self.writer.submit(lambda: None)], timeout).done)

    def _file_name(self, group: KVCacheGroup, key: bytes) -> str:
        return hashlib.sha256(self._name_prefixes[group.name] + key).hexdigest()[:40]

    def _write(self, name: str, tensors: list[Tensor], pool: PagePool, key: bytes, entry: CachedPage) -> None:
        """Write a page's file, on the writer's thread."""
        self._queued.pop(name, None)
        if (entry.on_disk and self.folder.touch(name)) or pool.cached.get(key) is not entry:
            return
        data = torch.cat([tensor[entry.page].view(torch.uint8).flatten() for tensor in tensors]).cpu()
        if pool.cached.get(key) is not entry:  # it was evicted meanwhile, so a step may have overwritten it
            return
        try:
            self.folder.write(name, data.numpy().data)
            entry.on_disk = True
        except OSError as error:
            if not self._has_warned:
                logger.warning("Cannot keep pages in %s: %s. Serving goes on.", self.folder.path, error.strerror)
            self._has_warned = True


def _tensors_by_group(spec: ModelSpec, cache: KVCache, pages: CacheSize) -> dict[str, list[Tensor]]:
    tensors: dict[str, list[Tensor]] = {
        group.name: [] for group in (FullAttentionGroup, SlidingWindowGroup, RecurrentStateGroup)
    }
    # Some layers read another's cache, which is saved once.
    distinct = {id(layer): (mixer, layer) for mixer, layer in zip(spec.mixers, cache, strict=True)}
    for mixer, layer in distinct.values():
        if not isinstance(mixer, MlaSpec | GqaSpec):
            tensors[RecurrentStateGroup.name] += [tensor for tensor in layer.tensors if tensor.numel()]
        elif mixer.window and pages.windowed:
            tensors[SlidingWindowGroup.name] += layer.tensors
        else:
            tensors[FullAttentionGroup.name] += layer.tensors
    return tensors


class BoundedFolder:
    """A folder of checksummed files that keeps to a size. Several processes may share it, and any may be killed."""

    def __init__(self, path: Path, max_bytes: int) -> None:
        self.path = path
        self.max_bytes = max_bytes
        self.lock = FileLock(path / "lock", LOCK_TIMEOUT, mode=0o600)
        self._tally = path / "tally"  # holds how many bytes are in use
        try:
            path.mkdir(mode=0o700, parents=True, exist_ok=True)
            if path.stat().st_uid != os.geteuid():
                raise PermissionError(None, "it is another user's")
            path.chmod(0o700)
        except OSError as error:
            problem = f"Cannot keep pages in {path}: {error.strerror}."
            raise ModelError(f"{problem} Choose another --prefix-cache-dir.") from error

    def fits(self, size: int) -> bool:
        """Return whether the folder can hold a file with so many bytes of data."""
        return _size_on_disk(size + CHECKSUM_BYTES) <= self.max_bytes * LOW_WATERMARK

    def read(self, name: str, size: int) -> memoryview | None:
        """Return a file's data. One that is cut, damaged or misnamed is a miss, and is removed to be written again."""
        buffer = memoryview(bytearray(size + CHECKSUM_BYTES + 1))  # the spare byte shows a file that is too long
        with suppress(OSError):
            with (self.path / name).open("rb") as file:
                num_read = file.readinto(buffer)
            if num_read == size + CHECKSUM_BYTES and buffer[size:num_read] == _checksum(name, buffer[:size]):
                return buffer[:size]
            (self.path / name).unlink()
        return None

    def touch(self, name: str) -> bool:
        """Mark a file as recently used. Returns whether it is there."""
        with suppress(OSError):
            os.utime(self.path / name)
            return True
        return False

    def write(self, name: str, data: memoryview) -> None:
        checksum = _checksum(name, data)
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        with self._locked():
            self._reserve(_size_on_disk(len(data) + CHECKSUM_BYTES))
            with staged(self.path / name) as staging, open(staging, "wb", opener=_open_privately) as file:
                file.writelines([data, checksum])

    def trim(self) -> None:
        """Evict files if the folder is past its size, as when that has been lowered."""
        with self._locked():
            self._reserve(0)

    def clear(self) -> None:
        """Delete every page's file. A name does not say which model wrote it, so those of other models go too."""
        with self._locked():
            self._evict_to(0)
            self._tally.unlink(missing_ok=True)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """Hold the lock. After one timeout, later calls fail at once until it is free, so no queue builds up."""
        try:
            with self.lock:
                self.lock.timeout = LOCK_TIMEOUT
                yield
        except Timeout as error:
            self.lock.timeout = 0
            raise OSError(errno.EBUSY, "another process keeps its lock") from error

    def _reserve(self, size: int) -> None:
        """Make room for a file. The tally is raised before the file is written, so it is never too low."""
        try:
            used = abs(int(self._tally.read_bytes()))
        except (OSError, ValueError):
            used = self.max_bytes + 1  # so that the files are counted again
        if used + size > self.max_bytes:
            used = self._evict_to(int(self.max_bytes * LOW_WATERMARK) - size)
        with open(self._tally, "wb", opener=_open_privately) as file:
            file.write(b"%d" % (used + size))

    def _evict_to(self, target: int) -> int:
        """Remove the least recently used files until at most `target` bytes are left. Returns how many are."""
        files = []
        for entry in os.scandir(self.path):
            with suppress(OSError):
                if PAGE_FILE.fullmatch(entry.name):
                    files.append((entry.stat().st_mtime_ns, _size_on_disk(entry.stat().st_size), entry.path))
        used = sum(size for _, size, _ in files)
        for _, size, path in sorted(files):
            if used > target:
                Path(path).unlink(missing_ok=True)
                used -= size
        return used


def _checksum(name: str, data: memoryview) -> bytes:
    return zlib.crc32(data, zlib.crc32(name.encode())).to_bytes(CHECKSUM_BYTES)


def _size_on_disk(size: int) -> int:
    """Count a file in whole blocks, and one more for its name."""
    return size + -size % BLOCK_BYTES + BLOCK_BYTES


def _open_privately(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
