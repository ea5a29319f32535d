"""A model with the encoders that are loaded beside it, and the one thread that runs all of a server's models."""

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from queue import SimpleQueue
from typing import Any, TypeVar

from latentserve.kernels.backend import Backend
from latentserve.model.digest import digest_of
from latentserve.model.encoders.spec import EncoderSpec, EncoderTask
from latentserve.model.errors import ModelError
from latentserve.model.spec import ModelSpec
from latentserve.service.engine import machine
from latentserve.service.engine.embedder import Embedder, load_encoders
from latentserve.service.engine.engine import Engine
from latentserve.service.engine.fairness import FairQueue
from latentserve.service.engine.fingerprint import Fingerprint
from latentserve.service.engine.kv_cache.page_pool import PAGE_SIZE
from latentserve.service.engine.options import EngineOptions
from latentserve.service.engine.pipeline.link import StageLost
from latentserve.service.engine.request import Event, Request
from latentserve.service.engine.weights.loading import OnlyEncodes, backend_for

Result = TypeVar("Result")

GENERATION_OPTIONS = (
    "lora",
    "draft_model",
    "enable_weight_updates",
    "prefix_cache_dir",
    "tokenizer",
    "chat_template",
    "mmproj",
)

logger = logging.getLogger("latentserve")


@dataclass(frozen=True)
class Engines:
    """The engines that one set of options loads: a model that generates, models that encode, or both."""

    generator: Engine | None
    encoders: dict[EncoderTask, Embedder]  # with no generator, the first is the served model
    max_num_seqs: int

    @classmethod
    def load(cls, options: EngineOptions) -> "Engines":
        try:
            engine = Engine.load(**asdict(options))
        except OnlyEncodes as error:
            _refuse_generation_options(options, error.task)
            return cls(None, load_encoders(options, backend_for(options), served=error.task), options.max_num_seqs)
        return cls(engine, engine.encoders, engine.scheduler.max_num_seqs)

    @property
    def all(self) -> list[Engine | Embedder]:
        return [*filter(None, [self.generator]), *self.encoders.values()]

    @property
    def backend(self) -> Backend:
        return self.generator.decoder.backend if self.generator else self._first_encoder.encoder.backend

    @property
    def spec(self) -> ModelSpec:
        """The served model's spec."""
        return self.generator.decoder.spec if self.generator else self._first_encoder.encoder.spec.model

    @cached_property
    def fingerprint(self) -> str:
        """One fingerprint for all the models and adapters that the server started with. A lone model keeps its own."""
        return self.combine_fingerprints(lambda fingerprint, _: fingerprint.name)

    def combine_fingerprints(self, name_of: Callable[[Fingerprint, ModelSpec | EncoderSpec], str]) -> str:
        """Digest `name_of(fingerprint, spec)` of every model and adapter into one name. A lone name is unchanged."""
        named = [
            (str(task), name_of(embedder.fingerprint, embedder.encoder.spec))
            for task, embedder in self.encoders.items()
        ]
        if self.generator:
            spec = self.generator.decoder.spec
            named += [(name, name_of(fingerprint, spec)) for name, fingerprint in self.generator.fingerprints.items()]
        if len(named) == 1:
            return named[0][1]
        return f"fp_{digest_of(sorted(named))[:16]}"

    def warm_up(self) -> None:
        for engine in self.all:
            engine.warm_up()

    def summary(self) -> str:
        """Describe what has been loaded, for the log."""
        backend = self.backend
        facts = [f"backend={backend.name}", f"threads={backend.threads}"]
        if engine := self.generator:
            pool = engine.scheduler.kv_cache.full.pool
            facts += [f"max_model_len={engine.max_model_len}", f"kv_cache_tokens={pool.num_pages * PAGE_SIZE}"]
            if engine.executor.num_stages > 1:
                facts.append(f"stages={engine.executor.num_stages}")
            if engine.tokenizer and engine.tokenizer.chat_template:
                facts.append(str(engine.chat_format))
        facts.append(f"memory_gb={machine.used_memory(backend.device) / 1e9:.2f}")
        return " ".join(facts)

    @property
    def _first_encoder(self) -> Embedder:
        return next(iter(self.encoders.values()))


def without_generation_options(options: EngineOptions) -> EngineOptions:
    """Return an encoder's options without those that it shares with the models that generate, and has no use for."""
    return replace(options, enable_weight_updates=False, prefix_cache_dir=None)


def _refuse_generation_options(options: EngineOptions, task: EncoderTask) -> None:
    """Refuse the flags that mean nothing when the served model is an encoder."""
    useless = [name for name in (*GENERATION_OPTIONS, f"{task}_model") if getattr(options, name)]
    if options.stages > 1:
        useless.append("pipeline_parallel_size")
    if useless:
        flag = f"--{useless[0].replace('_', '-')}"
        raise ModelError(f"{options.model} is for {task}, so {flag} has no use. Leave it out.")


class EngineThread:
    """Steps the engines on a thread of their own. Every kernel runs there, and other threads only leave messages."""

    def __init__(self, publish: Callable[[list[Event]], Any], on_failure: Callable[[str], Any]) -> None:
        """`publish` is called after each step, and `on_failure` if one raises. Both run on the engines' thread."""
        self.publish = publish
        self.on_failure = on_failure
        self.inbox: SimpleQueue[Callable[[], None] | None] = SimpleQueue()  # None stops the thread
        self.busy_since: float | None = None
        self.failure: str | None = None  # why the thread died, in words that are safe to show to clients
        self.stepping: str | None = None  # the name of the model whose step is under way
        self._model_names: dict[Engine | Embedder, str] = {}  # of the engines that it steps
        self._owner_queue = FairQueue[str]()  # in the seconds of the steps that were taken in their turns
        self._engine_queues: dict[str, FairQueue[Engine | Embedder]] = {}  # the same, within each owner's turns
        self.thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self.thread.start()

    def attach(self, name: str, engines: Engines) -> None:
        """Begin to step a model's engines."""

        def attach_all() -> None:
            machine.limit_torch_threads(engines.backend)  # each thread has its own limit, and loading raises it
            self._model_names |= dict.fromkeys(engines.all, name)

        self.inbox.put(attach_all)

    def detach(self, engines: Engines) -> Future[None]:
        """Stop stepping a model's engines, once the earlier messages have been handled."""

        def detach_all() -> None:
            for engine in engines.all:
                del self._model_names[engine]
            self._engine_queues = {}

        return self.call(detach_all)

    def add(self, engine: Engine, *requests: Request) -> None:
        """Queue requests together, so that new weights cannot come between the choices of one answer."""

        def add_all() -> None:
            for request in requests:
                engine.add(request)

        self.inbox.put(add_all)

    def remove(self, engine: Engine, request: Request) -> None:
        self.inbox.put(partial(engine.remove, request))

    def call(self, function: Callable[[], Result]) -> Future[Result]:
        """Run a function between two steps. If it raises, the future has the error, and the engines go on."""
        future: Future[Result] = Future()

        def run() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function())
                except Exception as error:
                    future.set_exception(error)

        self.inbox.put(run)
        return future

    def stop(self, timeout: float) -> None:
        self.inbox.put(None)
        self.thread.join(timeout)

    def stalled_for(self) -> float:
        """Return the seconds spent so far on the present step or call, or 0 when idle."""
        since = self.busy_since
        return 0 if since is None else time.monotonic() - since

    def _run(self) -> None:
        try:
            while self._read_inbox():
                self._step()
        except BaseException as error:  # a panic in a Rust library is no `Exception`
            is_stage_lost = isinstance(error, StageLost)
            stopped = (
                f"The engine has stopped in a step of {self.stepping}." if self.stepping else "The engine has stopped."
            )
            logger.error("%s %s", stopped, error, exc_info=not is_stage_lost)
            self.failure = str(error) if is_stage_lost else f"{stopped} The server's log has the cause."
            self.on_failure(self.failure)

    def _step(self) -> None:
        busy = [engine for engine in self._model_names if engine.busy]
        if len(busy) > 1:
            self._step_in_turn(busy)
        elif busy:
            self._step_engine(busy[0], alone=True)

    def _step_in_turn(self, busy: list[Engine | Embedder]) -> None:
        """Step an engine for the owner that has had the least time. The owner's engines share that time evenly."""
        engines_by_owner = defaultdict[str, list[Engine | Embedder]](list)
        for engine in busy:
            owners = engine.owners if isinstance(engine, Embedder) else engine.scheduler.owners
            for owner in owners or [""]:  # with no owner, it has only refusals to report
                engines_by_owner[owner].append(engine)
        self._engine_queues = {owner: self._engine_queues.get(owner) or FairQueue() for owner in engines_by_owner}
        owner = self._owner_queue.least_served(engines_by_owner)
        engine = self._engine_queues[owner].least_served(engines_by_owner[owner])
        seconds = self._step_engine(engine, alone=False)
        self._owner_queue.charge(owner, seconds, backlogged=engines_by_owner)
        self._engine_queues[owner].charge(engine, seconds, backlogged=engines_by_owner[owner])

    def _step_engine(self, engine: Engine | Embedder, *, alone: bool) -> float:
        """Take one step, and return its seconds."""
        start = time.monotonic()
        self.busy_since = start
        self.stepping = self._model_names[engine]
        if isinstance(engine, Embedder):
            engine.step(alone=alone)
        elif events := engine.step():
            self.publish(events)
        self.stepping = None
        return time.monotonic() - start

    def _read_inbox(self) -> bool:
        """Handle only the messages that are here now, so that they cannot starve the steps. Returns False to stop."""
        num_messages = self.inbox.qsize()
        if not num_messages and not any(engine.busy for engine in self._model_names):
            num_messages = 1  # with nothing to do, wait for one
        return all(self._handle_next_message() for _ in range(num_messages))

    def _handle_next_message(self) -> bool:
        """Wait for a message and run it. No message outlives this call, as one may hold a model that is unloaded."""
        self.busy_since = None
        message = self.inbox.get()
        if message is None:
            return False
        self.busy_since = time.monotonic()
        message()
        return True
