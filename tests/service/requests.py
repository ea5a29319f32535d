"""Requests of every kind, for the tiny checkpoints."""

from dataclasses import replace

import numpy as np

from latentserve.kernels import masks
from latentserve.service.engine.request import Request, Sampling

MASKS = {
    "causal": lambda n: masks.causal(),
    "bidirectional": lambda n: masks.bidirectional(n, [[n // 4, n // 2 + 1], [n - 1, n]]),
    "documents": lambda n: masks.documents(n, sorted({0, n // 3, n // 2})),
    "window": lambda n: masks.window(7, sinks=2),
    "rows": lambda n: masks.rows(np.arange(n), np.where(np.arange(n) % 5 == 3, np.minimum(np.arange(n) + 9, n), n)),
    "dense": lambda n: masks.dense(np.tril(np.random.default_rng(n).random((n, n)) < 0.6, 1) | np.eye(n, dtype=bool)),
}
RECURRENT_MASKS = ("causal", "documents")


def tokens(length, seed=0):
    """Those of one seed are prefixes of each other."""
    return np.random.default_rng(seed).integers(3, 300, 1024)[:length].tolist()


def request(length, seed=0, mask="causal", max_tokens=6, **fields):
    return Request(tokens(length, seed), max_tokens, mask=MASKS[mask](length), ignore_eos=True, **fields)


def mixed_requests(count, kinds=tuple(MASKS)):
    samplings = [Sampling(), Sampling(1.0, seed=5), Sampling(0.8, top_p=0.9, top_k=40, seed=6, presence_penalty=1)]
    return [
        request(
            20 + 13 * (i % 7),
            seed=i % 3,
            mask=kinds[i // 2 % len(kinds)],
            max_tokens=5 + 6 * (i % 5),
            sampling=samplings[i % 3],
            top_logprobs=i % 3,
            prompt_logprobs=[None, 0, 5, 7][i % 4],
        )
        for i in range(count)
    ]


def bits(completion):
    return completion.tokens, list(completion.prompt_scores), completion.text, completion.finish_reason


def run(engine, requests):
    completions = engine.generate([replace(one) for one in requests])
    engine.scheduler.audit()
    assert engine.scheduler.kv_cache.usage == 0
    return completions


def alone(engine, requests):
    return [bits(run(engine, [one])[0]) for one in requests]
