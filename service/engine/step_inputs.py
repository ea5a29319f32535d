"""A plan, as the tensors of one step. They keep their addresses, and a step writes only a few words for each token."""

from dataclasses import dataclass, fields, replace
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from latentserve.kernels.batch import Batch, Chunk, build_bias, table_width
from latentserve.kernels.contract import Backend
from latentserve.kernels.operands import Places
from latentserve.model.config import ModelConfig
from latentserve.service.engine.ledger import Layout, Ledger, bytes_for
from latentserve.service.engine.scheduler import Plan
from latentserve.service.engine.seating import Seating, seat_layout
from latentserve.service.engine.sequence import Sequence

PER_PLACE = ("row", "seat", "length", "given", "alternatives", "grammar")


@dataclass(frozen=True)
class Limits:
    """The most that one step holds."""

    sequences: int
    tokens: int
    context: int
    rows: int  # of logits at once, so that memory does not grow with tokens times vocabulary
    page_size: int


class Step(NamedTuple):
    token_ids: Tensor
    batch: Batch
    wanted: dict[Sequence, int]  # how many of the places are each one's
    rows: Tensor  # [places] those tokens' rows in the batch
    places: Places
    most_alternatives: int


class StepInputs:
    def __init__(self, backend: Backend, config: ModelConfig, limits: Limits) -> None:
        self.backend, self.limits = backend, limits
        self.ledger = Ledger(_layout(backend, config, limits), backend.device)
        self.seating = Seating(self.ledger)
        # `Backend.lay_out` fills these on the device.
        pages, keys = _laid_out_sizes(backend, limits)
        self.page_table = torch.zeros(pages, dtype=torch.int32, device=backend.device)
        self.slots = backend.empty(limits.tokens, dtype=torch.int64)
        self.visible_rows = {window: backend.empty(keys, 2, dtype=torch.int32) for window in config.windows}

    @staticmethod
    def bytes_for(backend: Backend, config: ModelConfig, limits: Limits) -> int:
        pages, keys = _laid_out_sizes(backend, limits)
        return bytes_for(_layout(backend, config, limits)) + 4 * pages + 8 * keys * len(config.windows)

    def prepare(self, plan: Plan) -> Step:
        self.seating.update(plan)
        wanted, places, most = self._write_places(plan)
        has_bias = any(sequence.request.mask.dense is not None for sequence in plan)
        tokens = sum(plan.values())
        bucketed = places == tokens <= self.limits.rows and not has_bias
        token_ids, batch = self._write_batch(plan, _padding(self.backend, len(plan), tokens) if bucketed else [])
        self.ledger.flush()
        tensors = self.ledger.tensors
        self.backend.lay_out(self.seating.seats, tensors["seated"][: len(batch.q_lens)], batch)
        if has_bias:
            chunks = [Chunk(count, one.rows_cached + count, (), one.request.mask) for one, count in plan.items()]
            batch = replace(batch, bias=build_bias(self.backend, chunks))
        whole = Places(**{field.name: tensors[field.name] for field in fields(Places)})
        return Step(token_ids, replace(batch, bucketed=bucketed), wanted, tensors["row"][:places], whole, most)

    def _write_places(self, plan: Plan) -> tuple[dict[Sequence, int], int, int]:
        """The prompt tokens being scored, and the token after each sequence's end and after each of its guesses."""
        wanted, entries, points, end, grammars = {}, list[tuple[int, ...]](), [], 0, 0
        for sequence, count in plan.items():
            end, last, before = end + count, sequence.rows_cached + count, len(entries)
            if sequence.scoring:
                for length in range(len(sequence.prompt_scores) + 1, min(last + 1, len(sequence.request.prompt))):
                    scored = sequence.token_ids[length], sequence.scored_alternatives, -1
                    entries.append((end - 1 - last + length, sequence.seat, length, *scored))
                    points.append(0)
            for guessed, length in enumerate(range(len(sequence.token_ids), last + 1)):
                grammar = -1
                if sequence.matcher:
                    grammar, grammars = grammars, grammars + 1
                    allowed = sequence.allowed_after[guessed - 1] if guessed else sequence.matcher.allowed()
                    self.ledger.write("allowed", allowed, grammar)
                entries.append((end - 1 - last + length, sequence.seat, length, -1, sequence.alternatives, grammar))
                points.append(sequence.point(length))
            if len(entries) > before:
                wanted[sequence] = len(entries) - before
        if not entries:
            return wanted, 0, 0
        columns = dict(zip(PER_PLACE, zip(*entries, strict=True), strict=True))
        for name, values in (*columns.items(), ("point", points)):
            self.ledger.write(name, values)
        return wanted, len(entries), max(columns["alternatives"])

    def _write_batch(self, plan: Plan, padding: list[int]) -> tuple[Tensor, Batch]:
        """`padding` has the tokens of sequences with no keys, which fill the step to a bucket's shape."""
        token_ids, kv_lens, nothing = list[int](), [], [0] * len(padding)
        for sequence, count in plan.items():
            kv_lens.append(last := sequence.rows_cached + count)
            token_ids += sequence.token_ids[last - count : last] + sequence.guesses
        q_lens, kv_lens = (*plan.values(), *padding), kv_lens + nothing
        cu_seqlens_q, cu_seqlens_k = [0, *accumulate(q_lens)], [0, *accumulate(kv_lens)]
        sequences, tokens = len(q_lens), cu_seqlens_q[-1]
        places = np.arange(tokens) + np.repeat(np.subtract(kv_lens, cu_seqlens_q[1:]), q_lens)
        positions = places.clip(min=0).repeat(3).reshape(-1, 3)
        for index, sequence in enumerate(plan):
            if (given := sequence.positions(sequence.rows_cached, kv_lens[index])) is not None:
                positions[cu_seqlens_q[index] : cu_seqlens_q[index + 1]] = np.reshape(given, (q_lens[index], -1))
        write, tensors = self.ledger.write, self.ledger.tensors
        write("token_ids", token_ids + [0] * sum(padding))
        write("positions", positions)
        write("seated", [sequence.seat for sequence in plan] + nothing)
        write("cu_seqlens_q", cu_seqlens_q)
        write("cu_seqlens_k", cu_seqlens_k)
        width = table_width(-(-max(kv_lens) // self.limits.page_size))
        return tensors["token_ids"][:tokens], Batch(
            q_lens=q_lens,
            kv_lens=tuple(kv_lens),
            page_size=self.limits.page_size,
            cu_seqlens_q=tensors["cu_seqlens_q"][: sequences + 1],
            cu_seqlens_k=tensors["cu_seqlens_k"][: sequences + 1],
            page_table=self.page_table[: sequences * width].view(sequences, width),
            slots=self.slots[:tokens],
            positions=tensors["positions"][:tokens],
            visible_rows={window: rows[: cu_seqlens_k[-1]] for window, rows in self.visible_rows.items()},
            bias=None,
        )


def _padding(backend: Backend, sequences: int, tokens: int) -> list[int]:
    """A step of single tokens stays one. In any other, one more sequence takes all the spare tokens."""
    spare = backend.bucket(tokens) - tokens
    if tokens == sequences:
        return [1] * spare
    return [spare, *[0] * backend.bucket(sequences + 1)][: backend.bucket(sequences + bool(spare)) - sequences]


def _laid_out_sizes(backend: Backend, limits: Limits) -> tuple[int, int]:
    width = table_width(-(-limits.context // limits.page_size))
    return backend.bucket(limits.sequences + 1) * width, limits.sequences * limits.context


def _layout(backend: Backend, config: ModelConfig, limits: Limits) -> Layout:
    sequences = backend.bucket(limits.sequences + 1) + 1
    return seat_layout(limits.sequences, limits.context, limits.page_size, config.vocab_size) | {
        **dict.fromkeys(("seated", "cu_seqlens_q", "cu_seqlens_k"), (torch.int32, (sequences,))),
        **dict.fromkeys(("token_ids", *PER_PLACE), (torch.int32, (limits.tokens,))),
        "positions": (torch.int32, (limits.tokens, 3)),
        "point": (torch.int64, (limits.tokens,)),
        "allowed": (torch.int32, (limits.rows, -(-config.vocab_size // 32))),
    }
