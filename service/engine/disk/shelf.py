"""Between a cache's tensors and a folder. Pages are written on a thread of their own, so no step waits for the disk."""

import hashlib
import logging
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import torch
from torch import Tensor

from latentserve.model.errors import ModelError
from latentserve.model.layers.kv_cache import CacheSize, KVCache
from latentserve.model.spec import GqaSpec, MlaSpec, ModelSpec
from latentserve.service.engine.disk.folder import Folder
from latentserve.service.engine.scheduling.page_pool import CachedPage, PagePool
from latentserve.service.engine.scheduling.restoring import Kind

logger = logging.getLogger("latentserve")


class Shelf:
    def __init__(self, path: Path, size: int) -> None:
        self.folder, self.warned = Folder(path / "latentserve-pages", size), False
        self.writer = ThreadPoolExecutor(1, "pages")  # an orderly exit waits for it
        self.writer.submit(self.folder.trim)
        self.queued: dict[str, CachedPage] = {}

    def use(self, spec: ModelSpec, cache: KVCache, pages: CacheSize, fingerprint: str) -> None:
        self.tensors: dict[Kind, list[Tensor]] = {"full": [], "windowed": [], "states": []}
        for mixer, layer in {id(own): (mixer, own) for mixer, own in zip(spec.mixers, cache, strict=True)}.values():
            if isinstance(mixer, MlaSpec | GqaSpec):
                self.tensors["windowed" if mixer.window and pages.windowed else "full"] += layer.tensors
            else:
                self.tensors["states"] += (tensor for tensor in layer.tensors if tensor.numel())
        if not all(self.folder.fits(sum(own[0].nbytes for own in tensors)) for tensors in self.tensors.values()):
            raise ModelError("--prefix-cache-gb is too small for one of this model's pages or snapshots. Raise it.")
        shapes = {kind: [own.shape[1:] for own in tensors] for kind, tensors in self.tensors.items()}
        self.stems = {kind: repr((fingerprint, kind, own)).encode() for kind, own in shapes.items()}

    def save(self, kind: Kind, pool: PagePool, key: bytes) -> None:
        """Soon, if the pool has the page and still does then."""
        if (entry := pool.cached.get(key)) and self.queued.get(name := self._name(kind, key)) is not entry:
            self.queued[name] = entry
            self.writer.submit(self._write, name, self.tensors[kind], pool, key, entry)

    def load(self, kind: Kind, pool: PagePool, key: bytes) -> bool:
        """Whether it is now a cached page that nobody holds."""
        sizes = [own[0].nbytes for own in self.tensors[kind]]
        if not pool.available or (data := self.folder.read(self._name(kind, key), sum(sizes))) is None:
            return False
        page = pool.allocate()
        for tensor, part in zip(
            self.tensors[kind], torch.frombuffer(data, dtype=torch.uint8).split(sizes), strict=True
        ):
            tensor[page].view(torch.uint8).copy_(part.view(*tensor.shape[1:-1], -1))
        pool.publish(key, page).on_disk = True
        pool.release([page])
        return True

    def flush(self, timeout: float) -> bool:
        """Wait up to `timeout` seconds for the queued pages to be written. Returns whether they were."""
        return bool(wait([self.writer.submit(lambda: None)], timeout).done)

    def _name(self, kind: Kind, key: bytes) -> str:
        return hashlib.sha256(self.stems[kind] + key).hexdigest()[:40]

    def _write(self, name: str, tensors: list[Tensor], pool: PagePool, key: bytes, entry: CachedPage) -> None:
        self.queued.pop(name, None)
        if (entry.on_disk and self.folder.touch(name)) or pool.cached.get(key) is not entry:
            return
        data = torch.cat([own[entry.page].view(torch.uint8).flatten() for own in tensors]).cpu()
        try:
            if pool.cached.get(key) is entry:  # a page is written again only after it has left the pool's list
                self.folder.write(name, data.numpy().data)
                entry.on_disk = True
        except OSError as error:
            if not self.warned:
                logger.warning("Cannot keep pages in %s: %s. Serving goes on.", self.folder.path, error.strerror)
            self.warned = True
