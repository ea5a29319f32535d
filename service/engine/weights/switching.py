"""Switching a running engine to weights that the registry has loaded, so that no answer mixes old and new weights.

LoRA adapters change at once, and a running sequence keeps the one that it began with. For a new checkpoint the
scheduler drains: request groups that have started finish on the old weights, and the others wait for the new.
"""

from collections.abc import Callable
from concurrent.futures import Future

from latentserve.model.decoder import Decoder
from latentserve.model.vision.tower import VisionTower
from latentserve.service.engine.execution.executor import Executor
from latentserve.service.engine.fingerprint import Fingerprint
from latentserve.service.engine.scheduler import Scheduler
from latentserve.service.engine.sequence import NO_LORA
from latentserve.service.engine.weights.registry import DEFAULT_ADAPTER, WeightRegistry, WeightSet


class WeightSwitcher:
    """Knows which weights are active, applies a pending switch when it can, and frees what nothing uses any more."""

    def __init__(
        self,
        registry: WeightRegistry,
        executor: Executor,
        fingerprint_of: Callable[[Decoder, VisionTower | None], Fingerprint],
    ) -> None:
        self.registry = registry
        self._executor = executor
        self._fingerprint_of = fingerprint_of
        self._pending: WeightSet | None = None
        self._switched = Future[None]()
        self._unreleased_ids = registry.latest.ids
        self._initial = registry.latest
        self.active = registry.latest
        self.fingerprints = self.fingerprints_of(self.active)

    @property
    def has_changed(self) -> bool:
        """Whether the active checkpoint or adapters are others than the engine started with."""
        return self.active != self._initial

    def fingerprints_of(self, weights: WeightSet) -> dict[str, Fingerprint]:
        """Return the fingerprint of each name that a request may give as its `adapter`."""
        decoder = self.registry.checkpoints[weights.checkpoint_id]
        base = self._fingerprint_of(decoder, self.registry.towers.get(decoder))
        adapted = {name: base.with_adapter(lora.digest) for name, lora in weights.adapters.items()}
        return {DEFAULT_ADAPTER: base} | adapted

    def offers(self, adapter_name: str) -> bool:
        """Return whether a new request may have this adapter: it is loaded, and no pending switch unloads it."""
        upcoming = self._pending or self.active
        return adapter_name in self.active.adapters and adapter_name in upcoming.adapters

    def request(self, weights: WeightSet, scheduler: Scheduler) -> Future[None]:
        """Ask for a switch, in place of any that is pending. The future is done once `poll` has made it."""
        if self._pending is None:
            self._switched = Future()
        self._pending = weights
        self._unreleased_ids |= weights.ids
        scheduler.draining = weights.checkpoint_id != self.active.checkpoint_id
        if scheduler.draining:
            # A queued request whose adapter exists only for the old checkpoint must run before the switch.
            for sequence in scheduler.waiting:
                name = sequence.request.adapter
                if name and weights.adapters.get(name, NO_LORA).digest != sequence.lora.digest:
                    sequence.group_has_started = True
        return self._switched

    def poll(self, scheduler: Scheduler, restart: Callable[[int], None]) -> None:
        """Make the pending switch, unless the scheduler is still draining. A new checkpoint's id goes to `restart`."""
        if self._pending and not self._must_wait(scheduler):
            self.active = self._pending
            self.fingerprints = self.fingerprints_of(self.active)
            self._pending = None
            if scheduler.draining:
                scheduler.draining = False
                restart(self.active.checkpoint_id)
            self._switched.set_result(None)
        self._release_unused(scheduler)

    def _must_wait(self, scheduler: Scheduler) -> bool:
        return scheduler.draining and any(sequence.group_has_started for sequence in scheduler.sequences)

    def _release_unused(self, scheduler: Scheduler) -> None:
        unused = self._unreleased_ids - self.active.ids - (self._pending or self.active).ids
        if unused:
            unused -= {sequence.lora.id for sequence in scheduler.sequences if sequence.lora is not NO_LORA}
        if unused:
            self._executor.release_weights(sorted(unused))
            self._unreleased_ids -= unused
