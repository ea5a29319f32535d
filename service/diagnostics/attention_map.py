"""One layer's attention weights for a prompt.

A fused attention kernel never stores its weights. They are rebuilt here as exp(score - lse), from scores in float64 and
the log-sum-exp that the live kernel returns, so an error in it shows as rows that do not add up to 1.
"""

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
from latentserve.service.diagnostics.trace import watch
from latentserve.service.engine.images.encoder import ImageEncoder
from latentserve.service.engine.request import Request


def attention_weights(
    decoder: Decoder,
    request: Request,
    layer: int,
    heads: Sequence[int],
    image_encoder: ImageEncoder | None = None,
    first_query: int = 0,
) -> Iterator[Tensor | None]:
    """Run the prompt a layer at a time. Yields None after each earlier layer, and then weights [head, query, key].

    The queries are the tokens from `first_query` on.
    """
    weights = None

    def watcher(current_layer: int | None, call: Call) -> Any:
        nonlocal weights
        if current_layer != layer or not call.method.startswith("attend"):
            return call()
        lse = call.backend.empty(len(request.prompt), decoder.spec.shape.heads)
        result = call.replacing(lse=lse)()
        weights = _weights(call.arguments, lse, list(heads), first_query)
        return result

    for _ in watch(decoder, request, watcher, image_encoder):
        yield weights


def _weights(arguments: dict[str, Any], lse: Tensor, heads: list[int], first_query: int) -> Tensor:
    """Return the weights of an attention op's call. lse [T, H] -> [len(heads), T - first_query, T]."""
    num_tokens, num_heads = lse.shape
    rows = slice(first_query, num_tokens)
    queries, keys = _queries_and_keys(arguments)
    num_kv_heads = keys.shape[1]
    if num_kv_heads > 1:  # GQA, or expanded MLA: pick each head's own keys
        keys = keys[:, [head * num_kv_heads // num_heads for head in heads]]
    scores = torch.einsum("thw,khw->htk", queries[rows, heads].double(), keys.double()) * arguments["scale"]

    batch = arguments["batch"]
    visible = sees(rows, batch.visible_rows[arguments.get("window")])
    indices = arguments.get("indices")
    if indices is not None:  # sparse attention. Its padding, -1, lands in an extra column.
        selected = visible.new_zeros(len(visible), num_tokens + 1).scatter(
            1, indices[rows].long() % (num_tokens + 1), True
        )
        visible &= selected[:, :num_tokens]
    visible = visible & (sequence_bias(batch, 0, num_heads)[:, rows][heads] > HIDDEN)
    return (scores - lse.T[heads, rows, None]).exp().masked_fill(~visible, 0).cpu()


def _queries_and_keys(arguments: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """Return an attention call's queries [T, H, W] and keys [T, KV heads, W], reading the KV cache if it has one."""
    if "cache" not in arguments:
        return arguments["queries"], arguments["keys"]
    queries = torch.cat([part for part in (arguments["q_latent"], arguments["q_rope"]) if part is not None], dim=2)
    rows = read_rows(arguments["cache"], arguments["batch"].key_slots())
    groups = rows.unflatten(1, (arguments.get("groups", 1), -1))
    return queries, groups[..., -queries.shape[2] :]


def token_labels(tokenizer: Tokenizer, token_ids: Sequence[int]) -> list[str]:
    """Label each token with whole characters. Where another token has the rest of one, … stands on that side."""
    token_bytes = [tokenizer.token_bytes(token_id) or f"token_id:{token_id}".encode() for token_id in token_ids]
    text = b"".join(token_bytes)
    # In UTF-8, every byte but 0b10xxxxxx starts a character.
    boundaries = [0, *(offset for offset, byte in enumerate(text) if byte >> 6 != 0b10), len(text)]
    labels = []
    for token_start, token_end in pairwise(accumulate(map(len, token_bytes), initial=0)):
        start = boundaries[bisect_right(boundaries, token_start) - 1]
        end = boundaries[bisect_left(boundaries, token_end)]
        before = "…" if start < token_start else ""
        after = "…" if token_end < end else ""
        labels.append(before + text[start:end].decode(errors="replace") + after)
    return labels
