"""The model runner: it takes a plan through the model, or through one pipeline stage's layers, and samples."""

from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from latentserve.kernels.batch import Batch
from latentserve.kernels.low_rank import Bank, Factors
from latentserve.kernels.operands import SILU, Norm
from latentserve.model.decoder import Decoder
from latentserve.model.errors import ModelError
from latentserve.model.layers.embedding import ImageEmbeddings
from latentserve.model.layers.kv_cache import MAX_REPLAY_TOKENS, CacheSize, KVCache, state_bytes, token_bytes
from latentserve.model.layers.layerwise import run_layerwise, split_batch
from latentserve.model.layers.residual import HiddenStates
from latentserve.model.lora.adapter import LoRAAdapter, with_adapters
from latentserve.model.vision.spec import VisionSpec
from latentserve.service.engine.execution.buckets import decode_buckets
from latentserve.service.engine.execution.input_batch import InputBatch, StepInputs, StepLimits
from latentserve.service.engine.execution.mtp_runner import MtpRunner
from latentserve.service.engine.execution.plan import StepPlan
from latentserve.service.engine.execution.readout import Logits, Readout, RunnerOutput, by_sequence, lm_head, to_tokens

LAYERWISE_PIECE = 32  # times `Backend.free_rows`: enough tokens in a piece to amortise reading a layer's weights


@dataclass(frozen=True, eq=False)
class ForwardPasses:
    """The functions that a backend records, as CUDA graphs or as lists of launches.

    A recording lasts as long as this object does, so switching weights needs only a new `ForwardPasses`.
    """

    decoder: Decoder
    cache: KVCache
    logits_buffer: Tensor  # [2, rows, vocabulary] logits and logprobs. All graphs share it, to save memory.
    hidden_buffers: list[Tensor | None]  # on a later pipeline stage, where the arriving hidden states are copied
    mtp: MtpRunner | None
    input_batch: InputBatch

    def to_hidden_states(self, token_ids: Tensor, batch: Batch) -> HiddenStates:
        arrived: list[Any] = [None if buffer is None else buffer[: len(token_ids)] for buffer in self.hidden_buffers]
        return self.run_layers(token_ids, batch, HiddenStates(*arrived) if arrived else None)

    def run_layers(self, token_ids: Tensor, batch: Batch, hidden: HiddenStates | None) -> HiddenStates:
        """Run this stage's layers, from `hidden` or else from the tokens' own embeddings."""
        hidden = self.decoder.forward(token_ids, batch, self.cache, hidden)
        if self.mtp:
            self.mtp.keep_hidden_states(self.decoder, hidden.x)
        return hidden

    def to_logits(self, token_ids: Tensor, batch: Batch) -> Logits:
        return lm_head(self.decoder, self.to_hidden_states(token_ids, batch).x, batch.adapters, self.logits_buffer)

    def to_tokens(self, token_ids: Tensor, batch: Batch) -> Tensor:
        """Go on to sample every row, with no top logprobs. On a CPU this saves the sampler's call from Python."""
        logits = self.to_logits(token_ids, batch)
        samples = self.input_batch.samples.part(slice(len(token_ids)))
        return self.decoder.backend.sample(logits.values, logits.logprobs, self.input_batch.sampling_rows, samples, 0)

    def recurrences_only(self, _: Tensor, batch: Batch) -> None:
        for layer, cache in zip(self.decoder.layers, self.cache, strict=True):
            layer.replay_recurrence(self.decoder.ops_for(batch.adapters), batch, cache)

    def readout(self, plan: StepPlan, inputs: StepInputs) -> Readout:
        return Readout(self.decoder, self.logits_buffer, self.input_batch, plan, inputs)


class LoRABatch(NamedTuple):
    """The LoRA adapters that can share a step, and the passes that apply them."""

    passes: ForwardPasses
    bank_indices: dict[int, int]  # by an adapter's id


class ModelRunner:
    """Owns the KV cache's tensors and the input batch. It is given `StepPlan`s, and never a `Sequence`."""

    def __init__(
        self,
        decoder: Decoder,
        pages: CacheSize,
        limits: StepLimits,
        adapters: dict[int, LoRAAdapter] | None = None,
        vision: VisionSpec | None = None,
    ) -> None:
        """`adapters` are the loaded LoRA adapters by id. Another thread may add to them."""
        self.backend = decoder.backend
        self.pages = pages
        self.limits = limits
        self.adapters = {} if adapters is None else adapters
        self._vision = vision
        self._hidden_buffers: list[Tensor | None] = []
        self._captures_graphs = False
        self._lora_batches: dict[Decoder, LoRABatch] = {}
        self._layerwise_prefills: dict[int, LayerwisePrefill] = {}  # by `req_index`
        self._last_step: tuple[ForwardPasses, StepInputs] | None = None

        num_logits = limits.max_num_logits if decoder.part.has_lm_head else 0
        cache_size = f"{_cache_bytes(decoder, pages, limits.page_size) / 1e9:.1f} GB of cache"
        with torch.inference_mode(False):  # steps write to these tensors, in whatever mode they run
            with _allocating("the largest step", "--max-num-seqs, --max-num-batched-tokens or --max-model-len"):
                self._logits_buffer = self.backend.empty(2, num_logits, decoder.spec.vocab_size)
                self.input_batch = InputBatch(self.backend, decoder.spec, limits, bool(pages.windowed))
            with _allocating(cache_size, "--kv-cache-tokens"):
                self._allocate_cache(decoder)

    @property
    def mtp(self) -> MtpRunner | None:
        """The runner of the served weights' MTP head, if they have one."""
        return self.passes.mtp

    @property
    def last_inputs(self) -> StepInputs:
        """The inputs of the step or the layerwise prefill that last finished."""
        assert self._last_step
        return self._last_step[1]

    def use(self, decoder: Decoder) -> None:
        """Run other weights from now on. They get a new cache, as a converted model's is laid out differently."""
        self._last_step = None
        self.forget_lora_batches()
        del self.cache, self.passes  # free the old cache first, as there may be no room for both
        self._allocate_cache(decoder)
        if self._captures_graphs and self.backend.graphs:
            self._capture(self.passes)

    def execute(self, plan: StepPlan, hidden_states: HiddenStates | None = None) -> RunnerOutput | HiddenStates:
        """Run one step. Each pipeline stage but the first takes hidden states, and each but the last returns them."""
        passes, inputs = self._prepare(plan)
        self._last_step = (passes, inputs)
        if hidden_states and not plan.image_rows:
            self._copy_to_buffers(hidden_states)
        is_last_stage = passes.decoder.part.has_lm_head
        forward: Callable[[Tensor, Batch], Any] = passes.to_hidden_states
        if inputs.records_lm_head and is_last_stage:
            # A CUDA graph's rows include padding, which must not be sampled.
            records_sampler = not (self.backend.graphs or inputs.max_num_top_logprobs or plan.needs_readout)
            forward = passes.to_tokens if records_sampler else passes.to_logits
        output: Any
        if plan.image_rows:  # the embedding override is a torch copy, which cannot be recorded
            hidden_states = hidden_states or self._embed_with_images(passes, inputs, plan)
            output = passes.run_layers(inputs.token_ids, inputs.batch, hidden_states)
        elif passes.decoder.expands_prompts and inputs.batch.query_capacity > 1:
            output = forward(inputs.token_ids, inputs.batch)  # expanded prefill's torch gather cannot be recorded
        else:
            output = self.backend.step(forward, inputs.token_ids, inputs.batch)

        if not (is_last_stage and (plan.samples or plan.output_rows)):
            self.backend.synchronize()  # so that the step is timed, and its inputs are free to change
            return RunnerOutput(by_sequence([], plan), {}) if is_last_stage else output
        if isinstance(output, Tensor):
            return RunnerOutput(by_sequence(to_tokens(output), plan), {})
        return passes.readout(plan, inputs).read(output.x, output if isinstance(output, Logits) else None)

    def advance_states(self, state_indices: list[list[int]]) -> None:
        """Run only the recurrences over the last step's tokens again, with these state indices."""
        assert self._last_step
        passes, inputs = self._last_step
        self.input_batch.set_state_indices(state_indices)
        self.backend.step(passes.recurrences_only, inputs.token_ids, inputs.batch)

    def prepare_mtp_step(self, plan: StepPlan) -> StepInputs:
        """Upload a plan for the MTP head. It overwrites the last step's inputs."""
        return self._prepare(plan, for_mtp=True)[1]

    def _allocate_cache(self, decoder: Decoder) -> None:
        decoder.ropes.fill_up_to(self.limits.max_model_len)
        self.input_batch.prompt_buckets = [] if decoder.expands_prompts else self.limits.prompt_buckets
        self.cache = decoder.new_cache(self.pages.full, self.limits.page_size, self.pages.windowed, self.pages.states)
        mtp = MtpRunner(decoder, self.pages.full, self.limits, self._logits_buffer[0]) if decoder.mtp_head else None
        self.passes = ForwardPasses(
            decoder, self.cache, self._logits_buffer, self._hidden_buffers, mtp, self.input_batch
        )

    def _prepare(
        self, plan: StepPlan, *, may_pad: bool = True, for_mtp: bool = False
    ) -> tuple[ForwardPasses, StepInputs]:
        passes, lora_indices = self._passes_for(plan.lora_ids)
        for positions in plan.positions.values():
            passes.decoder.ropes.fill_up_to(int(positions.max()) + 1)
        return passes, self.input_batch.prepare(plan, lora_indices, may_pad=may_pad, for_mtp=for_mtp)

    def _embed_with_images(self, passes: ForwardPasses, inputs: StepInputs, plan: StepPlan) -> HiddenStates:
        assert self._vision
        decoder = passes.decoder
        rows = torch.tensor(plan.image_rows, device=self.backend.device)
        images = ImageEmbeddings(rows, torch.cat(plan.image_embeddings), self._vision.pad_token_id)
        return decoder.embed(decoder.ops_for(inputs.batch.adapters), inputs.token_ids, images)

    def _copy_to_buffers(self, hidden_states: HiddenStates) -> None:
        """Copy arriving hidden states into static buffers, as a recording reads its inputs from fixed addresses."""
        if not self._hidden_buffers:
            self._hidden_buffers += [self._buffer_like(tensor) for tensor in hidden_states]
        for buffer, tensor in zip(self._hidden_buffers, hidden_states, strict=True):
            if buffer is not None and tensor is not None:
                buffer[: len(tensor)] = tensor

    def _buffer_like(self, tensor: Tensor | None) -> Tensor | None:
        if tensor is None:
            return None
        return self.backend.empty(self.limits.max_num_tokens, *tensor.shape[1:], dtype=tensor.dtype)

    # Layerwise prefill

    def start_layerwise_prefill(self, plan: StepPlan) -> None:
        """Begin a layerwise prefill. The plan must have exactly one sequence."""
        (req_index,) = plan.req_indices
        passes, inputs = self._prepare(plan, may_pad=False)
        embedded = self._embed_with_images(passes, inputs, plan) if plan.image_embeddings else None
        self._layerwise_prefills[req_index] = LayerwisePrefill(passes, plan, inputs.copied(), embedded)

    def advance_layerwise_prefill(
        self, req_index: int, budget: int, hidden_states: HiddenStates | None = None
    ) -> RunnerOutput | HiddenStates | None:
        prefill = self._layerwise_prefills[req_index]
        result = prefill.advance(budget, hidden_states)
        if result is not None:
            self._last_step = (prefill.passes, prefill.inputs)
        return result

    def end_layerwise_prefill(self, req_index: int) -> None:
        del self._layerwise_prefills[req_index]

    # CUDA graphs

    def capture_graphs(self) -> None:
        """Capture a graph for every bucket, now and whenever the weights change, so that no request waits for one."""
        self._captures_graphs = True
        self._capture(self.passes)
        for passes in {self._passes_for([lora_id])[0] for lora_id in self.adapters.copy()}:
            self._capture(passes)

    def _capture(self, passes: ForwardPasses) -> None:
        for_decode = decode_buckets(self.limits.max_num_logits, self.limits.max_pages_per_seq)
        for bucket in self.input_batch.prompt_buckets + for_decode:
            records_lm_head = passes.decoder.part.has_lm_head and not bucket.is_prompt
            forward = passes.to_logits if records_lm_head else passes.to_hidden_states
            token_ids, batch = self.input_batch.dummy_step(bucket, with_lora=passes is not self.passes)
            self.backend.capture(forward, token_ids, batch)
            if passes.decoder.spec.recurrent and bucket.tokens <= MAX_REPLAY_TOKENS:
                self.backend.capture(passes.recurrences_only, token_ids, batch)
            if passes.mtp and passes is self.passes:
                passes.mtp.capture(token_ids, batch, predicts=records_lm_head)

    # LoRA

    def forget_lora_batches(self) -> None:
        """Drop the banks and recordings that hold adapters, so that those which were unloaded are freed."""
        self._lora_batches = {}

    def warm_up_lora(self) -> None:
        """Compile the LoRA kernels, so that the first adapter to be loaded holds up no stream."""
        backend = self.backend
        x = torch.ones(1, 4, device=backend.device)
        indices = torch.zeros(1, dtype=torch.int32, device=backend.device)
        bank = Bank.of([Factors.of(x[None], x.T[None], backend)])
        for inputs in (backend.norm(x, Norm(x[0], 1.0)), indices):  # a GEMM's activations, and an embedding's token ids
            backend.low_rank(inputs, bank, indices, backend.gate(x, x, SILU))

    def _passes_for(self, lora_ids: list[int]) -> tuple[ForwardPasses, list[int]]:
        """Return the forward passes for sequences with these LoRA ids, and each sequence's index in the banks.

        The id 0 means no adapter. If no sequence has an adapter, there are no indices.
        """
        used_ids = set(lora_ids) - {0}
        if not used_ids:
            return self.passes, []
        base = self.adapters[min(used_ids)].decoder
        lora_batch = self._lora_batches.get(base)
        if lora_batch is None or not used_ids <= lora_batch.bank_indices.keys():
            sharing = {lora_id: adapter for lora_id, adapter in self.adapters.copy().items() if adapter.decoder is base}
            passes = replace(self.passes, decoder=with_adapters(list(sharing.values())))
            bank_indices = {lora_id: index for index, lora_id in enumerate([0, *sharing])}
            lora_batch = self._lora_batches[base] = LoRABatch(passes, bank_indices)
        return lora_batch.passes, [lora_batch.bank_indices[lora_id] for lora_id in lora_ids]


class LayerwisePrefill:
    """Prefill for a span that cannot be chunked, as its tokens see later ones, and that is past a step's budget.

    It goes through the model a layer at a time, in pieces, and other requests' steps run between the pieces.
    """

    def __init__(
        self, passes: ForwardPasses, plan: StepPlan, inputs: StepInputs, embedded: HiddenStates | None
    ) -> None:
        """`embedded` are the first layer's inputs, if they are not simply the tokens' embeddings."""
        self.passes = passes
        self.inputs = inputs
        self._start = partial(_prefill_in_pieces, passes, plan, inputs)
        self._pieces = self._start(embedded) if passes.decoder.part.has_embedding else None

    def advance(self, budget: float, hidden_states: HiddenStates | None) -> RunnerOutput | HiddenStates | None:
        """Do about as much work as `budget` prompt tokens take. Returns the result after the last piece, else None.

        A later pipeline stage does nothing until the `hidden_states` of the one before arrive.
        """
        if hidden_states:
            self._pieces = self._start(hidden_states)
        if self._pieces is None:
            return None
        try:
            budget -= next(self._pieces)
            while budget > 0:
                budget -= next(self._pieces)
        except StopIteration as finished:
            self._pieces = None
            return finished.value
        return None


def _prefill_in_pieces(
    passes: ForwardPasses, plan: StepPlan, inputs: StepInputs, arrived: HiddenStates | None
) -> Generator[float, None, RunnerOutput | HiddenStates]:
    """Run a layerwise prefill. After each piece it yields that piece's work, in tokens through the whole model."""
    decoder = passes.decoder
    pieces = []
    hidden_states = []
    for rows, batch in split_batch(inputs.batch, LAYERWISE_PIECE * decoder.backend.free_rows):
        ops = decoder.ops_for(batch.adapters)
        pieces.append((ops, batch))
        hidden_states.append(arrived.rows(rows) if arrived else decoder.embed(ops, inputs.token_ids[rows]))
    for num_rows in run_layerwise(zip(decoder.layers, passes.cache, strict=True), pieces, hidden_states):
        yield num_rows / len(decoder.spec.layers)
    output = HiddenStates.concat(hidden_states)
    if not decoder.part.has_lm_head:
        return output
    result = yield from passes.readout(plan, inputs).read_in_pieces(output.x)
    if passes.mtp:  # only now, as the steps that ran between the pieces kept their own
        passes.mtp.keep_hidden_states(decoder, output.x)
    return result


def _cache_bytes(decoder: Decoder, pages: CacheSize, page_size: int) -> int:
    layers = decoder.part.layers
    per_token = token_bytes(decoder.spec, decoder.backend, decoder.int8_cache, layers)
    attention = page_size * per_token.of(pages.full, pages.windowed or pages.full)
    return attention + pages.states * state_bytes(decoder.spec, layers)


@contextmanager
def _allocating(what: str, flags: str) -> Iterator[None]:
    """Turn a failure to allocate into advice on which flags to lower."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:  # torch has nothing narrower for the host's memory
        raise ModelError(f"There is no room for {what}. Lower {flags}.") from error
