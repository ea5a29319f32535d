"""One model, as a route sees it: its engine, its tokenizer, its adapters and the encoders beside it."""

import asyncio
from collections.abc import Sequence
from contextlib import AbstractContextManager

from latentserve.model.chat.chat_format import ChatFormat
from latentserve.model.chat.tokenizer import Tokenizer
from latentserve.model.encoders.spec import EncoderTask
from latentserve.service.api.core.grammars import Grammars
from latentserve.service.api.core.state import EventQueue, ServerState
from latentserve.service.api.http.errors import ApiError
from latentserve.service.api.http.jobs import Job
from latentserve.service.engine.embedder import Embedder
from latentserve.service.engine.engine import Engine
from latentserve.service.engine.engines import Engines, EngineThread
from latentserve.service.engine.errors import RequestError
from latentserve.service.engine.fingerprint import Fingerprint
from latentserve.service.engine.options import EngineOptions
from latentserve.service.engine.request import Request


class Service:
    """One model's side of the server. The registry keeps the model loaded for as long as a request has its service."""

    def __init__(self, state: ServerState, model_name: str, engine_options: EngineOptions) -> None:
        self.state = state
        self.model_name = model_name
        self.engine_options = engine_options
        self.replica = state.replica
        self.metrics = state.metrics.of_model(model_name)
        self.update_lock = asyncio.Lock()  # one update of the weights or adapters at a time

    # Each of these raises the client's error if what it names is not available.

    @property
    def engine_thread(self) -> EngineThread:
        return self.state.engine_thread

    @property
    def engines(self) -> Engines:
        self.state.check_serving()
        return self.state.loaded[self.model_name].engines

    @property
    def grammars(self) -> Grammars:
        return self.state.loaded[self.model_name].grammars

    @property
    def engine(self) -> Engine:
        """The engine that generates text."""
        if engine := self.engines.generator:
            return engine
        raise model_not_found(f"{self.model_name!r} generates no text.")

    @property
    def encoders(self) -> dict[EncoderTask, tuple[str, Embedder]]:
        """The embedding and rerank models, each with the name that clients use for it."""
        engines = self.engines
        main_task = None if engines.generator else next(iter(engines.encoders))
        return {
            task: (self.model_name if task == main_task else embedder.name, embedder)
            for task, embedder in engines.encoders.items()
        }

    @property
    def fingerprints(self) -> dict[str, Fingerprint]:
        """The fingerprint of the model, and of each of its LoRA adapters and encoders, by the name that clients use."""
        generator = self.engines.generator
        by_adapter = generator.fingerprints if generator else {}
        # The adapter name "" stands for the base model.
        by_name = {adapter or self.model_name: fingerprint for adapter, fingerprint in by_adapter.items()}
        return by_name | {
            name: embedder.fingerprint for name, embedder in self.encoders.values() if name not in by_name
        }

    def tokenizer(self, needed_by: str) -> Tokenizer:
        """Return the tokenizer. If the model has none, the error blames the field `needed_by`."""
        tokenizer = self.engine.tokenizer
        if tokenizer is None:
            raise RequestError(needed_by, f"{needed_by} needs a tokenizer, and the model has none. Use token ids.")
        return tokenizer

    def chat_format(self, needed_by: str) -> ChatFormat:
        """Return the model's chat format, which needs a tokenizer too."""
        self.tokenizer(needed_by)
        return self.engine.chat_format

    def check_model(self, name: str | None) -> str:
        """Check a generating request's `model`. Returns the LoRA adapter that it names, or "" for the base model."""
        if name and name in self.engine.fingerprints:
            return name
        if name not in (None, self.model_name):
            raise model_not_found(f"{name!r} is no adapter of {self.model_name!r}. /v1/models lists them.")
        return ""

    def running(self, job: Job, requests: Sequence[Request]) -> AbstractContextManager[EventQueue]:
        """Give requests to the engine, and yield the queue of their events. Leaving the block aborts what is left."""
        return self.state.running(job, self.engine, requests)


def model_not_found(message: str) -> ApiError:
    return ApiError(404, message, "model", "model_not_found")
