"""An encoder, served: texts wait in a queue, and each step does a little of the work, on the caller's thread."""

import copy
from collections import deque
from collections.abc import Generator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import torch

from latentserve.kernels.backend import Backend
from latentserve.kernels.progress import doing
from latentserve.model.chat.tokenizer import Tokenizer
from latentserve.model.digest import digest_of
from latentserve.model.encoders.encoder import Encoder, EncoderInput, Vectors
from latentserve.model.encoders.spec import EncoderSpec, EncoderTask, encoder_task, read_encoder_spec
from latentserve.model.errors import ModelError
from latentserve.model.loader.checkpoint import Checkpoint
from latentserve.model.loader.fetch import fetch, fetch_beside
from latentserve.model.loader.prepare import commit_of
from latentserve.model.sizes import sizes_of
from latentserve.model.weights.source import DummySource
from latentserve.service.engine.fingerprint import Fingerprint
from latentserve.service.engine.options import EngineOptions

PRODUCTS_IN_A_STEP = 4e8  # for each of the backend's free rows: some tens of milliseconds
LEAST_PIECE, MOST_PIECE = 64, 8192  # tokens
ALONE = 4  # pieces are so many times as large while nothing else wants the threads


@dataclass(eq=False)
class Texts:
    """One request's. Cancelling the future drops those that have not begun."""

    texts: Sequence[EncoderInput]
    future: Future[Vectors] = field(default_factory=Future)
    taken: int = 0
    vectors: list[Vectors] = field(default_factory=list)


class Embedder:
    def __init__(self, name: str, encoder: Encoder, tokenizer: Tokenizer, weights: str, commit: str | None) -> None:
        self.name, self.encoder, self.tokenizer, self.commit, spec = name, encoder, tokenizer, commit, encoder.spec
        settings = {"pooling": spec.pooling, "encoding": digest_of([*vars(spec).values()][1:])[:16]}
        self.fingerprint = Fingerprint.of_model(weights, spec.model, tokenizer, encoder.backend, settings)
        in_a_layer = sizes_of(spec.model).active / len(encoder.layers)
        self.piece = int(np.clip(PRODUCTS_IN_A_STEP * encoder.backend.free_rows / in_a_layer, LEAST_PIECE, MOST_PIECE))
        self.queue = deque[Texts]()
        self._work: Generator[float, None, None] | None = None

    @property
    def busy(self) -> bool:
        return bool(self.queue or self._work)

    def step(self, alone: bool = False) -> None:
        self._work = self._work or self._batch(self.piece * (ALONE if alone else 1))
        if next(self._work, None) is None:
            self._work = None

    def encode(self, texts: Sequence[EncoderInput]) -> Vectors:
        self.queue.append(own := Texts(texts))
        while self.busy:
            self.step(alone=True)
        return own.future.result()

    def warm_up(self) -> None:
        self.encode([EncoderInput([0] * min(length, self.encoder.spec.context)) for length in (1, 40)])

    def _batch(self, piece: int) -> Generator[float, None, None]:
        """Requests give a text each in turn, so that a query does not wait for a whole index."""
        owners, texts, tokens = list[Texts](), list[EncoderInput](), 0
        while self.queue:
            text = self.queue[0].texts[self.queue[0].taken]
            if texts and tokens + len(text.ids) > piece:
                break
            if not (own := self.queue.popleft()).future.cancelled():
                owners.append(own)
                texts.append(text)
                own.taken, tokens = own.taken + 1, tokens + len(text.ids)
                self.queue.extend([own] if own.taken < len(own.texts) else [])
        if not texts:
            return
        work = self.encoder.encode(texts, piece)
        try:
            while not all(own.future.cancelled() for own in owners):
                yield next(work)
        except StopIteration as end:
            for own, vector in zip(owners, end.value, strict=True):
                own.vectors.append(vector)
                if len(own.vectors) == len(own.texts) and own.future.set_running_or_notify_cancel():
                    own.future.set_result(np.stack(own.vectors))


def wanted_encoders(options: EngineOptions) -> dict[EncoderTask, str]:
    names: dict[EncoderTask, str | None] = {"embedding": options.embedding_model, "rerank": options.rerank_model}
    return {kind: str(name) for kind, name in names.items() if name}


def prepare_encoder(
    name: str, kind: EncoderTask, revision: str | None = None, *, weights: bool
) -> tuple[Path, EncoderSpec]:
    folder = fetch(name, revision, weights=False)
    if encoder_task(folder) != kind:
        what = {"embedding": "a BERT, an XLM-RoBERTa, or a decoder with sentence-transformers' files"}
        raise ModelError(f"{name} is not for {kind}. Give {what.get(kind, 'a BERT or XLM-RoBERTa cross-encoder')}.")
    spec = read_encoder_spec(folder, partial(fetch_beside, name, folder))
    return fetch(name, revision, weights=weights), spec


def load_encoders(
    options: EngineOptions, backend: Backend, served: EncoderTask | None = None
) -> dict[EncoderTask, Embedder]:
    """With the model itself first, if it is `served` as one."""
    encoders, dummy = {}, options.load_format == "dummy"
    for kind, name in (({served: options.model_name} if served else {}) | wanted_encoders(options)).items():
        folder, spec = prepare_encoder(name, kind, options.revision if kind == served else None, weights=not dummy)
        if not (tokenizer := Tokenizer.load(folder)):
            raise ModelError(f"{name} has no tokenizer.json. Load its tokenizer in transformers, and save it there.")
        with doing(f"Loading {name}"):
            source = DummySource() if dummy else Checkpoint(folder, spec.model)
            encoders[kind] = Embedder(
                name,
                Encoder.load(spec, source, _backend_for(spec, options, backend)),
                tokenizer,
                source.digest,
                commit_of(folder),
            )
            source.finish()
    return encoders


def _backend_for(spec: EncoderSpec, options: EngineOptions, shared: Backend) -> Backend:
    """On the same threads. It keeps 8 bits at least, and on a CPU a BERT keeps all: bf16 would reorder near ties."""
    backend = copy.copy(shared)
    backend.quantization = shared.quantization and "int8"
    if spec.bert and options.dtype == "auto" and shared.name == "cpu" and not shared.quantization:
        backend.dtype = torch.float32
    elif options.dtype == "auto" and options.enable_weight_updates:
        backend.dtype = torch.bfloat16  # that flag widens the generating model, and must not change an index's vectors
    return backend
