"""Warm-up: requests that have every kernel compiled, and every CUDA graph captured, before the first real one."""

import logging
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from latentserve.kernels import masks
from latentserve.kernels.progress import tracked
from latentserve.service.engine.execution.executor import Executor
from latentserve.service.engine.execution.model_runner import ModelRunner
from latentserve.service.engine.request import Completion, Request, Token

Generate: TypeAlias = Callable[[list[Request]], list[Completion]]

PROMPT_LENGTHS = (3, 40)

logger = logging.getLogger("latentserve")


def warm_up(generate: Generate, executor: Executor, draft_runner: ModelRunner | None) -> None:
    """Compile the kernels, and capture CUDA graphs if the backend has them. Graphs that fail are turned off."""
    has_graphs = executor.runner.backend.graphs
    executor.enable_graphs(False)
    _compile_kernels(generate, executor.runner)
    if has_graphs and (fault := _capture_and_check_graphs(generate, executor, draft_runner)):
        executor.enable_graphs(False)
        logger.warning("Steps will run without CUDA graphs, which is slower: %s", fault)


def _compile_kernels(generate: Generate, runner: ModelRunner) -> None:
    """Run prompts and single tokens, under the causal mask and under one that needs an attention bias."""
    max_length = max(1, runner.limits.max_model_len - 2)
    lengths = PROMPT_LENGTHS[:1] if runner.backend.name == "cpu" else PROMPT_LENGTHS  # its kernels take any length
    for length in tracked({min(length, max_length) for length in lengths}, "Warming up"):
        prompt_masks = [masks.causal()]
        if not runner.passes.decoder.spec.recurrent:
            checkerboard = np.add.outer(np.arange(length), np.arange(length)) % 2 == 0
            prompt_masks.append(masks.dense(checkerboard))
        for mask in prompt_masks:
            generate([Request([0] * length, max_tokens=2, ignore_eos=True, mask=mask)])
    generate([Request([0], max_tokens=0, return_hidden_states=True)])  # elsewhere the final norm is part of a GEMM
    if runner.mtp:  # the head first runs when there is room for a draft token and one more
        generate([Request([0], max_tokens=3, ignore_eos=True)])


def _capture_and_check_graphs(generate: Generate, executor: Executor, draft_runner: ModelRunner | None) -> str | None:
    """Capture every CUDA graph, and compare a few answers with eager ones. Returns what went wrong, or None."""

    def answers() -> list[tuple[list[Token], str | None]]:
        prompts = [list(range(length))[: executor.runner.limits.max_model_len] for length in (1, 2, 3)]
        requests = [Request(prompt, 2 + len(prompt), ignore_eos=True, top_logprobs=2) for prompt in prompts]
        return [(completion.tokens, completion.error) for completion in generate(requests)]

    eager_answers = answers()
    executor.enable_graphs(True)
    try:
        executor.capture_graphs()
        if draft_runner:
            draft_runner.capture_graphs()
        return None if answers() == eager_answers else "a graph's result differs from the plain step's."
    except RuntimeError as error:
        return f"capturing one failed ({error})."
