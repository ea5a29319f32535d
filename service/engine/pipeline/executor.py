"""The executor for pipeline parallelism. Each stage does its part of a call, and sends the call on to the next."""

import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from typing import Any, ParamSpec, cast

from latentserve.model.layers.residual import HiddenStates
from latentserve.service.engine.execution.executor import Executor, LocalExecutor, StepResult
from latentserve.service.engine.execution.model_runner import ModelRunner
from latentserve.service.engine.execution.plan import StepPlan
from latentserve.service.engine.execution.readout import RunnerOutput
from latentserve.service.engine.memory_plan import MemoryPlan
from latentserve.service.engine.pipeline.link import Link
from latentserve.service.engine.weights.registry import WeightRegistry

Arguments = ParamSpec("Arguments")


class PipelineExecutor(Executor):
    """One stage's executor. The engine calls the first stage's, and every later stage runs the loop in `serve`.

    Hidden states travel with a call, in fp32, so the result has the bits that one process would give. The last stage
    sends each result to the first.
    """

    def __init__(self, local: LocalExecutor, link: Link) -> None:
        self.runner = local.runner
        self.num_stages = link.count
        self._local = local
        self._link = link

    def serve(self) -> None:
        """On a later stage, take calls from the one before, until `StageLost` is raised."""
        methods: list[Callable[..., None]] = [
            self._run_step,
            self._run_layerwise_prefill,
            self.advance_states,
            self.start_layerwise_prefill,
            self.end_layerwise_prefill,
            self.use_checkpoint,
            self.release_weights,
            self.enable_graphs,
            self.capture_graphs,
            self.warm_up_lora,
        ]
        by_name = {method.__name__: method for method in methods}
        while True:
            name, arguments = self._link.receive()
            by_name[name](*arguments)

    def submit(self, plan: StepPlan) -> None:
        self._run_step(plan, None, 0.0)

    def next_result(self) -> StepResult:
        return self._link.receive()

    def advance_states(self, state_indices: list[list[int]]) -> None:
        self._local.advance_states(state_indices)
        self._call_next_stage(self.advance_states, state_indices)

    def start_layerwise_prefill(self, plan: StepPlan) -> None:
        self._local.start_layerwise_prefill(plan)
        self._call_next_stage(self.start_layerwise_prefill, replace(plan, image_embeddings=[]))

    def advance_layerwise_prefill(self, req_index: int, budget: int) -> RunnerOutput | None:
        self._run_layerwise_prefill(req_index, budget, None)
        return self._link.receive()

    def end_layerwise_prefill(self, req_index: int) -> None:
        self._local.end_layerwise_prefill(req_index)
        self._call_next_stage(self.end_layerwise_prefill, req_index)

    def use_checkpoint(self, checkpoint_id: int) -> None:
        self._local.use_checkpoint(checkpoint_id)
        self._call_next_stage(self.use_checkpoint, checkpoint_id)

    def release_weights(self, ids: list[int]) -> None:
        self._local.release_weights(ids)
        self._call_next_stage(self.release_weights, ids)

    def enable_graphs(self, enabled: bool) -> None:
        self._local.enable_graphs(enabled)
        self._call_next_stage(self.enable_graphs, enabled)

    def capture_graphs(self) -> None:
        self._local.capture_graphs()
        self._call_next_stage(self.capture_graphs)

    def warm_up_lora(self) -> None:
        self._local.warm_up_lora()
        self._call_next_stage(self.warm_up_lora)

    def on_stage_lost(self, callback: Callable[[str], object]) -> None:
        def report(ended: Future[str]) -> None:
            if fault := ended.result():
                callback(fault)

        self._link.ended.add_done_callback(report)

    def _run_step(self, plan: StepPlan, hidden_states: HiddenStates | None, seconds: float) -> None:
        """Run this stage's layers. `seconds` is the time that the earlier stages spent on this step."""
        start = time.perf_counter()
        output = self.runner.execute(plan, hidden_states)
        seconds += time.perf_counter() - start
        if self._link.is_last:
            self._link.send(StepResult(cast(RunnerOutput, output), seconds))
        else:
            plan = replace(plan, image_embeddings=[]) if plan.image_embeddings else plan
            self._call_next_stage(self._run_step, plan, cast(HiddenStates, output), seconds)

    def _run_layerwise_prefill(self, req_index: int, budget: int, hidden_states: HiddenStates | None) -> None:
        output: Any = self.runner.advance_layerwise_prefill(req_index, budget, hidden_states)
        if self._link.is_last:
            self._link.send(output)
        else:
            self._call_next_stage(self._run_layerwise_prefill, req_index, budget, output)

    def _call_next_stage(
        self, method: Callable[Arguments, None], *arguments: Arguments.args, **keywords: Arguments.kwargs
    ) -> None:
        """Have the next stage, if there is one, call the same method on its own executor. `serve` must list it."""
        assert not keywords
        if not self._link.is_last:
            self._link.send([method.__name__, arguments])


def create_executor(registry: WeightRegistry, memory: MemoryPlan) -> Executor:
    """Allocate this stage's KV cache, and return the executor for the way in which its weights were loaded."""
    pipeline = registry.pipeline
    with pipeline.together():
        decoder = registry.checkpoints[registry.latest.checkpoint_id]
        tower = registry.towers.get(decoder)
        runner = ModelRunner(decoder, memory.pages, memory.limits, registry.adapters, tower.spec if tower else None)
    local = LocalExecutor(runner, registry.checkpoints)
    return PipelineExecutor(local, pipeline) if isinstance(pipeline, Link) else local
