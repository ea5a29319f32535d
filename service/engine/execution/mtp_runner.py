"""Running a checkpoint's MTP head beside the model: keeping its KV cache up to date, and computing draft tokens.

The head's key and value for token i are made from that token and from the model's hidden state at token i - 1. They are
kept in token i's slot, under the model's page numbers, so a page depends on no later token and a prefix hit shares it
as it is. A page's first token needs a hidden state from the page before, so each page also keeps that of its latest
token. Token 0 has no hidden state before it, and its key is masked.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from latentserve.kernels.batch import Batch
from latentserve.kernels.operands import LogProbs
from latentserve.model.decoder import Decoder
from latentserve.model.layers.kv_cache import AttentionCache, CacheSize, allocate_caches
from latentserve.model.pipeline import ModelPart
from latentserve.service.engine.execution.input_batch import StepLimits

NO_PAGE = -1  # stands for the page before token 0. It indexes a last, spare hidden state, which is all zeros.


class MtpOutput(NamedTuple):
    """What the head computes for each row. It is valid until the next step."""

    hidden: Tensor  # [rows, C], normed
    logprobs: LogProbs


class MtpRunner:
    """Owns the head's KV cache. A recording of one of its passes lasts as long as it does."""

    def __init__(self, decoder: Decoder, num_pages: int, limits: StepLimits, logits_buffer: Tensor) -> None:
        """The head's logits overwrite the model's, in `logits_buffer` [rows, vocabulary]."""
        assert decoder.mtp_head and decoder.lm_head
        backend = decoder.backend
        hidden_size = decoder.spec.hidden_size
        self.decoder = decoder
        self.backend = backend
        self.head = decoder.mtp_head
        self.lm_head_weight = decoder.lm_head.weight
        layers = ModelPart.mtp_head(decoder.spec).layers
        (cache,) = allocate_caches(
            backend, self.head.spec, layers, CacheSize(num_pages), limits.page_size, decoder.int8_cache
        )
        assert isinstance(cache, AttentionCache)
        self.cache = cache
        self.page_hidden = backend.empty(num_pages + 1, hidden_size)
        self.page_hidden[NO_PAGE] = 0

        # Recordings read and write these at fixed addresses.
        self._step_hidden = backend.empty(limits.max_num_tokens, hidden_size)  # the model's, from its last step
        self._previous = backend.empty(limits.max_num_tokens, hidden_size)  # the head's input
        self._logits_buffer = logits_buffer

    @property
    def page_tensors(self) -> list[Tensor]:
        """All that the head keeps for a page. The first axis of each tensor is the page."""
        return [*self.cache.tensors, self.page_hidden]

    def keep_hidden_states(self, decoder: Decoder, x: Tensor) -> None:
        """Norm a step's last hidden states [T, C], and keep them for `write_kv` and `save_hidden_states`."""
        assert decoder.lm_head
        self.backend.norm(x, decoder.lm_head.norm, out=self._step_hidden[: len(x)])

    def write_kv(self, token_ids: Tensor, batch: Batch, previous_pages: dict[int, int]) -> None:
        """Write the head's keys and values for the tokens of the model's last step.

        `previous_pages` maps each sequence's first row in the batch to the page of the token before it.
        """
        num_tokens = len(token_ids)
        if num_tokens > len(previous_pages):  # some row follows another of its own sequence
            self._previous[1:num_tokens] = self._step_hidden[: num_tokens - 1]
        _copy_rows(self.page_hidden, list(previous_pages.values()), self._previous, list(previous_pages))
        if batch.adapters is not None:  # the head takes no adapter, so one recording serves
            batch = replace(batch, adapters=None)
        if batch.bucketed:
            self.backend.step(self._write_kv, token_ids, batch)
        else:  # a prompt's shapes are too many to be worth recording for a few launches
            self._write_kv(token_ids, batch)

    def save_hidden_states(self, latest_rows: dict[int, int]) -> None:
        """Give pages their hidden states. `latest_rows` maps a page to its latest token's row in the last step."""
        _copy_rows(self._step_hidden, list(latest_rows.values()), self.page_hidden, list(latest_rows))

    def predict(self, token_ids: Tensor, batch: Batch, previous: Tensor) -> MtpOutput:
        """Run the head on one token of each sequence. previous [sequences, C] are the hidden states before them."""
        num_seqs = len(previous)
        self._previous[:num_seqs] = previous
        first_keys = batch.cu_seqlens_k[:num_seqs]
        batch.visible_rows[None][first_keys] = 0  # an empty range of rows hides token 0
        return self.backend.step(self._predict, token_ids, batch)

    def capture(self, token_ids: Tensor, batch: Batch, *, predicts: bool) -> None:
        """Capture the CUDA graphs for a bucket's batch. The head never `predicts` in a prompt bucket."""
        self.backend.capture(self._write_kv, token_ids, batch)
        if predicts:
            self.backend.capture(self._predict, token_ids, batch)

    def _write_kv(self, token_ids: Tensor, batch: Batch) -> None:
        embeddings = self.decoder.embed(self.backend, token_ids).x
        self.head.write_kv(self.backend, embeddings, self._previous[: len(token_ids)], batch, self.cache)

    def _predict(self, token_ids: Tensor, batch: Batch) -> MtpOutput:
        num_tokens = len(token_ids)
        embeddings = self.decoder.embed(self.backend, token_ids).x
        hidden = self.head.forward(self.backend, embeddings, self._previous[:num_tokens], batch, self.cache)
        logits = self.backend.linear(hidden, self.lm_head_weight, out=self._logits_buffer[:num_tokens])
        return MtpOutput(hidden, self.backend.log_softmax(logits, out=logits))


def _copy_rows(source: Tensor, source_rows: Sequence[int], target: Tensor, target_rows: Sequence[int]) -> None:
    if len(source_rows) == 1:  # one sequence's steps are so short that indexing by a tensor would slow them
        target[target_rows[0]] = source[source_rows[0]]
        return
    indices = torch.tensor([source_rows, target_rows], dtype=torch.int64).to(source.device, non_blocking=True)
    target[indices[1]] = source[indices[0]]
