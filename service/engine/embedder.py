"""The engine for an embedding model or a reranker: texts wait in a queue, and each step does a little of the work."""

import copy
from collections import deque
from collections.abc import Generator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, fields
from functools import partial
from pathlib import Path

import numpy as np
import torch

from latentserve.kernels.backend import Backend
from latentserve.kernels.progress import progress_task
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
from latentserve.service.engine.fairness import FairQueue
from latentserve.service.engine.fingerprint import Fingerprint
from latentserve.service.engine.options import EngineOptions

MULTIPLY_ADDS_PER_STEP = 4e8  # times `Backend.free_rows`. A step then takes some tens of milliseconds.
MIN_STEP_TOKENS = 64
MAX_STEP_TOKENS = 8192
ALONE_FACTOR = 4  # steps are so many times as large while no other engine has work

SUITABLE_MODELS: dict[EncoderTask, str] = {
    "embedding": "a BERT, an XLM-RoBERTa, or a decoder with sentence-transformers' files",
    "rerank": "a BERT or XLM-RoBERTa cross-encoder",
}


@dataclass(eq=False)
class EncodeRequest:
    """The texts of one request. Cancelling its future drops those that have not begun."""

    texts: Sequence[EncoderInput]
    owner: str = ""
    future: Future[Vectors] = field(default_factory=Future)
    num_started: int = 0
    vectors: list[Vectors] = field(default_factory=list)


class Embedder:
    """Serves one encoder, on the caller's thread. A step takes some tokens through one layer."""

    def __init__(self, name: str, encoder: Encoder, tokenizer: Tokenizer, weights: str, commit: str | None) -> None:
        """`weights` is the digest of the encoder's weights."""
        spec = encoder.spec
        self.name = name
        self.encoder = encoder
        self.tokenizer = tokenizer
        self.commit = commit
        encoding = [getattr(spec, setting.name) for setting in fields(spec) if setting.name != "model"]
        settings = {"pooling": spec.pooling, "encoding": digest_of(encoding)[:16]}
        self.fingerprint = Fingerprint.of_model(weights, spec.model, tokenizer, encoder.backend, settings)
        weights_per_layer = sizes_of(spec.model).active / len(encoder.layers)
        step_tokens = MULTIPLY_ADDS_PER_STEP * encoder.backend.free_rows / weights_per_layer
        self.step_tokens = int(np.clip(step_tokens, MIN_STEP_TOKENS, MAX_STEP_TOKENS))
        self._queues: dict[str, deque[EncodeRequest]] = {}  # by owner
        self._owner_queue = FairQueue[str]()  # in tokens
        self._batch_owners: list[str] = []
        self._batch: Generator[float, None, None] | None = None  # the one under way

    @property
    def busy(self) -> bool:
        return bool(self._queues or self._batch)

    @property
    def owners(self) -> list[str]:
        """The owners that have a text in the queue, or in the batch that is under way."""
        return list(dict.fromkeys([*self._queues, *self._batch_owners]))

    def add(self, request: EncodeRequest) -> None:
        self._queues.setdefault(request.owner, deque()).append(request)

    def step(self, alone: bool = False) -> None:
        if self._batch is None:
            self._batch = self._run_batch(self.step_tokens * (ALONE_FACTOR if alone else 1))
        if next(self._batch, None) is None:
            self._batch = None
            self._batch_owners = []

    def encode(self, texts: Sequence[EncoderInput]) -> Vectors:
        """Encode texts now, after any that are queued."""
        request = EncodeRequest(texts)
        self.add(request)
        while self.busy:
            self.step(alone=True)
        return request.future.result()

    def warm_up(self) -> None:
        self.encode([EncoderInput([0] * min(length, self.encoder.spec.context)) for length in (1, 40)])

    def _take_texts(self, max_tokens: int) -> tuple[list[EncodeRequest], list[EncoderInput]]:
        """Take the next batch's texts from the queue, with the request of each.

        Each text is from the owner that has had the fewest tokens. An owner's requests give one text each in turn, so a
        search query does not wait for a whole corpus to be embedded.
        """
        requests: list[EncodeRequest] = []
        texts: list[EncoderInput] = []
        num_tokens = 0
        while self._queues:
            owner = self._owner_queue.least_served(self._queues)
            queue = self._queues[owner]
            request = queue[0]
            text = request.texts[request.num_started]
            if texts and num_tokens + len(text.ids) > max_tokens:
                break
            queue.popleft()
            if not request.future.cancelled():
                requests.append(request)
                texts.append(text)
                num_tokens += len(text.ids)
                self._owner_queue.charge(owner, len(text.ids), backlogged=self._queues)
                request.num_started += 1
                if request.num_started < len(request.texts):
                    queue.append(request)
            if not queue:
                del self._queues[owner]
        return requests, texts

    def _run_batch(self, step_tokens: int) -> Generator[float, None, None]:
        """Encode one batch, yielding after each step's worth of work."""
        requests, texts = self._take_texts(step_tokens)
        if not texts:
            return
        self._batch_owners = [request.owner for request in requests]
        steps = self.encoder.encode(texts, step_tokens)
        try:
            while not all(request.future.cancelled() for request in requests):
                yield next(steps)
        except StopIteration as finished:
            for request, vector in zip(requests, finished.value, strict=True):
                request.vectors.append(vector)
                if len(request.vectors) == len(request.texts) and request.future.set_running_or_notify_cancel():
                    request.future.set_result(np.stack(request.vectors))


def wanted_encoders(options: EngineOptions) -> dict[EncoderTask, str]:
    """Return the names of the encoders that are to be served beside the main model."""
    names: dict[EncoderTask, str | None] = {"embedding": options.embedding_model, "rerank": options.rerank_model}
    return {task: str(name) for task, name in names.items() if name}


def prepare_encoder(
    name: str, task: EncoderTask, revision: str | None = None, *, weights: bool
) -> tuple[Path, EncoderSpec]:
    """Fetch an encoder and read its spec. One that is not for this task is refused before its weights are fetched."""
    folder = fetch(name, revision, weights=False)
    if encoder_task(folder) != task:
        raise ModelError(f"{name} is not for {task}. Give {SUITABLE_MODELS[task]}.")
    spec = read_encoder_spec(folder, partial(fetch_beside, name, folder))
    return fetch(name, revision, weights=weights), spec


def load_encoders(
    options: EngineOptions, backend: Backend, served: EncoderTask | None = None
) -> dict[EncoderTask, Embedder]:
    """Load every encoder. If the main model is one, `served` is its task, and it comes first."""
    names = ({served: options.model_name} if served else {}) | wanted_encoders(options)
    dummy = options.load_format == "dummy"
    embedders = {}
    for task, name in names.items():
        folder, spec = prepare_encoder(name, task, options.revision if task == served else None, weights=not dummy)
        tokenizer = Tokenizer.load(folder)
        if not tokenizer:
            raise ModelError(f"{name} has no tokenizer.json. Load its tokenizer in transformers, and save it there.")
        with progress_task(f"Loading {name}"):
            source = DummySource() if dummy else Checkpoint(folder, spec.model)
            encoder = Encoder.load(spec, source, _encoder_backend(spec, options, backend))
            embedders[task] = Embedder(name, encoder, tokenizer, source.digest, commit_of(folder))
            source.finish()
    return embedders


def _encoder_backend(spec: EncoderSpec, options: EngineOptions, shared: Backend) -> Backend:
    """Return a backend on the same threads as `shared`, with an encoder's own precision.

    An encoder keeps at least 8 bits. On a CPU a BERT keeps fp32, as bf16 would reorder near ties.
    """
    backend = copy.copy(shared)
    backend.quantization = shared.quantization and "int8"  # int4 becomes int8, and None stays None
    if spec.bert and options.dtype == "auto" and shared.name == "cpu" and not shared.quantization:
        backend.dtype = torch.float32
    elif options.dtype == "auto" and options.enable_weight_updates:
        # That flag may put the generating model in fp32. It must not change embeddings, which clients have stored.
        backend.dtype = torch.bfloat16
    return backend
