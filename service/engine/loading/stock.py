"""The weights and adapters that a stage holds. They have numbers, which are the same on every stage."""

import threading
from typing import NamedTuple

import torch

from latentserve.model.adapters.adapter import Adapter
from latentserve.model.decoder import Decoder
from latentserve.model.errors import ModelError
from latentserve.model.pipeline import SINGLE_PROCESS, PipelineGroup
from latentserve.service.engine.loading.origin import Origin, trainers_folder
from latentserve.service.engine.scheduling.sequence import Tuned


class Lineup(NamedTuple):
    """What requests can choose from."""

    weights: int
    adapters: dict[str, Tuned]  # by name. The served model's own has none.
    commit: str | None = None  # of the weights, on the hub

    @property
    def numbers(self) -> set[int]:
        return {self.weights, *(one.number for one in self.adapters.values())}


class AdapterFolder(NamedTuple):
    folder: str
    digest: str  # of the adapter that was read from it


class Stock:
    def __init__(self, decoder: Decoder, origin: Origin | None = None, peers: PipelineGroup = SINGLE_PROCESS) -> None:
        self.origin, self.peers, self.lock = origin, peers, threading.Lock()
        self.decoders, self.adapters = {0: decoder}, dict[int, Adapter]()
        self.lineup = Lineup(0, {}, origin.commit if origin else None)
        self.last = 0  # the highest number that has been given out
        self.reloaded: dict[str, AdapterFolder] = {}  # by name, the adapters that a new checkpoint keeps

    def order(self, checkpoint: str | None = None, adapters: dict[str, str | None] | None = None) -> Lineup:
        """Have every stage load what the first one names. Any thread may call this."""
        with self.lock:
            return self.load(*self.peers.gather([checkpoint, adapters])[0])

    def load(self, checkpoint: str | None, adapters: dict[str, str | None], *, starting: bool = False) -> Lineup:
        """Load a checkpoint, or else adapters by their folders. An adapter whose folder is None is unloaded.

        A new checkpoint gets the named adapters again, and the bare `--lora` that the engine was `starting` with.
        Nothing is kept unless all succeeds, on every stage.
        """
        if not (origin := self.origin):
            raise ModelError("Only an engine from Engine.load can take new weights.")
        weights, number = self.lineup.weights, self.last
        decoder = self.decoders[weights]
        tuned = {name: one for name, one in self.lineup.adapters.items() if name not in adapters}
        reloaded = {name: saved for name, saved in self.reloaded.items() if not name or name not in adapters}
        loaded: dict[int, Adapter] = {}
        try:
            with self.peers.together():
                if checkpoint is None:
                    fresh = {name: origin.adapter(path, decoder) for name, path in adapters.items() if path is not None}
                else:
                    decoder, origin = origin.replaced(checkpoint)
                    weights = number = number + 1
                    fresh = {name: _reload(origin, decoder, name, saved) for name, saved in reloaded.items()}
                    tuned = {}
                for name, adapter in fresh.items():
                    number += 1
                    loaded[number] = adapter
                    tuned[name] = self._agreed(number, adapter, decoder)
                    if path := adapters.get(name):
                        folder = str(trainers_folder(path).absolute())
                        if name or starting or (name in reloaded and reloaded[name].folder == folder):
                            reloaded[name] = AdapterFolder(folder, adapter.digest)
        except (MemoryError, torch.OutOfMemoryError) as error:
            raise ModelError("Memory ran out while the weights were loaded. Lower --kv-cache-tokens.") from error
        self.decoders[weights] = decoder
        self.adapters.update(loaded)
        self.origin = origin
        self.lineup = Lineup(weights, tuned, origin.commit)
        self.reloaded = reloaded
        self.last = number
        self.peers.gather(None)  # no step may name them before every stage has them
        return self.lineup

    def drop(self, numbers: list[int]) -> None:
        for number in numbers:
            self.decoders.pop(number, None)
            self.adapters.pop(number, None)

    def _agreed(self, number: int, adapter: Adapter, base: Decoder) -> Tuned:
        digests, apart = zip(*self.peers.gather([adapter.digest, adapter.decoder is not base]), strict=True)
        if len(set(digests)) > 1:
            raise ModelError("The stages have different adapters under one name. Give each machine the same files.")
        return Tuned(number, adapter.digest, any(apart))


def _reload(origin: Origin, base: Decoder, name: str, saved: AdapterFolder) -> Adapter:
    """Read an adapter again for a new checkpoint. It must have the digest that it had."""
    what = f"The adapter {name!r}" if name else "The adapter of --lora"
    problem = f"{what} must be read again from {saved.folder}"
    advice = f"{'Unload it first' if name else 'Start without that flag'}, or restore its files."
    try:
        adapter = origin.adapter(saved.folder, base)
    except (ModelError, OSError) as error:
        raise ModelError(f"{problem}, and cannot be. {advice} {error}") from error
    if adapter.digest != saved.digest:
        raise ModelError(f"{problem}, which now holds another. {advice}")
    return adapter
