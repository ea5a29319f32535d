"""A plan, as the tensors of one step. They keep their addresses, and a step writes only a few words for each token."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from itertools import accumulate
from operator import add
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from latentserve.kernels.backend import Backend
from latentserve.kernels.batch import Batch, Chunk, build_bias, table_width
from latentserve.kernels.masks import Mask
from latentserve.kernels.operands import Places, Samplers, Seats
from latentserve.kernels.state_indices import no_state_indices
from latentserve.model.spec import ModelSpec
from latentserve.service.engine.step.buckets import Bucket, bucket_for
from latentserve.service.engine.step.ledger import Layout, Ledger, bytes_for
from latentserve.service.engine.step.plan import PER_PLACE, Plan
from latentserve.service.engine.step.seating import seat_layout


@dataclass(frozen=True)
class Limits:
    """The most that one step holds."""

    sequences: int
    tokens: int
    context: int
    rows: int  # of logits at once, so that memory does not grow with tokens times vocabulary
    page_size: int

    @property
    def pages(self) -> int:
        """The most pages that one sequence has."""
        return -(-self.context // self.page_size)


class Step(NamedTuple):
    token_ids: Tensor
    batch: Batch
    rows: Tensor  # [places] their rows in the batch
    places: Places
    most_alternatives: int


class StepInputs:
    def __init__(self, backend: Backend, spec: ModelSpec, limits: Limits, windows_apart: bool) -> None:
        """With `windows_apart`, layers with a window have pages of their own."""
        self.backend, self.limits, self.windows_apart = backend, limits, windows_apart
        self.recurrent = spec.recurrent
        self.ledger = Ledger(_layout(spec, limits), backend.device)
        self.seats, self.samplers, self.places = map(self._bundle, (Seats, Samplers, Places))
        # `Backend.lay_out` fills these on the device.
        (pages, keys), tables = _laid_out_sizes(limits), range(1 + windows_apart)
        self.page_tables = [torch.zeros(pages, dtype=torch.int32, device=backend.device) for _ in tables]
        self.slots = [backend.empty(limits.tokens, dtype=torch.int64) for _ in tables]
        self.visible_rows = {window: backend.empty(keys, 2, dtype=torch.int32) for window in spec.windows}

    @staticmethod
    def bytes_for(spec: ModelSpec, limits: Limits) -> int:
        pages, keys = _laid_out_sizes(limits)
        return bytes_for(_layout(spec, limits)) + 8 * pages + 8 * keys * len(spec.windows)

    def prepare(self, plan: Plan, adapters: Sequence[int] = (), *, may_pad: bool = True) -> Step:
        """`adapters` are the sequences' places in the banks, if any has one."""
        most, places, tokens = self._write_seats_and_places(plan), len(plan.places), len(plan.token_ids)
        bucketed = may_pad and places == tokens <= self.limits.rows and not plan.dense_masks
        pages = -(-max(map(add, plan.starts, plan.counts)) // self.limits.page_size)
        if bucketed and self.backend.graphs:
            bucket = bucket_for(tokens, pages, self.limits.pages)
            token_ids, batch = self._write_batch(plan, _padding(plan, bucket), bucket.pages)
        else:
            token_ids, batch = self._write_batch(plan, [], table_width(pages))
        if adapters:
            self.ledger.write("adapters", np.repeat([*adapters, 0], [*plan.counts, len(token_ids) - tokens]))
            batch = replace(batch, adapters=self.ledger.tensors["adapters"][: len(token_ids)])
        self.ledger.flush()
        self._lay_out(batch)
        if plan.dense_masks:
            lengths = enumerate(zip(batch.q_lens, batch.kv_lens, strict=True))
            chunks = [Chunk(*own, (), plan.dense_masks.get(index, Mask())) for index, own in lengths]
            batch = replace(batch, bias=build_bias(self.backend, chunks))
        return Step(
            token_ids, replace(batch, bucketed=bucketed), self.ledger.tensors["row"][:places], self.places, most
        )

    def empty_step(self, bucket: Bucket, *, adapted: bool) -> tuple[Tensor, Batch]:
        """Return the token ids and the batch of a step that is all padding, from which to capture a bucket's graph."""
        plan = Plan([], [])
        token_ids, batch = self._write_batch(plan, _padding(plan, bucket), bucket.pages)
        self.ledger.flush()
        adapters = self.ledger.tensors["adapters"][: bucket.tokens] if adapted else None
        # The batch's own `visible_rows` are empty, and an empty tensor has no address for a graph to keep.
        return token_ids, replace(batch, visible_rows=self.visible_rows, adapters=adapters, bucketed=True)

    def move(self, moves: list[list[int]]) -> None:
        """Other moves for the step that was last prepared."""
        self.ledger.write("moves", moves)
        self.ledger.flush()

    def _bundle(self, kind: Any) -> Any:
        return kind(**{field.name: self.ledger.tensors[field.name] for field in fields(kind)})

    def _lay_out(self, batch: Batch) -> None:
        seated = self.ledger.tensors["seated"][: len(batch.q_lens)]
        if not self.windows_apart:
            self.backend.lay_out(self.seats, seated, batch)
            return
        for window, rows in batch.visible_rows.items():
            seats = replace(self.seats, pages=self.ledger.tensors["window_pages" if window else "pages"])
            self.backend.lay_out(seats, seated, replace(batch.for_window(window), visible_rows={window: rows}))

    def _write_seats_and_places(self, plan: Plan) -> int:
        """Returns the most alternatives that any place wants."""
        for write in plan.writes:
            self.ledger.write(*write)
        for seat, bias in plan.biases.items():
            self.ledger.scatter("bias", list(bias.values()), seat, list(bias))
        for row, allowed in enumerate(plan.allowed):
            self.ledger.write("allowed", allowed, row)
        if not plan.places:
            return 0
        columns = dict(zip(PER_PLACE, zip(*plan.places, strict=True), strict=True))
        for name, values in (*columns.items(), ("point", plan.points)):
            self.ledger.write(name, values)
        return max(columns["alternatives"])

    def _write_batch(self, plan: Plan, padding: list[int], width: int) -> tuple[Tensor, Batch]:
        """Write a batch whose page table has this width. `padding` has the token counts of sequences with no keys."""
        nothing = [0] * len(padding)
        q_lens, kv_lens = (*plan.counts, *padding), (*map(add, plan.starts, plan.counts), *nothing)
        cu_seqlens_q, cu_seqlens_k = [0, *accumulate(q_lens)], [0, *accumulate(kv_lens)]
        sequences, tokens = len(q_lens), cu_seqlens_q[-1]
        places = np.arange(tokens) + np.repeat(np.subtract(kv_lens, cu_seqlens_q[1:]), q_lens)
        positions = places.clip(min=0).repeat(3).reshape(-1, 3)
        for index, given in plan.positions.items():
            positions[cu_seqlens_q[index] : cu_seqlens_q[index + 1]] = np.reshape(given, (q_lens[index], -1))
        write, tensors = self.ledger.write, self.ledger.tensors
        write("token_ids", plan.token_ids + [0] * sum(padding))
        write("positions", positions)
        if self.recurrent:
            write("moves", plan.moves + no_state_indices(sum(padding)))
        write("seated", plan.seats + nothing)
        write("cu_seqlens_q", cu_seqlens_q)
        write("cu_seqlens_k", cu_seqlens_k)
        tables = [table[: sequences * width].view(sequences, width) for table in self.page_tables]
        return tensors["token_ids"][:tokens], Batch(
            q_lens=q_lens,
            kv_lens=kv_lens,
            page_size=self.limits.page_size,
            cu_seqlens_q=tensors["cu_seqlens_q"][: sequences + 1],
            cu_seqlens_k=tensors["cu_seqlens_k"][: sequences + 1],
            page_table=tables[0],
            slots=self.slots[0][:tokens],
            positions=tensors["positions"][:tokens],
            visible_rows={window: rows[: cu_seqlens_k[-1]] for window, rows in self.visible_rows.items()},
            bias=None,
            window_table=tables[1] if self.windows_apart else None,
            window_slots=self.slots[1][:tokens] if self.windows_apart else None,
            moves=tensors["moves"][:tokens] if self.recurrent else None,
        )


def _padding(plan: Plan, bucket: Bucket) -> list[int]:
    """Return the token counts of the sequences that fill a bucket: one for each spare token, and then empty ones."""
    tokens = len(plan.token_ids)
    return [1] * (bucket.tokens - tokens) + [0] * (tokens - len(plan.seats))


def _laid_out_sizes(limits: Limits) -> tuple[int, int]:
    """Return the most entries in a page table, and the most keys in a batch."""
    return limits.rows * table_width(limits.pages), limits.sequences * limits.context


def _layout(spec: ModelSpec, limits: Limits) -> Layout:
    sequences = limits.rows + 1  # a bucket has a sequence for each row, and the cumulative lengths one entry more
    return seat_layout(limits.sequences, limits.context, limits.page_size, spec.vocab_size) | {
        **dict.fromkeys(("seated", "cu_seqlens_q", "cu_seqlens_k"), (torch.int32, (sequences,))),
        **dict.fromkeys(("token_ids", "adapters", *PER_PLACE), (torch.int32, (limits.tokens,))),
        **dict.fromkeys(("positions", "moves"), (torch.int32, (limits.tokens, 3))),
        "point": (torch.int64, (limits.tokens,)),
        "allowed": (torch.int32, (limits.rows, -(-spec.vocab_size // 32))),
    }
