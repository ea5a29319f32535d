"""The weights and adapters that a stage holds. They have numbers, which are the same on every stage."""

import threading
from typing import NamedTuple

import torch

from latentserve.model.adapters.adapter import Adapter
from latentserve.model.decoder import Decoder
from latentserve.model.fields import ModelError
from latentserve.model.part import ALONE, Peers
from latentserve.service.engine.loading.origin import Origin, trainers_folder
from latentserve.service.engine.scheduling.sequence import Tuned


class Lineup(NamedTuple):
    """What requests can choose from."""

    weights: int
    adapters: dict[str, Tuned]  # by name. The served model's own has none.

    @property
    def numbers(self) -> set[int]:
        return {self.weights, *(one.number for one in self.adapters.values())}


class Stock:
    def __init__(self, decoder: Decoder, origin: Origin | None = None, peers: Peers = ALONE) -> None:
        self.origin, self.peers, self.lock = origin, peers, threading.Lock()
        self.decoders, self.adapters = {0: decoder}, dict[int, Adapter]()
        self.lineup, self.folders, self.last = Lineup(0, {}), dict[str, str](), 0

    def order(self, checkpoint: str | None = None, adapters: dict[str, str | None] | None = None) -> Lineup:
        """Have every stage load what the first one names. Any thread may call this."""
        with self.lock:
            return self.load(*self.peers.gather([checkpoint, adapters])[0])

    def load(self, checkpoint: str | None, adapters: dict[str, str | None]) -> Lineup:
        """An adapter with no folder is left out. Named ones are loaded again for a new checkpoint.

        Nothing is kept unless all succeeds, on every stage.
        """
        if not (origin := self.origin):
            raise ModelError("Only an engine from Engine.load can take new weights.")
        (weights, tuned), number, loaded = self.lineup, self.last, {}
        decoder, folders = self.decoders[weights], self.folders.copy()
        try:
            with self.peers.together():
                if checkpoint is not None:
                    (decoder, origin), weights, number = origin.replaced(checkpoint), number + 1, number + 1
                    adapters = {**folders, "": None}
                tuned = {name: one for name, one in tuned.items() if name not in adapters}
                for name, folder in adapters.items():
                    folders.pop(name, None)
                    if folder is not None:
                        number, before = number + 1, None if checkpoint is None else self.lineup.adapters[name].digest
                        loaded[number] = _adapter(origin, folder, decoder, name, before)
                        folders[name] = str(trainers_folder(folder).absolute())
                        tuned[name] = self._agreed(number, loaded[number], decoder)
        except (MemoryError, torch.OutOfMemoryError) as error:
            raise ModelError("Memory ran out while the weights were loaded. Lower --kv-cache-tokens.") from error
        self.decoders[weights] = decoder
        self.adapters.update(loaded)
        self.origin, self.lineup, self.folders, self.last = origin, Lineup(weights, tuned), folders, number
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


def _adapter(origin: Origin, folder: str, base: Decoder, name: str, digest: str | None) -> Adapter:
    """One that is read again, for a new checkpoint, must have the digest that it had."""
    if digest is None:
        return origin.adapter(folder, base)
    problem, advice = f"The adapter {name!r} must be read again from {folder}", "Unload it first, or restore its files."
    try:
        adapter = origin.adapter(folder, base)
    except (ModelError, OSError) as error:
        raise ModelError(f"{problem}, and cannot be. {advice} {error}") from error
    if adapter.digest != digest:
        raise ModelError(f"{problem}, which now holds another. {advice}")
    return adapter
