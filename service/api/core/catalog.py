"""The catalog: every model that a client may ask for, loaded or not, and finding one by its name."""

import asyncio
import logging
from typing import Literal

from latentserve.model.encoders.spec import EncoderTask
from latentserve.model.loader.hub import no_downloads
from latentserve.service.api.core.service import Service, model_not_found
from latentserve.service.api.core.state import ServerState
from latentserve.service.api.http.errors import ApiError
from latentserve.service.api.http.keys import Caller
from latentserve.service.api.options import ServedModels
from latentserve.service.engine.embedder import wanted_encoders
from latentserve.service.engine.options import EngineOptions
from latentserve.service.engine.preparation import PreparedModel, prepare_model
from latentserve.service.engine.pulled import pulled_models

Task = Literal["generation"] | EncoderTask

logger = logging.getLogger("latentserve")


class CatalogEntry:
    """A model, with the adapters and encoders that are loaded and unloaded with it."""

    def __init__(self, state: ServerState, name: str, options: EngineOptions) -> None:
        self.name = name
        self.options = options
        self.service = Service(state, name, options)
        self.prepared: PreparedModel | None = None  # until its configs have been read, or if they cannot be
        self.was_read = False  # whether that has been tried
        self.loading: asyncio.Task[ApiError | None] | None = None  # the registry's, which gives any failure

    @property
    def is_loaded(self) -> bool:
        return self.name in self.service.state.loaded

    def names(self, task: Task | None = None) -> list[str]:
        """Return the names by which it serves a task, or any task. An unreadable model may serve any."""
        named: list[tuple[str, Task | None]] = []
        if self.is_loaded:
            generator = self.service.engines.generator
            named += [(adapter or self.name, "generation") for adapter in (generator.fingerprints if generator else ())]
            named += [(name, its_task) for its_task, (name, _) in self.service.encoders.items()]
        else:
            named.append((self.name, (self.prepared.task or "generation") if self.prepared else task))
            named += [(adapter, "generation") for adapter in self.options.adapters if adapter]
            named += [(name, its_task) for its_task, name in wanted_encoders(self.options).items()]
        return list(dict.fromkeys(name for name, its_task in named if task in (None, its_task)))

    def default_name(self, task: Task | None) -> str | None:
        """Return what serves a task when a request names no model: this model, or else its encoder for the task."""
        names = self.names(task)
        if not names or not (self.is_loaded or self.prepared):
            return None
        return self.name if self.name in names else names[0]

    def read(self, *, weights: bool = False) -> None:
        """Read its configs. If they cannot be read, its requests will fail with the cause."""
        try:
            self.prepared = prepare_model(self.options, weights=weights)
        except Exception as error:
            is_expected = isinstance(error, ValueError | OSError)
            logger.warning("%s cannot be served. %s", self.name, error, exc_info=not is_expected)
        self.was_read = True


class Catalog:
    """The models that the server was given and, if it was given none, those that have been pulled."""

    def __init__(self, state: ServerState, models: ServedModels) -> None:
        self.state = state
        self.models = models
        self.entries = {name: CatalogEntry(state, name, options) for name, options in models.named.items()}
        self.first = next(iter(self.entries.values()))
        self._refresh_lock = asyncio.Lock()

    def names(self, task: Task | None = None) -> list[str]:
        return [name for entry in self.entries.values() for name in entry.names(task)]

    async def find(self, caller: Caller, name: str | None, task: Task | None) -> CatalogEntry:
        """Return the entry that serves a task under a name or, given no name, the first that serves the task.

        A name that the caller may not use is not found.
        """
        self.state.check_serving()
        entry = self._match(caller, name, task)
        if entry is None or not (entry.is_loaded or entry.was_read):
            await self.refresh()
            entry = self._match(caller, name, task)
        if entry is None:
            raise self._not_found(name, task) if caller.models is None else self._not_allowed(caller, name, task)
        return entry

    def _match(self, caller: Caller, name: str | None, task: Task | None) -> CatalogEntry | None:
        for entry in self.entries.values():
            wanted = entry.default_name(task) if name is None else name
            if wanted is not None and wanted in entry.names(task) and caller.may_use(wanted):
                return entry
        return None

    def _not_allowed(self, caller: Caller, name: str | None, task: Task | None) -> ApiError:
        """Return a 404 that names only the models that the caller may use."""
        allowed = ", ".join(map(repr, filter(caller.may_use, self.names(task))))
        if not allowed:
            return model_not_found("This key may use no model that suits this route. /v1/models lists its models.")
        if name is None:
            return model_not_found(f"Name a model. This key may use {allowed}.")
        return model_not_found(f"This key may use {allowed}, not {name!r}.")

    def _not_found(self, name: str | None, task: Task | None) -> ApiError:
        suitable = ", ".join(map(repr, self.names(task)))
        if task is None:
            return model_not_found(f"This server has no model {name!r}. /v1/models lists them.")
        if suitable and name is not None:
            kind = "model" if task == "generation" else f"{task} model"
            return model_not_found(f"This server has the {kind} {suitable}, not {name!r}.")
        if task == "generation":
            names = ", ".join(map(repr, self.names()))
            return model_not_found(f"This server has no model that generates. It has {names}.")
        return model_not_found(f"This server has no {task} model. Start it with --{task}-model.")

    async def refresh(self) -> None:
        """Follow what `pull` and `rm` have done since the last time, and read the configs of new models."""
        if self.models.for_pulled is None:
            return
        async with self._refresh_lock:
            pulled = await asyncio.to_thread(pulled_models, self.models.for_pulled)
            for name, entry in list(self.entries.items()):
                is_in_use = entry.is_loaded or entry.loading or any(job.model == name for job in self.state.jobs.open)
                if name not in self.models.named and pulled.get(name) != entry.options and not is_in_use:
                    del self.entries[name]
            for name in pulled.keys() - set(self.names()):
                self.entries[name] = CatalogEntry(self.state, name, pulled[name])
            self.entries = {name: self.entries[name] for name in [*self.models.named, *sorted(self.entries)]}
            for entry in self.entries.values():
                if not entry.was_read:
                    with no_downloads():
                        await asyncio.to_thread(entry.read)
