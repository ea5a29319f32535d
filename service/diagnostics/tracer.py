"""Running a prompt through the live model, on a KV cache of its own, while watching each op."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch

from latentserve.kernels.batch import Batch, Chunk
from latentserve.kernels.interceptor import Call, Interceptor
from latentserve.kernels.ops import Ops
from latentserve.model.decoder import Decoder
from latentserve.service.engine.kv_cache.page_pool import PAGE_SIZE
from latentserve.service.engine.request import Request

# A watcher is given the layer's index, or None outside the layers. It must run the call and return its result.
Watcher = Callable[[int | None, Call], Any]


class Tracer(Interceptor):
    """Hands each op of one layer to a watcher."""

    def __init__(self, inner: Ops, watcher: Watcher, layer: int | None) -> None:
        super().__init__(inner)
        self.watcher = watcher
        self.layer = layer

    def intercept(self, call: Call) -> Any:
        return self.watcher(self.layer, call)


def watch(decoder: Decoder, request: Request, watcher: Watcher) -> Iterator[None]:
    """Run the request's prompt under `watcher`. It yields after each layer, so that the engine can take a step.

    If the decoder has LoRA banks, they hold one adapter, which every token uses.
    """
    device = decoder.backend.device
    length = len(request.prompt)
    num_pages = -(-length // PAGE_SIZE)
    adapters = torch.ones(length, dtype=torch.int32, device=device) if decoder.banks else None

    def traced(layer: int | None = None, rows: int = length) -> Ops:
        return decoder.ops_for(None if adapters is None else adapters[:rows], Tracer(decoder.backend, watcher, layer))

    chunk = Chunk(length, length, range(num_pages), request.mask, request.positions)
    cache = decoder.new_cache(num_pages, PAGE_SIZE)
    batch = replace(Batch.build(traced(), [chunk], PAGE_SIZE, decoder.spec.windows), adapters=adapters)
    decoder.ropes.fill_up_to(length if request.positions is None else int(request.positions.max()) + 1)
    hidden_states = decoder.embed(traced(), torch.tensor(request.prompt, dtype=torch.int32, device=device))
    for number, layer in enumerate(decoder.layers):
        hidden_states = layer.forward(traced(number), hidden_states, batch, cache[number])
        yield
    traced().log_softmax(decoder.apply_lm_head(traced(rows=1), hidden_states.x[-1:]))
