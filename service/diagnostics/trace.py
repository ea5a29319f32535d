"""Tracing a prompt through the live model, on a KV cache of its own, one op at a time.

The trace report gives each op's time and error, and says where values stop being finite.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from latentserve.kernels.batch import Batch, Chunk
from latentserve.kernels.cases.compare import compare, outputs
from latentserve.kernels.interceptor import Call, Interceptor
from latentserve.kernels.ops import Ops
from latentserve.model.decoder import Decoder
from latentserve.model.layers.embedding import ImageEmbeddings
from latentserve.service.diagnostics.inventory import RunInfo, run_info
from latentserve.service.engine.images.cache import ImageKey
from latentserve.service.engine.images.encoder import ImageEncoder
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


def watch(
    decoder: Decoder, request: Request, watcher: Watcher, image_encoder: ImageEncoder | None = None
) -> Iterator[None]:
    """Run the request's prompt under `watcher`. It yields after each layer, so that the engine can take a step.

    If the decoder has LoRA banks, they hold one adapter, which every token uses. A request's images need the
    `image_encoder`, whose own ops are not watched.
    """
    images = None
    if request.images:
        assert image_encoder
        images = yield from _embed_images(image_encoder, request)
    device = decoder.backend.device
    length = len(request.prompt)
    num_pages = -(-length // PAGE_SIZE)
    adapters = torch.ones(length, dtype=torch.int32, device=device) if decoder.banks else None

    def traced(layer: int | None = None, rows: int = length) -> Ops:
        return decoder.ops_for(None if adapters is None else adapters[:rows], Tracer(decoder.backend, watcher, layer))

    chunk = Chunk(length, length, range(num_pages), request.mask, request.positions)
    cache = decoder.new_cache(num_pages, PAGE_SIZE)
    batch = replace(Batch.build(traced(), [chunk], PAGE_SIZE, decoder.spec.windows), adapters=adapters)
    if images and image_encoder and image_encoder.tower.spec.bidirectional == "window layers":
        batch.visible_rows[None][:, 1] = torch.arange(length, device=device)  # full attention stays causal
    decoder.ropes.fill_up_to(length if request.positions is None else int(request.positions.max()) + 1)
    hidden_states = decoder.embed(traced(), torch.tensor(request.prompt, dtype=torch.int32, device=device), images)
    for number, layer in enumerate(decoder.layers):
        hidden_states = layer.forward(traced(number), hidden_states, batch, cache[number])
        yield
    traced().log_softmax(decoder.apply_lm_head(traced(rows=1), hidden_states.x[-1:]))


def _embed_images(encoder: ImageEncoder, request: Request) -> Generator[None, None, ImageEmbeddings]:
    embeddings = []
    for image in request.images:
        key = ImageKey(request.owner, request.cache_salt, image.digest)
        embeddings.append((yield from encoder.embeddings_of(key, image)))
    rows = torch.from_numpy(np.concatenate([image.token_indices for image in request.images]))
    return ImageEmbeddings(rows.to(encoder.backend.device), torch.cat(embeddings), encoder.tower.spec.pad_token_id)


@dataclass(frozen=True)
class NonFinite:
    index: list[int]  # in the kernel's output; the first axis is the token
    value: str


@dataclass(frozen=True)
class TraceEntry:
    """One call of a kernel."""

    layer: int | None  # None for the embedding and the LM head
    kernel: str
    seconds: float
    max_abs_error: float | None  # against the reference in float64, on the same input
    max_abs_value: float
    wrong_integers: int  # chosen keys or experts that differ from the reference's, as near ties may
    non_finite: NonFinite | None


@dataclass(frozen=True)
class TraceReport(RunInfo):
    first_non_finite: TraceEntry | None
    seconds_by_kernel: dict[str, float]
    results: list[TraceEntry]


def trace(
    decoder: Decoder, request: Request, image_encoder: ImageEncoder | None = None
) -> Iterator[TraceReport | None]:
    """Run the prompt a layer at a time. Yields None after each layer, and then the report."""
    backend = decoder.backend
    entries: list[TraceEntry] = []

    def watcher(layer: int | None, call: Call) -> Any:
        seconds = 0.0

        def run_timed(call: Call) -> Any:
            nonlocal seconds
            backend.synchronize()
            start = time.perf_counter()
            result = call()
            backend.synchronize()
            seconds = time.perf_counter() - start
            return result

        result, difference = compare(backend, call, run_timed)
        entry = TraceEntry(
            layer=layer,
            kernel=call.method,
            seconds=seconds,
            max_abs_error=difference.error,
            max_abs_value=difference.magnitude,
            wrong_integers=difference.wrong_integers,
            non_finite=_first_non_finite(call, result),
        )
        entries.append(entry)
        return result

    yield from watch(decoder, request, watcher, image_encoder)
    totals: defaultdict[str, float] = defaultdict(float)
    for entry in entries:
        totals[entry.kernel] += entry.seconds
    yield TraceReport(
        **run_info(backend, decoder.spec.shape),
        first_non_finite=next((entry for entry in entries if entry.non_finite), None),
        seconds_by_kernel=dict(sorted(totals.items(), key=lambda total: -total[1])),
        results=entries,
    )


def _first_non_finite(call: Call, result: Any) -> NonFinite | None:
    output = outputs(call, result)[0]
    finite = output.isfinite()
    if finite.all():
        return None
    index = (~finite).nonzero()[0].tolist()
    return NonFinite(index, str(float(output[tuple(index)])))
