"""The executor: all that the engine asks of the model. `pipeline/executor.py` has the form for several processes."""

import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from typing import NamedTuple, cast

from latentserve.model.decoder import Decoder
from latentserve.service.engine.execution.model_runner import ModelRunner
from latentserve.service.engine.execution.plan import StepPlan
from latentserve.service.engine.execution.readout import RunnerOutput


class StepResult(NamedTuple):
    """What comes back from a step."""

    output: RunnerOutput
    seconds: float  # of work, on all the stages


class Executor(ABC):
    """Runs the model on one or more pipeline stages.

    Every stage takes the same calls in the same order. So a sequence may give up its row and its pages while one of
    its steps is still in flight: whatever reuses them runs later on every stage.
    """

    num_stages: int  # also the most steps that may be in flight
    runner: ModelRunner  # the runner of this process's stage

    @abstractmethod
    def submit(self, plan: StepPlan) -> None:
        """Start a step."""

    @abstractmethod
    def next_result(self) -> StepResult:
        """Wait for the result of the oldest step in flight."""

    @abstractmethod
    def advance_states(self, state_indices: list[list[int]]) -> None:
        """Advance the recurrent states over the draft tokens that the last step accepted."""

    @abstractmethod
    def start_layerwise_prefill(self, plan: StepPlan) -> None:
        """Begin to compute one sequence's span a layer at a time."""

    @abstractmethod
    def advance_layerwise_prefill(self, req_index: int, budget: int) -> RunnerOutput | None:
        """Do `budget` tokens' worth of a layerwise prefill. No step may be in flight.

        Returns the prefill's output once it has finished, and None until then.
        """

    @abstractmethod
    def end_layerwise_prefill(self, req_index: int) -> None:
        """Free a layerwise prefill, whether or not it has finished."""

    @abstractmethod
    def use_checkpoint(self, checkpoint_id: int) -> None:
        """Run these loaded weights from now on, with an empty KV cache."""

    @abstractmethod
    def release_weights(self, ids: list[int]) -> None:
        """Free the checkpoints and LoRA adapters that have these ids."""

    @abstractmethod
    def enable_graphs(self, enabled: bool) -> None:
        """Turn CUDA graphs on or off."""

    @abstractmethod
    def capture_graphs(self) -> None:
        """Capture a CUDA graph for every bucket."""

    @abstractmethod
    def warm_up_lora(self) -> None:
        """Compile the LoRA kernels."""

    @abstractmethod
    def on_stage_lost(self, callback: Callable[[str], object]) -> None:
        """Call `callback` with the cause, on any thread, if another stage stops or cannot be reached."""


class LocalExecutor(Executor):
    """Runs the whole model in this process, on the caller's thread."""

    num_stages = 1

    def __init__(self, runner: ModelRunner, checkpoints: dict[int, Decoder]) -> None:
        """`checkpoints` are the loaded weights by id. Another thread may add to them."""
        self.runner = runner
        self._checkpoints = checkpoints
        self._results = deque[StepResult]()

    def submit(self, plan: StepPlan) -> None:
        start = time.perf_counter()
        output = cast(RunnerOutput, self.runner.execute(plan))
        self._results.append(StepResult(output, time.perf_counter() - start))

    def next_result(self) -> StepResult:
        return self._results.popleft()

    def advance_states(self, state_indices: list[list[int]]) -> None:
        self.runner.advance_states(state_indices)

    def start_layerwise_prefill(self, plan: StepPlan) -> None:
        self.runner.start_layerwise_prefill(plan)

    def advance_layerwise_prefill(self, req_index: int, budget: int) -> RunnerOutput | None:
        return cast("RunnerOutput | None", self.runner.advance_layerwise_prefill(req_index, budget))

    def end_layerwise_prefill(self, req_index: int) -> None:
        self.runner.end_layerwise_prefill(req_index)

    def use_checkpoint(self, checkpoint_id: int) -> None:
        self.runner.use(self._checkpoints[checkpoint_id])

    def release_weights(self, ids: list[int]) -> None:
        for weights_id in ids:
            self._checkpoints.pop(weights_id, None)
            self.runner.adapters.pop(weights_id, None)
        self.runner.forget_lora_batches()

    def enable_graphs(self, enabled: bool) -> None:
        self.runner.backend.graphs = enabled

    def capture_graphs(self) -> None:
        self.runner.capture_graphs()

    def warm_up_lora(self) -> None:
        self.runner.warm_up_lora()

    def on_stage_lost(self, callback: Callable[[str], object]) -> None:
        """There is no other stage to lose."""
