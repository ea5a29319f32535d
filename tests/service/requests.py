"""Requests of every kind for the tiny checkpoints, and running them on an engine."""

import hashlib
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from latentserve.kernels import masks
from latentserve.service.engine.engine import Engine
from latentserve.service.engine.request import Request, Sampling
from tests.model.vision.checkpoints import picture

MASKS = {
    "causal": lambda n: masks.causal(),
    "bidirectional": lambda n: masks.bidirectional(n, [[n // 4, n // 2 + 1], [n - 1, n]]),
    "documents": lambda n: masks.documents(n, sorted({0, n // 3, n // 2})),
    "window": lambda n: masks.window(7, sinks=2),
    "rows": lambda n: masks.rows(np.arange(n), np.where(np.arange(n) % 5 == 3, np.minimum(np.arange(n) + 9, n), n)),
    "dense": lambda n: masks.dense(np.tril(np.random.default_rng(n).random((n, n)) < 0.6, 1) | np.eye(n, dtype=bool)),
}
RECURRENT_MASKS = ("causal", "documents")


class Bits(NamedTuple):
    """All of an answer that must be the same however it was computed."""

    tokens: list
    prompt_scores: list
    text: str
    finish_reason: str
    outputs: dict  # digests of its hidden states, logits and ranks


def tokens(length, seed=0):
    """Return random token ids. Those of one seed are prefixes of each other."""
    return np.random.default_rng(seed).integers(3, 300, 1024)[:length].tolist()


def request(length, seed=0, mask="causal", max_tokens=6, **fields):
    return Request(tokens(length, seed), max_tokens, mask=MASKS[mask](length), ignore_eos=True, **fields)


def showing(*parts):
    """Return a user's message of texts and pictures. A number is the seed of a small picture."""
    parts = [picture(24, 24, part) if isinstance(part, int) else part for part in parts]
    typed = [
        {"type": "text", "text": part} if isinstance(part, str) else {"type": "image", "image": part} for part in parts
    ]
    return {"role": "user", "content": typed}


def image_request(engine, *parts, max_tokens=6, **fields):
    return engine.chat_request([showing(*parts)], max_tokens=max_tokens, ignore_eos=True, **fields)


def mixed_requests(count, mask_names=tuple(MASKS)):
    """Return requests that differ in their lengths, masks, sampling and outputs, and share some prefixes."""
    samplings = [Sampling(), Sampling(1.0, seed=5), Sampling(0.8, top_p=0.9, top_k=40, seed=6, presence_penalty=1)]
    return [
        request(
            20 + 13 * (i % 7),
            seed=i % 3,
            mask=mask_names[i // 2 % len(mask_names)],
            max_tokens=5 + 6 * (i % 5),
            sampling=samplings[i % 3],
            top_logprobs=i % 3,
            prompt_logprobs=[None, 0, 5, 7][i % 4],
            return_hidden_states=i % 4 == 1,
            return_logits=i % 8 in (1, 7),
            return_prompt_ranks=i % 8 == 3,
            logprob_token_ids=[9, 4] if i % 5 == 4 else (),
        )
        for i in range(count)
    ]


def load_engine(folder, **options):
    return Engine.load(str(folder), **{"threads": 1, "dtype": "bfloat16", "kv_cache_tokens": 2048} | options)


def run(engine, requests):
    """Run copies of the requests in one batch, and check that they leave no page held."""
    completions = engine.generate(map(replace, requests))
    engine.scheduler.audit()
    assert engine.scheduler.kv_cache.usage == 0
    return completions


def bits(completion):
    digests = {name: hashlib.sha256(torch.cat(runs).numpy()).hexdigest() for name, runs in completion.outputs.items()}
    return Bits(completion.tokens, list(completion.prompt_scores), completion.text, completion.finish_reason, digests)


def together(engine, requests):
    """Return the bits of each answer, with the requests run in one batch."""
    return [bits(completion) for completion in run(engine, requests)]


def alone(engine, requests):
    """Return the bits of each answer, with the requests run one after another."""
    return [together(engine, [single])[0] for single in requests]


def output_ids(answer):
    return [token.id for token in answer.tokens]


def whole_texts(requests, answers):
    """Return the token ids of each prompt, followed by those of its answer."""
    return [[*asked.prompt, *output_ids(answer)] for asked, answer in zip(requests, answers, strict=True)]
