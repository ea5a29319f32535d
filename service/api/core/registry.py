"""The model registry. It loads a model when a request asks for it, and unloads idle ones to make room."""

import asyncio
import gc
import logging
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

from latentserve.kernels.progress import PROGRESS
from latentserve.model.loader.hub import no_downloads
from latentserve.service.api.core.catalog import Catalog, CatalogEntry, Task
from latentserve.service.api.core.grammars import Grammars
from latentserve.service.api.core.service import Service
from latentserve.service.api.core.state import LoadedModel, ServerState
from latentserve.service.api.http.errors import ApiError
from latentserve.service.api.http.jobs import Job
from latentserve.service.api.options import ServedModels
from latentserve.service.engine import machine
from latentserve.service.engine.engines import Engines, without_generation_options
from latentserve.service.engine.fairness import FairQueue
from latentserve.service.engine.footprint import Footprint, FootprintEstimator
from latentserve.service.engine.options import EngineOptions
from latentserve.service.engine.preparation import prepare_model

Result = TypeVar("Result")

logger = logging.getLogger("latentserve")


@dataclass(eq=False)
class Usage:
    """What the registry tracks of one model."""

    jobs: set[Job] = field(default_factory=set)  # its open requests, with those that wait for it to load
    last_used: float = 0.0  # by the monotonic clock
    reserved_bytes: int = 0  # its footprint, when it was last loaded
    idle_timer: asyncio.Task[None] | None = None


class ModelRegistry:
    """Owns the lives of a server's models. But for `load_first`, call its methods on the event loop."""

    def __init__(
        self, state: ServerState, models: ServedModels, load_engines: Callable[[EngineOptions], Engines]
    ) -> None:
        self.state = state
        self.catalog = Catalog(state, models)
        self._load_engines = load_engines
        self._usage = defaultdict[str, Usage](Usage)  # by name
        self._estimator = FootprintEstimator()
        # Always the same thread, as glibc keeps tens of megabytes for each one that has loaded a model.
        self._loader = ThreadPoolExecutor(1, "loader")
        self._lock = asyncio.Lock()  # one model is loaded or unloaded at a time
        self._wanted: list[CatalogEntry] = []  # the models that wait for their turn to load, oldest first
        self._owner_queue = FairQueue[str](burst=1)  # in loads
        self._leaving: CatalogEntry | None = None  # a busy model that must make room. Its new requests wait.
        self._changed = asyncio.Event()  # set and replaced when a request ends, or another model is to leave
        self._frozen: set[str] = set()  # the models that have objects which the garbage collector passes over

    # Starting

    def load_first(self) -> LoadedModel:
        """Load the first model, and download the other named ones, which a request never does. This blocks."""
        first, *others = self.catalog.entries.values()
        model = self._load_and_warm_up(first.options)
        if self.catalog.models.are_several:
            with PROGRESS:
                for entry in others:
                    entry.read(weights=entry.options.load_format != "dummy")
            with no_downloads():
                first.read()
            if first.prepared:
                self._usage[first.name].reserved_bytes = self._estimator.estimate(first.prepared, first.options).bytes
        machine.trim_memory()
        gc.freeze()  # a full collection of torch's and Numba's objects would pause every stream
        self._frozen = {first.name}
        return model

    def start(self, first_model: LoadedModel) -> None:
        self._add(self.catalog.first, first_model)

    @property
    def is_loading(self) -> bool:
        return any(entry.loading for entry in self.catalog.entries.values())

    # Requests

    async def acquire(self, job: Job, name: str | None, task: Task | None) -> Service:
        """Return the service of the model that a request names, once it is loaded. It stays so until the job ends."""
        entry = await self.catalog.find(job.caller, name, task)
        job.model = entry.name
        if not entry.is_loaded or entry is self._leaving:  # a load may unload a model that others use
            self.state.key_limits.check_tokens_left(job.caller)
        while entry is self._leaving:
            await self._changed.wait()
        usage = self._usage[entry.name]
        usage.jobs.add(job)
        job.on_end.callback(self._release, entry, job)
        if usage.idle_timer:
            usage.idle_timer.cancel()
        if not entry.is_loaded:
            entry.loading = entry.loading or asyncio.create_task(self._load(entry))
            if error := await asyncio.shield(entry.loading):  # other requests may be waiting for the same load
                raise _without_traceback(error)
        return entry.service

    def _release(self, entry: CatalogEntry, job: Job) -> None:
        self._usage[entry.name].jobs.remove(job)
        self._mark_used(entry)
        self._notify()

    def _mark_used(self, entry: CatalogEntry) -> None:
        usage = self._usage[entry.name]
        usage.last_used = time.monotonic()
        is_idle = entry.is_loaded and not usage.jobs
        if is_idle and entry is not self.catalog.first and self.state.options.idle_unload_seconds:
            usage.idle_timer = asyncio.create_task(self._unload_when_idle(entry))

    def _notify(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    # Loading

    async def _load(self, entry: CatalogEntry) -> ApiError | None:
        """Make room for a model and load it. Returns the error for its requests, if that fails."""
        try:
            async with self._turn_to_load(entry):
                await self._load_if_wanted(entry)
            return None
        except ApiError as error:
            logger.warning("%s", error)
            failure = _without_traceback(error)
        except Exception as error:
            is_expected = isinstance(error, ValueError | OSError)
            logger.error("%s failed to load. %s", entry.name, error, exc_info=not is_expected)
            cause = str(error) if is_expected else "The server's log has the cause."
            failure = ApiError(500, f"The model {entry.name!r} failed to load. {cause}", "model", "model_load_failed")
        finally:
            entry.loading = None
        entry.service.metrics.load_failures.inc()
        asyncio.get_running_loop().run_in_executor(None, machine.trim_memory)  # for what was loaded before it failed
        return failure

    @asynccontextmanager
    async def _turn_to_load(self, entry: CatalogEntry) -> AsyncIterator[None]:
        """Hold the lock, once this model is the next to load. Until then, pass the lock on to the others that wait."""
        self._wanted.append(entry)
        try:
            while True:
                async with self._lock:
                    if self._take_turn(entry):
                        yield
                        return
        finally:
            self._wanted.remove(entry)

    def _take_turn(self, entry: CatalogEntry) -> bool:
        """Return whether a model is the oldest that the least served owner waits for. If it is, charge that owner."""
        oldest_by_owner: dict[str, CatalogEntry] = {}
        for wanted in self._wanted:
            for job in self._usage[wanted.name].jobs:
                oldest_by_owner.setdefault(job.owner, wanted)
        if not self._usage[entry.name].jobs:  # its clients have left, so it takes no time
            return True
        owner = self._owner_queue.least_served(oldest_by_owner)
        if oldest_by_owner[owner] is not entry:
            return False
        self._owner_queue.charge(owner, 1, backlogged=oldest_by_owner)
        return True

    async def _load_if_wanted(self, entry: CatalogEntry) -> None:
        usage = self._usage[entry.name]
        footprint = await self._on_loader_thread(partial(self._estimate, entry))
        await self._make_room(entry, footprint)
        if not usage.jobs:  # its clients have left
            return
        logger.info("Loading %s.", entry.name)
        start = time.monotonic()
        model = await self._on_loader_thread(partial(self._load_beside_others, footprint.options))
        usage.reserved_bytes = footprint.bytes
        self._add(entry, model)
        logger.info("Loaded %s in %.1f s: %s", entry.name, time.monotonic() - start, model.engines.summary())

    async def _on_loader_thread(self, work: Callable[[], Result]) -> Result:
        """Run a part of loading, with downloads refused."""

        def run() -> Result:
            try:
                with no_downloads():
                    return work()
            except Exception:
                raise
            except BaseException as error:  # a panic in a Rust library is no `Exception`
                raise RuntimeError(repr(error)) from error

        return await asyncio.wrap_future(self._loader.submit(run))

    def _estimate(self, entry: CatalogEntry) -> Footprint:
        entry.prepared = prepare_model(entry.options, weights=False)  # again, as its files may have changed
        options = without_generation_options(entry.options) if entry.prepared.task else entry.options
        return self._estimator.estimate(entry.prepared, options)

    def _load_beside_others(self, options: EngineOptions) -> LoadedModel:
        model = self._load_and_warm_up(options)
        machine.return_freed_memory()
        return model

    def _load_and_warm_up(self, options: EngineOptions) -> LoadedModel:
        engines = self._load_engines(options)
        if not self.state.started:
            logger.info("Warming up. The first start on a machine compiles the kernels.")
        with PROGRESS:
            engines.warm_up()
        return LoadedModel(engines, Grammars(engines.generator))

    def _add(self, entry: CatalogEntry, model: LoadedModel) -> None:
        self.state.add_model(entry.name, model)
        entry.service.metrics.loaded.set(1)
        entry.service.metrics.loads.inc()
        self._mark_used(entry)

    # Making room

    async def _make_room(self, entry: CatalogEntry, footprint: Footprint) -> None:
        """Unload models until this one fits, or its clients leave. A busy one first finishes its open requests."""
        try:
            while self._usage[entry.name].jobs:
                loaded = [other for other in self.catalog.entries.values() if other.is_loaded]
                if not loaded or (self._has_room(footprint, loaded) and footprint.is_free_now()):
                    return
                pinned = [other for other in loaded if _is_pinned(other)]
                if pinned == loaded or (pinned and not self._has_room(footprint, pinned)):
                    raise _no_room(entry, pinned)
                victim = min((other for other in loaded if other not in pinned), key=self._eviction_order)
                if self._usage[victim.name].jobs:
                    self._set_leaving(victim)
                    await self._changed.wait()
                else:
                    await self._unload(victim, f"to make room for {entry.name}")
        finally:
            self._set_leaving(None)

    def _has_room(self, footprint: Footprint, beside: list[CatalogEntry]) -> bool:
        max_loaded = self.state.options.max_loaded_models
        if max_loaded is not None and len(beside) >= max_loaded:
            return False
        return footprint.bytes + sum(self._usage[other.name].reserved_bytes for other in beside) <= footprint.capacity

    def _eviction_order(self, entry: CatalogEntry) -> tuple[bool, bool, float]:
        """Idle models go before busy ones. Within each, any that is leaving is first, then the least recently used."""
        usage = self._usage[entry.name]
        return bool(usage.jobs), entry is not self._leaving, usage.last_used

    def _set_leaving(self, entry: CatalogEntry | None) -> None:
        if entry is not self._leaving:
            self._leaving = entry
            self._notify()

    async def _unload_when_idle(self, entry: CatalogEntry) -> None:
        """Unload a model after --idle-unload-seconds. A request cancels this, unless the unloading has begun."""
        seconds = self.state.options.idle_unload_seconds
        await asyncio.sleep(seconds)
        async with self._lock:
            self._usage[entry.name].idle_timer = None
            with suppress(ApiError):  # the engines' thread has stopped
                if entry.is_loaded and not _is_pinned(entry):
                    await self._unload(entry, f"after {seconds:g} s without a request")

    async def _unload(self, entry: CatalogEntry, reason: str) -> None:
        if idle_timer := self._usage[entry.name].idle_timer:
            idle_timer.cancel()
        entry.service.metrics.loaded.set(0)
        await self.state.remove_model(entry.name)
        was_frozen = entry.name in self._frozen
        if was_frozen:
            gc.unfreeze()
        await asyncio.to_thread(machine.trim_memory)
        if was_frozen:
            gc.freeze()
            self._frozen = set(self.state.loaded)
        if not self.state.loaded:
            self._estimator = FootprintEstimator()
        logger.info("Unloaded %s, %s.", entry.name, reason)


def _without_traceback(error: ApiError) -> ApiError:
    """Return a copy of an error, which holds no frames and which one request can raise as its own."""
    return ApiError(error.status, error.message, error.param, error.reason)


def _is_pinned(entry: CatalogEntry) -> bool:
    """Return whether a loaded model has, or is being given, weights or adapters that loading it again would lose."""
    engine = entry.service.engines.generator
    return entry.service.update_lock.locked() or bool(engine and engine.weights.has_changed)


def _no_room(entry: CatalogEntry, pinned: list[CatalogEntry]) -> ApiError:
    names = ", ".join(repr(other.name) for other in pinned)
    problem = f"There is no room for {entry.name!r} beside {names}, whose new weights or adapters keep it loaded."
    advice = "Unload those adapters, or start the server with more memory or a larger --max-loaded-models."
    return ApiError(503, f"{problem} {advice}", "model", "no_room_for_model")
