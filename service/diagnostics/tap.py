"""Running a prompt through the live model, on a cache of its own, while watching each kernel call."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, cast

import torch

from latentserve.kernels.backend import Backend
from latentserve.kernels.batch import Batch, Chunk
from latentserve.kernels.ops import KERNELS
from latentserve.model.decoder import Decoder
from latentserve.service.diagnostics.twin import Call
from latentserve.service.engine.kv_cache.page_pool import PAGE_SIZE
from latentserve.service.engine.request import Request

Watcher = Callable[[int | None, Call], Any]  # given the layer, if any, it runs the call and returns its result


class Tap:
    """Stands in for a backend."""

    write_cache_spliced = Backend.write_cache_spliced  # so that its steps come through here one by one

    def __init__(self, backend: Backend, watcher: Watcher, layer: int | None) -> None:
        self.backend, self.watcher, self.layer = backend, watcher, layer

    def __getattr__(self, name: str) -> Any:
        if name not in KERNELS:
            return getattr(self.backend, name)
        return lambda *args, **kwargs: self.watcher(self.layer, Call.of(self.backend, name, *args, **kwargs))


def watch(decoder: Decoder, request: Request, watcher: Watcher) -> Iterator[None]:
    """Any banks are of one adapter. It pauses after each layer, so that the engine can take a step."""

    length, pages = len(request.prompt), -(-len(request.prompt) // PAGE_SIZE)
    adapters = torch.ones(length, dtype=torch.int32, device=decoder.backend.device) if decoder.banks else None

    def tap(layer: int | None = None, rows: int = length) -> Backend:
        own = None if adapters is None else adapters[:rows]
        return decoder.acting(own, cast(Backend, Tap(decoder.backend, watcher, layer)))

    chunk, cache = (
        Chunk(length, length, range(pages), request.mask, request.positions),
        decoder.new_cache(pages, PAGE_SIZE),
    )
    batch = replace(Batch.build(tap(), [chunk], PAGE_SIZE, decoder.spec.windows), adapters=adapters)
    decoder.ropes.cover(length if request.positions is None else int(request.positions.max()) + 1)
    flow = decoder.ends.embed(tap(), torch.tensor(request.prompt, dtype=torch.int32, device=decoder.backend.device))
    for number, layer in enumerate(decoder.layers):
        flow = layer.forward(tap(number), flow, batch, cache[number])
        yield
    tap().log_softmax(decoder.ends.logits(tap(rows=1), flow.x[-1:]))
