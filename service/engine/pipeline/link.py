"""The connections between pipeline stages, over torch.distributed: gloo, and NCCL for tensors that are on GPUs.

A message is JSON followed by tensors. Reading one runs no code, and makes only the types in `MESSAGE_TYPES`.
"""

import json
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from dataclasses import fields, is_dataclass
from datetime import timedelta
from queue import SimpleQueue
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, distributed

from latentserve.kernels.masks import Mask
from latentserve.model.errors import ModelError
from latentserve.model.layers.kv_cache import CacheSize
from latentserve.model.layers.residual import HiddenStates
from latentserve.model.pipeline import PipelineGroup
from latentserve.service.engine.execution.executor import StepResult
from latentserve.service.engine.execution.input_batch import StepLimits
from latentserve.service.engine.execution.plan import OutputRows, RowWrite, StepPlan
from latentserve.service.engine.execution.readout import RunnerOutput
from latentserve.service.engine.memory_plan import MemoryPlan, StageMemory
from latentserve.service.engine.request import Token

STEP_TYPES = (StepPlan, RowWrite, OutputRows, Mask, HiddenStates, StepResult, RunnerOutput, Token)
LOADING_TYPES = (MemoryPlan, StepLimits, CacheSize, StageMemory)
MESSAGE_TYPES = {message_type.__name__: message_type for message_type in STEP_TYPES + LOADING_TYPES}
DTYPES = {str(dtype): dtype for dtype in (torch.float32, torch.float64, torch.int32, torch.int64, torch.bool)}

STEP_TAG, GATHER_TAG, UNUSED_TAG = range(3)  # nothing is sent under the last, so a receive on it times out
HEARTBEAT_SECONDS = 0.5
HEARTBEAT_TIMEOUT = timedelta(seconds=6)
NO_TIMEOUT = timedelta(days=10_000)  # an idle stage waits for its next step. Only the heartbeat tells if it is cut off.


class StageLost(ModelError):
    """Another stage has stopped, or cannot be reached."""


class Message(NamedTuple):
    """An encoded value: its JSON, and the tensors that the JSON has placeholders for."""

    text: bytes
    tensors: list[Tensor]


class Link(PipelineGroup):
    """One stage's connections. Steps go round a ring, and `gather` goes through the first stage."""

    def __init__(self, store: Any, rank: int, count: int, address: str, device: torch.device) -> None:
        """Connect to the other stages through `store`. The link listens only on `address`."""
        self.rank = rank
        self.count = count
        self.device = device
        self.ended = Future[str]()  # with a message that names the lost stage, or with "" after an orderly close
        self._closing = False
        self._another_stage_failed = False
        self._data_group = self._gloo_group(store, "data", address)
        self._heartbeat_group = self._gloo_group(store, "heartbeat", address)
        self._nccl_group: Any = None
        self._outbox = SimpleQueue[Message | None]()
        self._threads = [threading.Thread(target=work, daemon=True) for work in (self._heartbeat, self._deliver)]
        for thread in self._threads:
            thread.start()
        if device.type == "cuda":
            options = distributed.ProcessGroupNCCL.Options()
            options._timeout = NO_TIMEOUT
            prefixed = distributed.PrefixStore("nccl", store)
            self._nccl_group = distributed.ProcessGroupNCCL(prefixed, rank, count, options)
            self.send(None if self.is_last else torch.zeros(1, device=device))  # a first transfer connects a pair
            self.receive()

    @property
    def is_last(self) -> bool:
        return self.rank == self.count - 1

    def send(self, value: Any) -> None:
        """Send a value to the next stage, or from the last to the first. This does not wait."""
        self._outbox.put(_encode(value))

    def receive(self) -> Any:
        """Wait for the next value that the stage before has sent."""
        return self._receive_from((self.rank - 1) % self.count, STEP_TAG)

    def gather(self, value: Any, problem: str | None = None) -> list[Any]:
        """Return every stage's value, by rank. If another stage reports a `problem` instead, raise that."""
        if self.rank:
            self._send_to(0, GATHER_TAG, _encode([value, problem]))
            reports = self._receive_from(0, GATHER_TAG)
        else:
            later_ranks = range(1, self.count)
            reports = [[value, problem], *(self._receive_from(rank, GATHER_TAG) for rank in later_ranks)]
            for rank in later_ranks:
                self._send_to(rank, GATHER_TAG, _encode(reports))
        for rank, (_, reported_problem) in enumerate(reports):
            if reported_problem and not problem:
                self._another_stage_failed = True
                raise ModelError(f"Stage {rank}: {reported_problem}")
        return [reported for reported, _ in reports]

    @contextmanager
    def together(self) -> Iterator[None]:
        """Make an error on any stage an error on all. The failed stage reports it in the others' next `gather`."""
        self._another_stage_failed = False
        try:
            yield
        except Exception as error:
            if not (self._another_stage_failed or self.ended.done()):
                self.gather(None, str(error) or repr(error))
            raise
        self.gather(None)

    def close(self) -> None:
        self._closing = True
        self._outbox.put(None)
        for thread in self._threads:
            thread.join(HEARTBEAT_TIMEOUT.total_seconds() + 1)

    def _gloo_group(self, store: Any, name: str, address: str) -> Any:
        gloo: Any = distributed.ProcessGroupGloo
        options = gloo._Options()
        options._devices = [gloo.create_device(hostname=address)]
        options._timeout = NO_TIMEOUT
        options._threads = 1
        return gloo(distributed.PrefixStore(name, store), self.rank, self.count, options)

    def _group_for(self, tensor: Tensor) -> Any:
        return self._nccl_group if tensor.is_cuda else self._data_group

    def _send_to(self, rank: int, tag: int, message: Message) -> None:
        text = torch.frombuffer(bytearray(message.text), dtype=torch.uint8)
        parts = [torch.tensor([len(text)]), text, *message.tensors]
        with self._detecting_loss():
            transfers = [self._group_for(part).send([part], rank, tag) for part in parts if part.numel()]
            for transfer in transfers:
                transfer.wait()

    def _receive_from(self, rank: int, tag: int) -> Any:
        def receive_tensor(shape: list[int], dtype: torch.dtype, on_gpu: bool = False) -> Tensor:
            tensor = torch.empty(shape, dtype=dtype, device=self.device if on_gpu else "cpu")
            if tensor.numel():
                self._group_for(tensor).recv([tensor], rank, tag).wait()
            return tensor

        with self._detecting_loss():
            text_length = int(receive_tensor([1], torch.int64))
            text = receive_tensor([text_length], torch.uint8).numpy().tobytes()
            return _decode(text, receive_tensor)

    @contextmanager
    def _detecting_loss(self) -> Iterator[None]:
        """Turn a failed transfer into `StageLost`, if the heartbeat then ends too."""
        try:
            yield
        except RuntimeError as error:  # gloo has nothing narrower
            if not wait([self.ended], HEARTBEAT_TIMEOUT.total_seconds() + 1).done:
                raise
            raise StageLost(self.ended.result() or "The first stage has shut down.") from error

    def _deliver(self) -> None:
        with suppress(StageLost):
            while message := self._outbox.get():
                self._send_to((self.rank + 1) % self.count, STEP_TAG, message)

    def _heartbeat(self) -> None:
        """Watch the other stages until one closes or is lost, and then end every wait on them."""
        self.ended.set_result(self._exchange_heartbeats())
        if self._nccl_group:  # a transfer with a stage that has gone would hold its GPU's stream for ever
            self._nccl_group.abort()
        for rank in set(range(self.count)) - {self.rank}:
            with suppress(RuntimeError):  # a wait that times out closes a group, and so ends every other wait on it
                self._data_group.recv([torch.zeros(1)], rank, UNUSED_TAG).wait(timedelta(milliseconds=1))

    def _exchange_heartbeats(self) -> str:
        """Exchange heartbeats between the first stage and each other one, until a stage closes or is lost.

        A heartbeat says whether its sender is closing. Returns the fault, or "" after an orderly close.
        """
        partners = [0] if self.rank else range(1, self.count)
        is_over = False
        while not is_over:
            time.sleep(HEARTBEAT_SECONDS)
            closing = self._closing
            is_over = closing
            for rank in partners:
                partner_closing = torch.tensor([False])
                sent = torch.tensor([closing])
                try:
                    receiving = self._heartbeat_group.recv([partner_closing], rank, 0)
                    sending = self._heartbeat_group.send([sent], rank, 0)
                    receiving.wait(HEARTBEAT_TIMEOUT)
                    sending.wait(HEARTBEAT_TIMEOUT)
                except RuntimeError:
                    return f"Stage {rank} has stopped, or cannot be reached."
                is_over |= bool(partner_closing)
        return ""


def _encode(value: Any) -> Message:
    """Write a value as JSON in which each object has one key, which names a type. The tensors are copies."""
    tensors: list[Tensor] = []

    def placeholder(kind: str, tensor: Tensor) -> dict[str, Any]:
        tensors.append(tensor)
        return {kind: [str(tensor.dtype), list(tensor.shape)]}

    def to_json(item: Any) -> Any:
        if item is None or type(item) in (int, float, str, bool):
            return item
        if type(item) is list:
            return [to_json(element) for element in item]
        if isinstance(item, np.ndarray):
            return placeholder("array", torch.from_numpy(item.copy()))
        if isinstance(item, Tensor):
            return placeholder("gpu_tensor" if item.is_cuda else "tensor", item.clone().contiguous())
        if isinstance(item, np.generic):
            return item.item()
        if isinstance(item, dict):
            return {"dict": to_json([list(pair) for pair in item.items()])}
        parts = [getattr(item, field.name) for field in fields(item)] if is_dataclass(item) else list(item)
        return {type(item).__name__: to_json(parts)}

    return Message(json.dumps(to_json(value)).encode(), tensors)


def _decode(text: bytes, receive_tensor: Callable[[list[int], torch.dtype, bool], Tensor]) -> Any:
    """Read what `_encode` wrote. `receive_tensor(shape, dtype, on_gpu)` gives each tensor in turn."""

    def from_json(item: dict[str, Any]) -> Any:
        ((kind, parts),) = item.items()
        if kind in ("array", "tensor", "gpu_tensor"):
            dtype, shape = parts
            tensor = receive_tensor(shape, DTYPES[dtype], kind == "gpu_tensor")
            return tensor.numpy() if kind == "array" else tensor
        if kind == "dict":
            return dict(parts)
        if kind == "tuple":
            return tuple(parts)
        return MESSAGE_TYPES[kind](*parts)

    return json.loads(text, object_hook=from_json)
