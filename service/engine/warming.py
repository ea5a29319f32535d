"""Having every kernel compiled, and every CUDA graph captured, before the first request."""

import logging
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from latentserve.kernels import masks
from latentserve.kernels.progress import tracked
from latentserve.model.decoder import Decoder
from latentserve.service.engine.request import Request, Token
from latentserve.service.engine.sizing import PAGE_SIZE

if TYPE_CHECKING:
    from latentserve.service.engine.engine import Engine

logger = logging.getLogger("latentserve")


def warm_up(engine: "Engine") -> None:
    """It runs a prompt and single tokens, with and without a bias."""
    backend = engine.decoder.backend
    if backend.interpreted:
        return
    if engine.draft:
        warm_up_apart(engine, engine.draft.decoder)
    if engine.options.enable_weight_updates or engine.lineup.adapters:
        engine.stage.obey("rehearse_adapters")
    graphs = backend.graphs
    engine.stage.obey("set_graphs", False)
    engine.forget(None)
    for length in tracked({min(wanted, max(1, engine.max_model_len - 2)) for wanted in (3, 40)}, "Warming up"):
        checkerboard = np.add.outer(np.arange(length), np.arange(length)) % 2 == 0
        for mask in [masks.causal(), *([] if engine.planner.recurrent else [masks.dense(checkerboard)])]:
            engine.generate([Request([0] * length, max_tokens=2, ignore_eos=True, mask=mask)])
    if graphs and (fault := _try_graphs(engine)):
        engine.stage.obey("set_graphs", False)
        logger.warning("Steps will run without CUDA graphs, which is slower: %s", fault)
    engine.forget(engine.shelf)


def warm_up_apart(engine: "Engine", decoder: Decoder) -> None:
    """Another model's kernels, on a small cache of its own."""
    options = replace(engine.options, kv_cache_tokens=4 * PAGE_SIZE, max_model_len=None, prefix_cache_dir=None)
    warm_up(type(engine)(decoder, None, options))


def _try_graphs(engine: "Engine") -> str | None:
    """Capture every graph, and say what is wrong with them, if anything. Each is replayed on later batches too."""

    def answers() -> list[tuple[list[Token], str | None]]:
        prompts = [list(range(length))[: engine.max_model_len] for length in (1, 2, 3)]
        requests = [Request(prompt, 2 + len(prompt), ignore_eos=True, top_logprobs=2) for prompt in prompts]
        return [(completion.tokens, completion.error) for completion in engine.generate(requests)]

    plain = answers()
    engine.stage.obey("set_graphs", True)
    try:
        engine.stage.obey("capture_graphs")
        if engine.draft:
            engine.draft.runner.capture_graphs()
        return None if answers() == plain else "a graph's result differs from the plain step's."
    except RuntimeError as error:
        return f"capturing one failed ({error})."
