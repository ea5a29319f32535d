"""A layer's attention weights: exp(score - lse), with the log-sum-exp that the live kernel returns."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from latentserve.kernels.batch import HIDDEN
from latentserve.kernels.caches import read_rows
from latentserve.kernels.interceptor import Call
from latentserve.kernels.reference.attention import sees, sequence_bias
from latentserve.model.chat.tokenizer import Tokenizer
from latentserve.model.decoder import Decoder
from latentserve.service.diagnostics.tracer import watch
from latentserve.service.engine.request import Request


def attention_weights(decoder: Decoder, request: Request, layer: int, heads: Sequence[int]) -> Iterator[Tensor | None]:
    """None after each earlier layer, and at last [head, query, key]."""
    found = []

    def watcher(number: int | None, call: Call) -> Any:
        if number != layer or not call.method.startswith("attend"):
            return call()
        lse = call.backend.empty(len(request.prompt), decoder.spec.shape.heads)
        result = call.replacing(lse=lse)()
        found.append(_weights(call.arguments, lse, list(heads)))
        return result

    for _ in watch(decoder, request, watcher):
        yield found[0] if found else None


def _weights(given: dict[str, Any], lse: Tensor, heads: list[int]) -> Tensor:
    batch, (tokens, all_heads) = given["batch"], lse.shape
    if "cache" in given:
        queries = torch.cat([part for part in (given["q_latent"], given["q_rope"]) if part is not None], dim=2)
        rows = read_rows(given["cache"], batch.key_slots()).unflatten(1, (given.get("groups", 1), -1))
        keys = rows[..., -queries.shape[2] :]
    else:
        queries, keys = given["queries"], given["keys"]
    if keys.shape[1] > 1:
        keys = keys[:, [head * keys.shape[1] // all_heads for head in heads]]
    scores = torch.einsum("thw,khw->htk", queries[:, heads].double(), keys.double()) * given["scale"]
    seen = sees(slice(0, tokens), batch.visible_rows[given.get("window")])
    if (indices := given.get("indices")) is not None:
        chosen = seen.new_zeros(tokens, tokens + 1).scatter(1, indices.long() % (tokens + 1), True)
        seen &= chosen[:, :tokens]
    seen = seen & (sequence_bias(batch, 0, all_heads)[heads] > HIDDEN)
    return (scores - lse.T[heads, :, None]).exp().masked_fill(~seen, 0).cpu()


def token_labels(tokenizer: Tokenizer, token_ids: Sequence[int]) -> list[str]:
    """Each token's characters, whole. Where another token has the rest of one, … stands on that side."""
    pieces = [tokenizer.token_bytes(id) or f"token_id:{id}".encode() for id in token_ids]
    text = b"".join(pieces)
    starts = [0, *(place for place, byte in enumerate(text) if byte >> 6 != 0b10), len(text)]  # of characters
    labels = []
    for begin, end in pairwise(accumulate(map(len, pieces), initial=0)):
        first, last = starts[bisect_right(starts, begin) - 1], starts[bisect_left(starts, end)]
        labels.append("…" * (first < begin) + text[first:last].decode(errors="replace") + "…" * (end < last))
    return labels
