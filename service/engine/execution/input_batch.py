"""The persistent batch: a step's input tensors, which stay on the device and keep their addresses.

Each running sequence has a row, at its `req_index`, with its page table, mask and sampling options. A step uploads
only what has changed, in one copy, and `Backend.lay_out` expands the rows into the batch that attention reads.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from itertools import accumulate
from operator import add
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from latentserve.kernels.backend import Backend
from latentserve.kernels.batch import Batch, Chunk, build_bias, table_width
from latentserve.kernels.masks import Mask
from latentserve.kernels.operands import Places, Samplers, Seats
from latentserve.kernels.state_indices import no_state_indices
from latentserve.model.spec import ModelSpec
from latentserve.service.engine.execution.buckets import Bucket, decode_bucket, prompt_buckets
from latentserve.service.engine.execution.plan import SAMPLE_COLUMNS, StepPlan
from latentserve.service.engine.request import SAMPLING_OPTIONS

TensorSpecs: TypeAlias = dict[str, tuple[torch.dtype, tuple[int, ...]]]  # by name, a dtype and a shape

HOST_DTYPES = {torch.int32: np.int32, torch.int64: np.int64, torch.float32: np.float32}
WORD_BYTES = 4
ALIGNMENT = 16  # words


@dataclass(frozen=True)
class StepLimits:
    """The most that one step holds."""

    max_num_seqs: int
    max_num_tokens: int
    max_model_len: int
    max_num_logits: int  # rows of logits at once, so that memory does not grow with tokens times vocabulary
    page_size: int

    @property
    def max_pages_per_seq(self) -> int:
        return -(-self.max_model_len // self.page_size)

    @property
    def prompt_buckets(self) -> list[Bucket]:
        return prompt_buckets(self.max_num_tokens, self.max_num_seqs, self.max_pages_per_seq)


class StepInputs(NamedTuple):
    """What the forward pass and the sampler read in one step. The next step overwrites these tensors."""

    token_ids: Tensor
    batch: Batch
    logits_indices: Tensor  # for each sample, the batch's row that predicts it
    samples: Places
    max_num_top_logprobs: int
    records_lm_head: bool  # whether every row is sampled, so that the step's recording can go on to the logits

    def copied(self) -> "StepInputs":
        samples = Places(**{name: tensor.clone() for name, tensor in vars(self.samples).items()})
        return self._replace(
            token_ids=self.token_ids.clone(),
            batch=self.batch.copied(),
            logits_indices=self.logits_indices.clone(),
            samples=samples,
        )


class InputBatch:
    """Holds the persistent batch on the device, and turns each `StepPlan` into `StepInputs`."""

    def __init__(self, backend: Backend, spec: ModelSpec, limits: StepLimits, has_window_pages: bool) -> None:
        """With `has_window_pages`, sliding-window layers have a page table of their own."""
        self.backend = backend
        self.limits = limits
        self.has_window_pages = has_window_pages
        self.recurrent = spec.recurrent
        self.prompt_buckets: list[Bucket] = []  # the runner lists them, if its model's prompts can be recorded
        self.buffers = DeviceBuffers(_tensor_specs(spec, limits), backend.device)
        self.request_rows: Seats = self.buffers.bundle(Seats)
        self.sampling_rows: Samplers = self.buffers.bundle(Samplers)
        self.samples: Places = self.buffers.bundle(Places)

        # `Backend.lay_out` fills these on the device.
        num_tables = 2 if has_window_pages else 1
        num_entries = _max_page_table_entries(limits)
        self.page_tables = [
            torch.zeros(num_entries, dtype=torch.int32, device=backend.device) for _ in range(num_tables)
        ]
        self.slots = [backend.empty(limits.max_num_tokens, dtype=torch.int64) for _ in range(num_tables)]
        self.visible_rows = {window: backend.empty(_max_keys(limits), 2, dtype=torch.int32) for window in spec.windows}

    @staticmethod
    def size_in_bytes(spec: ModelSpec, limits: StepLimits) -> int:
        """Return a bound on the memory that an input batch takes."""
        num_words = sum(_num_words(*tensor) for tensor in _tensor_specs(spec, limits).values())
        num_words += 2 * _max_page_table_entries(limits)
        num_words += 2 * _max_keys(limits) * len(spec.windows)
        return WORD_BYTES * num_words

    def prepare(
        self, plan: StepPlan, lora_indices: Sequence[int] = (), *, may_pad: bool = True, for_mtp: bool = False
    ) -> StepInputs:
        """Upload a plan. `lora_indices` has each sequence's place in the LoRA banks, if any sequence has an adapter.

        A plan `for_mtp` lists no samples, as the MTP head takes the argmax of every row.
        """
        self._write_rows(plan)
        max_num_top_logprobs = self._write_samples(plan)
        num_tokens = len(plan.token_ids)
        samples_every_token = for_mtp or len(plan.samples) == num_tokens
        logits_fit = num_tokens <= self.limits.max_num_logits
        has_all_logits = samples_every_token and logits_fit
        may_pad = may_pad and not (plan.dense_masks or plan.image_rows)
        records_lm_head = may_pad and has_all_logits
        max_kv_len = max(map(add, plan.num_computed_tokens, plan.num_scheduled_tokens))
        num_pages = -(-max_kv_len // self.limits.page_size)
        bucket = self._bucket_for(num_tokens, num_pages, has_all_logits) if may_pad and self.backend.graphs else None
        if bucket:
            token_ids, batch = self._write_batch(plan, bucket.padding(num_tokens, len(plan.req_indices)), bucket.pages)
        else:
            token_ids, batch = self._write_batch(plan, [], table_width(num_pages))
        if lora_indices:
            num_padding_tokens = len(token_ids) - num_tokens
            per_token = np.repeat([*lora_indices, 0], [*plan.num_scheduled_tokens, num_padding_tokens])
            self.buffers.write("lora_indices", per_token)
            batch = replace(batch, adapters=self.buffers.tensors["lora_indices"][: len(token_ids)])
        self.buffers.flush()
        if self.backend.graphs:  # no graph may be captured while requests run
            self._lay_out(token_ids, batch)
        else:
            self.backend.step(self._lay_out, token_ids, batch)
        if plan.dense_masks:
            chunks = [
                Chunk(q_len, kv_len, (), plan.dense_masks.get(index, Mask()))
                for index, (q_len, kv_len) in enumerate(zip(batch.q_lens, batch.kv_lens, strict=True))
            ]
            batch = replace(batch, bias=build_bias(self.backend, chunks))
        logits_indices = self.buffers.tensors["row"][: len(plan.samples)]
        batch = replace(batch, bucketed=records_lm_head or bucket is not None)
        return StepInputs(token_ids, batch, logits_indices, self.samples, max_num_top_logprobs, records_lm_head)

    def dummy_step(self, bucket: Bucket, *, with_lora: bool) -> tuple[Tensor, Batch]:
        """Return the token ids and the batch of a step that is all padding, from which to capture a CUDA graph."""
        plan = StepPlan()
        token_ids, batch = self._write_batch(plan, bucket.padding(0, 0), bucket.pages)
        self.buffers.flush()
        adapters = self.buffers.tensors["lora_indices"][: bucket.tokens] if with_lora else None
        # The batch's own `visible_rows` are empty, and an empty tensor has no address for a graph to keep.
        return token_ids, replace(batch, visible_rows=self.visible_rows, adapters=adapters, bucketed=True)

    def set_state_indices(self, state_indices: list[list[int]]) -> None:
        """Replace the state indices of the step that was last prepared."""
        self.buffers.write("state_indices", state_indices)
        self.buffers.flush()

    def _bucket_for(self, num_tokens: int, num_pages: int, has_all_logits: bool) -> Bucket | None:
        if has_all_logits:
            return decode_bucket(num_tokens, num_pages, self.limits.max_pages_per_seq)
        return min((bucket for bucket in self.prompt_buckets if bucket.tokens >= num_tokens), default=None)

    def _write_rows(self, plan: StepPlan) -> None:
        for write in plan.writes:
            self.buffers.write(*write)
        for req_index, biases in plan.logit_biases.items():
            self.buffers.scatter("bias", list(biases.values()), req_index, list(biases))

    def _write_samples(self, plan: StepPlan) -> int:
        """Write what the sampler is to do. Returns the most top logprobs that any sample wants."""
        if not plan.samples:
            return 0
        for row, bitmask in enumerate(plan.grammar_bitmasks):
            self.buffers.write("allowed", bitmask, row)
        columns = dict(zip(SAMPLE_COLUMNS, zip(*plan.samples, strict=True), strict=True))
        for name, values in columns.items():
            self.buffers.write(name, values)
        self.buffers.write("point", plan.draws)
        return max(columns["alternatives"])

    def _write_batch(self, plan: StepPlan, padding: list[int], width: int) -> tuple[Tensor, Batch]:
        """Write a batch whose page table has this width. `padding` has the token counts of sequences with no keys."""
        zeros = [0] * len(padding)
        q_lens = (*plan.num_scheduled_tokens, *padding)
        kv_lens = (*map(add, plan.num_computed_tokens, plan.num_scheduled_tokens), *zeros)
        cu_seqlens_q = [0, *accumulate(q_lens)]
        cu_seqlens_k = [0, *accumulate(kv_lens)]
        num_seqs = len(q_lens)
        num_tokens = cu_seqlens_q[-1]

        # A token's index in its sequence is its row in the batch plus its sequence's offset. Padding's is negative.
        offsets = np.subtract(kv_lens, cu_seqlens_q[1:])
        token_indices = np.arange(num_tokens) + np.repeat(offsets, q_lens)
        positions = token_indices.clip(min=0).repeat(3).reshape(-1, 3)  # one for each axis of M-RoPE
        for index, given in plan.positions.items():
            positions[cu_seqlens_q[index] : cu_seqlens_q[index + 1]] = np.reshape(given, (q_lens[index], -1))

        write = self.buffers.write
        write("token_ids", plan.token_ids + [0] * sum(padding))
        write("positions", positions)
        write("req_indices", plan.req_indices + zeros)
        write("cu_seqlens_q", cu_seqlens_q)
        write("cu_seqlens_k", cu_seqlens_k)
        if self.recurrent:
            write("state_indices", plan.state_indices + no_state_indices(sum(padding)))

        tensors = self.buffers.tensors
        page_tables = [table[: num_seqs * width].view(num_seqs, width) for table in self.page_tables]
        return tensors["token_ids"][:num_tokens], Batch(
            q_lens=q_lens,
            kv_lens=kv_lens,
            page_size=self.limits.page_size,
            cu_seqlens_q=tensors["cu_seqlens_q"][: num_seqs + 1],
            cu_seqlens_k=tensors["cu_seqlens_k"][: num_seqs + 1],
            page_table=page_tables[0],
            slots=self.slots[0][:num_tokens],
            positions=tensors["positions"][:num_tokens],
            visible_rows={window: rows[: cu_seqlens_k[-1]] for window, rows in self.visible_rows.items()},
            bias=None,
            window_table=page_tables[1] if self.has_window_pages else None,
            window_slots=self.slots[1][:num_tokens] if self.has_window_pages else None,
            moves=tensors["state_indices"][:num_tokens] if self.recurrent else None,
        )

    def _lay_out(self, _: Tensor, batch: Batch) -> None:
        """Fill the batch's page tables, slots and masks from the requests' rows, on the device."""
        req_indices = self.buffers.tensors["req_indices"][: len(batch.q_lens)]
        if not self.has_window_pages and len(batch.visible_rows) == 1:
            self.backend.lay_out(self.request_rows, req_indices, batch)
            return
        tensors = self.buffers.tensors
        for window, visible_rows in batch.visible_rows.items():
            pages = tensors["window_pages" if window and self.has_window_pages else "pages"]
            # Gemma 4's images are bidirectional in its sliding-window layers alone.
            mask_length = tensors["mask_length" if window else "full_attention_mask_length"]
            window_batch = replace(batch.for_window(window), visible_rows={window: visible_rows})
            self.backend.lay_out(
                replace(self.request_rows, pages=pages, mask_length=mask_length), req_indices, window_batch
            )


class DeviceBuffers:
    """Named tensors in one block of device memory. Writes are staged on the host, and `flush` uploads them together.

    A word is four bytes. All values are zero at first. Between two flushes, none may be written twice.
    """

    def __init__(self, specs: TensorSpecs, device: torch.device) -> None:
        sizes = [_num_words(dtype, shape) for dtype, shape in specs.values()]
        *starts, total = accumulate((size + -size % ALIGNMENT for size in sizes), initial=0)
        if device.type == "cpu":  # numpy's zeros take no memory until they are written, and most of these never are
            self._words = torch.from_numpy(np.zeros(total, np.int32))
        else:
            self._words = torch.zeros(total, dtype=torch.int32, device=device)
        self.tensors: dict[str, Tensor] = {}
        self._placements: dict[str, tuple[int, int, type]] = {}  # the first word, the words in a row, the host's dtype
        for (name, (dtype, shape)), start, size in zip(specs.items(), starts, sizes, strict=True):
            self.tensors[name] = self._words[start : start + size].view(dtype).view(shape)
            self._placements[name] = (start, size // shape[0], HOST_DTYPES[dtype])
        self._staged_indices: list[NDArray[np.int64]] = []
        self._staged_values: list[NDArray[np.int32]] = []

    def bundle(self, operand: Any) -> Any:
        """Build a kernel's operand, which is a dataclass, from the tensors that have its fields' names."""
        return operand(**{field.name: self.tensors[field.name] for field in fields(operand)})

    def write(self, name: str, values: ArrayLike, row: int = 0, offset: int = 0) -> None:
        """Stage a run of values, which starts `offset` words into a row of a tensor."""
        start, row_words, dtype = self._placements[name]
        words = np.ascontiguousarray(values, dtype).ravel().view(np.int32)
        first = start + row * row_words + offset
        self._staged_indices.append(np.arange(first, first + len(words)))
        self._staged_values.append(words)

    def scatter(self, name: str, values: ArrayLike, row: int, columns: ArrayLike) -> None:
        """Stage values of one word each, for any columns of a row."""
        start, row_words, dtype = self._placements[name]
        self._staged_indices.append(start + row * row_words + np.asarray(columns, np.int64))
        self._staged_values.append(np.asarray(values, dtype).view(np.int32))

    def flush(self) -> None:
        staged = torch.from_numpy(np.concatenate(self._staged_indices + self._staged_values).reshape(2, -1))
        indices, values = staged.to(self._words.device, non_blocking=True)
        self._words[indices] = values.int()
        self._staged_indices = []
        self._staged_values = []


def _tensor_specs(spec: ModelSpec, limits: StepLimits) -> TensorSpecs:
    """Describe every tensor that a plan writes. Those of `Seats`, `Samplers` and `Places` have their fields' names."""
    num_seqs = limits.max_num_seqs
    num_tokens = limits.max_num_tokens
    specs: TensorSpecs = {}

    # A row for each `req_index`
    for name, option in SAMPLING_OPTIONS.items():
        specs[name] = (torch.int32 if option.is_integer else torch.float32, (num_seqs,))
    for name in ("read_only", "window", "sinks", "mask_length", "prompt_length", "penalised", "biased"):
        specs[name] = (torch.int32, (num_seqs,))
    specs["full_attention_mask_length"] = (torch.int32, (num_seqs,))
    for name in ("pages", "window_pages"):
        specs[name] = (torch.int32, (num_seqs, limits.max_pages_per_seq))
    specs["mask_rows"] = (torch.int32, (num_seqs, limits.max_model_len, 2))
    specs["history"] = (torch.int32, (num_seqs, limits.max_model_len))
    specs["bias"] = (torch.float32, (num_seqs, spec.vocab_size))

    # An entry for each of a step's sequences. A bucket has up to one more than the rows of logits, and cumulative
    # lengths need yet another entry.
    for name in ("req_indices", "cu_seqlens_q", "cu_seqlens_k"):
        specs[name] = (torch.int32, (limits.max_num_logits + 2,))

    # An entry for each of a step's tokens or samples
    for name in ("token_ids", "lora_indices", *SAMPLE_COLUMNS):
        specs[name] = (torch.int32, (num_tokens,))
    for name in ("positions", "state_indices"):
        specs[name] = (torch.int32, (num_tokens, 3))
    specs["point"] = (torch.int64, (num_tokens,))
    specs["allowed"] = (torch.int32, (limits.max_num_logits, -(-spec.vocab_size // 32)))
    return specs


def _max_page_table_entries(limits: StepLimits) -> int:
    return (limits.max_num_logits + 1) * table_width(limits.max_pages_per_seq)


def _max_keys(limits: StepLimits) -> int:
    return limits.max_num_seqs * limits.max_model_len


def _num_words(dtype: torch.dtype, shape: tuple[int, ...]) -> int:
    return math.prod(shape) * dtype.itemsize // WORD_BYTES
