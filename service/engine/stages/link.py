"""The stages' connections, over torch.distributed: gloo, and NCCL for tensors that are on cards."""

import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from datetime import timedelta
from queue import SimpleQueue
from typing import Any

import torch
from torch import Tensor, distributed

from latentserve.model.errors import ModelError
from latentserve.model.pipeline import PipelineGroup
from latentserve.service.engine.stages.messages import decode, encode

STEPS, LOADS, NEVER_SENT = range(3)  # tags
BEAT, PATIENCE = 0.5, timedelta(seconds=6)
FOREVER = timedelta(days=10_000)  # an idle stage waits for its next step, and only the pulse tells if it is cut off


class StageLost(ModelError):
    pass


class Link(PipelineGroup):
    def __init__(self, store: Any, rank: int, count: int, address: str, device: torch.device) -> None:
        """It listens on that address alone."""
        self.rank, self.count, self.device = rank, count, device
        self.ended = Future[str]()  # with the fault, or with nothing if the first stage has said goodbye
        self._closing = self._failed = False
        self._group, self._pulse = (self._gloo(store, name, address) for name in ("data", "pulse"))
        self._cards: Any = None  # the NCCL group
        self._outbox = SimpleQueue[tuple[bytes, list[Tensor]] | None]()
        self._threads = [threading.Thread(target=work, daemon=True) for work in (self._beat, self._deliver)]
        for thread in self._threads:
            thread.start()
        if device.type == "cuda":
            options = distributed.ProcessGroupNCCL.Options()
            options._timeout = FOREVER
            self._cards = distributed.ProcessGroupNCCL(distributed.PrefixStore("cards", store), rank, count, options)
            self.post(torch.zeros(1, device=device) if rank < count - 1 else None)  # a first transfer connects a pair
            self.take()

    def post(self, value: Any) -> None:
        """To the next stage, or from the last to the first. It does not wait."""
        self._outbox.put(encode(value))

    def take(self) -> Any:
        """What the stage before has posted."""
        return self._receive((self.rank - 1) % self.count, STEPS)

    def gather(self, value: Any, problem: str | None = None) -> list[Any]:
        if self.rank:
            self._send(0, LOADS, *encode([value, problem]))
            told = self._receive(0, LOADS)
        else:
            told = [[value, problem], *(self._receive(other, LOADS) for other in range(1, self.count))]
            for other in range(1, self.count):
                self._send(other, LOADS, *encode(told))
        for stage, (_, theirs) in enumerate(told):
            if theirs and not problem:
                self._failed = True
                raise ModelError(f"Stage {stage}: {theirs}")
        return [own for own, _ in told]

    @contextmanager
    def together(self) -> Iterator[None]:
        """A stage that fails says so in whichever `gather` the others come to next."""
        self._failed = False
        try:
            yield
        except Exception as error:
            if not (self._failed or self.ended.done()):
                self.gather(None, str(error) or repr(error))
            raise
        self.gather(None)

    def close(self) -> None:
        self._closing = True
        self._outbox.put(None)
        for thread in self._threads:
            thread.join(PATIENCE.total_seconds() + 1)

    def _gloo(self, store: Any, name: str, address: str) -> Any:
        gloo: Any = distributed.ProcessGroupGloo
        options = gloo._Options()
        options._devices, options._timeout, options._threads = [gloo.create_device(hostname=address)], FOREVER, 1
        return gloo(distributed.PrefixStore(name, store), self.rank, self.count, options)

    def _send(self, to: int, tag: int, text: bytes, tensors: list[Tensor]) -> None:
        parts = torch.tensor([len(text)]), torch.frombuffer(bytearray(text), dtype=torch.uint8), *tensors
        with self._watched():
            sending = [
                (self._cards if one.is_cuda else self._group).send([one], to, tag) for one in parts if one.numel()
            ]
            for work in sending:
                work.wait()

    def _receive(self, source: int, tag: int) -> Any:
        def receive(shape: list[int], dtype: torch.dtype, on_card: bool = False) -> Tensor:
            tensor = torch.empty(shape, dtype=dtype, device=self.device if on_card else "cpu")
            if tensor.numel():
                (self._cards if on_card else self._group).recv([tensor], source, tag).wait()
            return tensor

        with self._watched():
            return decode(receive(receive([1], torch.int64).tolist(), torch.uint8).numpy().tobytes(), receive)

    @contextmanager
    def _watched(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:  # gloo has nothing narrower
            if not wait([self.ended], PATIENCE.total_seconds() + 1).done:
                raise
            raise StageLost(self.ended.result() or "The first stage has shut down.") from error

    def _deliver(self) -> None:
        with suppress(StageLost):
            while message := self._outbox.get():
                self._send((self.rank + 1) % self.count, STEPS, *message)

    def _beat(self) -> None:
        """The first stage and each other tell one another, twice a second, whether they are closing."""
        others, fault, over = [0] if self.rank else range(1, self.count), "", False
        try:
            while not over:
                time.sleep(BEAT)
                over = closing = self._closing
                for other in others:
                    ours, theirs = torch.tensor([closing]), torch.tensor([False])
                    for work in (self._pulse.recv([theirs], other, 0), self._pulse.send([ours], other, 0)):
                        work.wait(PATIENCE)
                    over |= bool(theirs)
        except RuntimeError:
            fault = f"Stage {other} has stopped, or cannot be reached."
        self.ended.set_result(fault)
        if self._cards:  # a transfer with a stage that has gone would hold its card's stream for ever
            self._cards.abort()
        for other in set(range(self.count)) - {self.rank}:
            with suppress(RuntimeError):  # a wait that times out closes a group, and so ends every other wait on it
                self._group.recv([torch.zeros(1)], other, NEVER_SENT).wait(timedelta(milliseconds=1))
