"""The engine: requests in, events out, one step at a time, on the caller's thread. `Engine.step` is the main loop."""

import math
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

from latentserve.model.chat.chat_format import ChatFormat, RenderedChat
from latentserve.model.chat.history import tag_images
from latentserve.model.chat.image_files import ImageError
from latentserve.model.chat.template import ChatError, Message
from latentserve.model.chat.tokenizer import Tokenizer
from latentserve.model.decoder import Decoder
from latentserve.model.encoders.spec import EncoderTask
from latentserve.model.errors import ModelError
from latentserve.model.layers.kv_cache import MAX_REPLAY_TOKENS
from latentserve.model.pipeline import SINGLE_PROCESS
from latentserve.model.vision.tower import VisionTower
from latentserve.service.engine import warmup
from latentserve.service.engine.embedder import Embedder
from latentserve.service.engine.errors import AnswerError, RequestError
from latentserve.service.engine.execution.plan import (
    StepPlan,
    StepPlanner,
    accepted_state_indices,
    predictions_by_sequence,
)
from latentserve.service.engine.execution.readout import Outputs
from latentserve.service.engine.fingerprint import Fingerprint
from latentserve.service.engine.images.cache import ImageKey
from latentserve.service.engine.images.encoder import ImageEncoder
from latentserve.service.engine.images.prompts import NO_TOWER, ImagePrompter, open_parts
from latentserve.service.engine.kv_cache.disk import DiskKVStore
from latentserve.service.engine.kv_cache.manager import KVCacheManager
from latentserve.service.engine.kv_cache.page_pool import PAGE_SIZE
from latentserve.service.engine.memory_plan import MemoryPlan, plan_memory
from latentserve.service.engine.options import EngineOptions
from latentserve.service.engine.output_processor import OutputProcessor
from latentserve.service.engine.pacing import PrefillPacer
from latentserve.service.engine.pipeline.executor import create_executor
from latentserve.service.engine.pipeline.stage import join_pipeline
from latentserve.service.engine.request import Completion, Event, Request
from latentserve.service.engine.scheduler import Scheduler
from latentserve.service.engine.sequence import NO_LORA, Predictions, Sequence, TokenCounts
from latentserve.service.engine.spec_decode.draft_model import DraftModelProposer
from latentserve.service.engine.spec_decode.mtp import MtpProposer
from latentserve.service.engine.spec_decode.speculator import Speculation, Speculator, StepCostModel
from latentserve.service.engine.validation import check_length, check_request
from latentserve.service.engine.weights.loading import backend_for, load_model
from latentserve.service.engine.weights.registry import DEFAULT_ADAPTER, WeightRegistry, WeightSet
from latentserve.service.engine.weights.switching import WeightSwitcher

LONE_TOWER_SECONDS = 0.05  # how long the vision tower runs between two looks at the queue, while no step has work


class Microbatch(NamedTuple):
    """A step in flight. Under pipeline parallelism there is one for each stage."""

    num_scheduled_tokens: TokenCounts
    epochs: list[int]  # each scheduled sequence's epoch when the step started
    speculation: Speculation
    plan: StepPlan


class Engine:
    """Generates text from one model. Its methods are not thread-safe, unless they say so."""

    def __init__(
        self,
        decoder: Decoder,
        tokenizer: Tokenizer | None,
        options: EngineOptions,
        sampling_defaults: Mapping[str, Any] | None = None,
        draft: Decoder | None = None,
        registry: WeightRegistry | None = None,
        memory: MemoryPlan | None = None,
    ) -> None:
        spec = decoder.spec
        registry = registry or WeightRegistry(decoder)
        draft_spec = draft.spec if draft else None
        has_mtp_head = decoder.mtp_head is not None
        memory = memory or plan_memory(spec, decoder.backend, options, draft_spec, with_mtp_head=has_mtp_head)
        self.decoder = decoder
        self.tokenizer = tokenizer
        self.options = options
        self.max_model_len = memory.limits.max_model_len
        self.sampling_defaults = dict(sampling_defaults or {})  # fields of `Sampling`, for a client that omits them
        self.end_tokens = spec.eos_token_ids
        if tokenizer and tokenizer.eos_token_id is not None:
            self.end_tokens |= {tokenizer.eos_token_id}
        self.encoders: dict[EncoderTask, Embedder] = {}
        self.close: Callable[[], object] = lambda: None  # ends any other pipeline stages, as dropping the engine does

        self.tower: VisionTower | None = registry.towers.get(decoder)
        vision = self.tower.spec if self.tower else None
        self.image_prompter = None
        if vision and tokenizer:
            self.image_prompter = ImagePrompter(vision, spec, tokenizer, options.enable_prefix_caching)

        self.executor = create_executor(registry, memory)
        self.planner = StepPlanner(memory.limits.max_num_seqs, spec.recurrent, vision)
        self._has_mtp_head = has_mtp_head  # at the start. New weights may lack one, and later ones have it again.
        self.draft_model = None
        if draft:
            self.draft_model = DraftModelProposer(draft, memory.pages.full, memory.limits, spec.vocab_size)
        self._fingerprint_of = partial(
            Fingerprint.of,
            tokenizer=tokenizer,
            options=options,
            sampling_defaults=self.sampling_defaults,
            end_tokens=self.end_tokens,
        )
        self.weights = WeightSwitcher(registry, self.executor, self._fingerprint_of)
        self.disk_store = None
        if options.prefix_cache_dir:
            folder = Path(options.prefix_cache_dir).expanduser()
            self.disk_store = DiskKVStore(folder, int(1e9 * options.prefix_cache_gb))
            self._bind_disk_store()

        self.outputs: dict[Request, OutputProcessor] = {}  # of the requests that have not finished
        self._refusals: list[Event] = []  # the error events of requests that `add` refused, for the next step
        self._in_flight = deque[Microbatch]()
        self._layerwise_started: dict[Sequence, tuple[int, int]] = {}  # the `req_index` and epoch of each
        self.reset()

    @classmethod
    def load(cls, model: str | None = None, **flags: Any) -> "Engine":
        """Load a model, by default the default one. The flags are the fields of `EngineOptions`."""
        options = EngineOptions(model, **flags)
        backend = backend_for(options)
        if options.node_rank:
            raise ModelError("A machine whose --node-rank is above 0 is only a stage. Run latentserve serve there.")
        with ExitStack() as stack:
            pipeline = stack.enter_context(join_pipeline(options, backend)) if options.stages > 1 else SINGLE_PROCESS
            registry, memory, tokenizer, sampling_defaults, draft, encoders = load_model(options, backend, pipeline)
            decoder = registry.checkpoints[registry.latest.checkpoint_id]
            engine = cls(decoder, tokenizer, options, sampling_defaults, draft, registry, memory)
            engine.encoders = encoders
            engine.close = weakref.finalize(engine, stack.pop_all().close)
        return engine

    @cached_property
    def chat_format(self) -> ChatFormat:
        assert self.tokenizer
        image_tokens = self.image_prompter.tokens if self.image_prompter else None
        return ChatFormat(self.tokenizer, self.options.tool_call_parser, self.options.reasoning_parser, image_tokens)

    @property
    def fingerprints(self) -> dict[str, Fingerprint]:
        """The fingerprint of each name that a request may give as its `adapter`."""
        return self.weights.fingerprints

    @property
    def fingerprint(self) -> Fingerprint:
        return self.fingerprints[DEFAULT_ADAPTER]

    @property
    def busy(self) -> bool:
        return bool(self.outputs or self._refusals)

    # Requests

    def chat_request(self, messages: list[Message], **fields: Any) -> Request:
        """Return the request that answers a chat. `fields` are other fields of `Request`.

        A message's content is a text, or a list of parts: `{"type": "text", "text": ...}`, and
        `{"type": "image", "image": ...}` with a Pillow image, a file's bytes or a `Path`.
        """
        if self.tokenizer is None:
            raise RequestError("messages", "messages needs a tokenizer, and the model has none. Use token ids.")
        try:
            return self.request_for(self.render_chat(list(map(open_parts, messages))), **fields)
        except ImageError as error:
            raise RequestError("messages", f"An image cannot be used. {error}") from error
        except ChatError as error:
            raise RequestError("messages", str(error)) from error

    def render_chat(self, messages: list[Message]) -> RenderedChat:
        """Render messages whose parts are texts and `ImageFile`s."""
        if not self.image_prompter and tag_images(messages)[1]:
            raise ImageError(NO_TOWER)
        return self.chat_format.render(messages, [])

    def request_for(self, chat: RenderedChat, **fields: Any) -> Request:
        """Return the request for a rendered chat. Its images are decoded here, once the prompt is known to fit."""
        prompter = self.image_prompter
        token_ids = self.chat_format.quoting.encode(prompter.expand(chat) if prompter else chat.text)
        fields.setdefault("new_text", True)
        request = Request(token_ids, **fields)
        if not (prompter and chat.images):
            return request
        check_length(len(token_ids), self.max_model_len, "messages")
        keys = [ImageKey(request.owner, request.cache_salt, file.digest) for file in chat.images]
        images = [(file.digest, prompter.patches(file, key)) for file, key in zip(chat.images, keys, strict=True)]
        return replace(request, **prompter.request_fields(token_ids, images, given=fields))

    def generate(self, requests: Iterable[Request]) -> list[Completion]:
        """Run requests together, to their ends."""
        requests = list(requests)
        completions = {request: Completion(request) for request in requests}
        for event in self.stream(requests):
            completions[event.request].add(event)
        return [completions[request] for request in requests]

    def stream(self, requests: Iterable[Request]) -> Iterator[Event]:
        """Run requests together, and yield their events as they come."""
        if self.outputs:
            raise RuntimeError("An earlier stream is still open. Finish it or close it first.")
        requests = list(dict.fromkeys(requests))
        for request in requests:
            self.check(request)
        try:
            for request in requests:
                self.add(request)
            while self.busy:
                yield from self.step()
        finally:
            for request in requests:
                self.remove(request)

    def check(self, request: Request) -> None:
        """Raise `RequestError` if a request cannot be served. Any thread may call this."""
        check_request(request, self.decoder.spec, self.max_model_len, has_tokenizer=self.tokenizer is not None)
        if request.images and not self.tower:
            raise RequestError("images", NO_TOWER)
        if request.adapter not in self.fingerprints:
            raise RequestError("adapter", f"No adapter is loaded as {request.adapter!r}.")

    def add(self, request: Request) -> None:
        """Queue a request that has passed `check`."""
        if request.adapter and not self.weights.offers(request.adapter):
            problem = f"The adapter {request.adapter!r} was unloaded before the request began."
            self._refusals.append(Event(request, finish_reason="error", error=problem, error_field="model"))
            return
        spec = self.decoder.spec
        max_length = self.max_model_len
        if request.positions is not None:
            num_positions_left = spec.max_positions - int(request.positions.max()) - 1
            max_length = min(max_length, len(request.prompt) + num_positions_left)
        sequence = Sequence(request, spec.vocab_size, self.weights.active.adapters.get(request.adapter, NO_LORA))
        sequence.max_length = math.ceil(min(sequence.max_length, max_length))
        fingerprint = self.fingerprints[request.adapter].name
        self.outputs[request] = OutputProcessor(sequence, self.tokenizer, self.end_tokens, fingerprint)
        self.scheduler.add(sequence)

    def remove(self, request: Request) -> None:
        """Abort a request and free its pages, if it has not finished."""
        if output := self.outputs.pop(request, None):
            self.scheduler.remove(output.sequence)
            self._end_stale_layerwise_prefills()
            if self.image_encoder:
                self.image_encoder.drop_unwanted(self.scheduler.running)
            self.weights.poll(self.scheduler, self._restart_on)

    # A step

    def step(self) -> list[Event]:
        """Schedule, execute and update. Returns the events of whichever steps came back."""
        events = self._refusals
        self._refusals = []
        start = time.perf_counter()
        num_scheduled_tokens = self.scheduler.schedule(self.pacer.prefill_limit)
        if num_scheduled_tokens:
            self._in_flight.append(self._execute(num_scheduled_tokens))
        for _ in range(self._num_to_wait_for(submitted_a_step=bool(num_scheduled_tokens))):
            microbatch = self._in_flight.popleft()
            computed, predictions = self._collect(microbatch)
            events += self._update(microbatch.num_scheduled_tokens, computed, predictions)
        events += self._advance_layerwise_prefills()
        if self.image_encoder:  # beside other work it at most doubles a step's time, as a prompt does
            seconds = time.perf_counter() - start if num_scheduled_tokens else LONE_TOWER_SECONDS
            events += self._encode_images(self.image_encoder, seconds)
        return events

    def _execute(self, num_scheduled_tokens: TokenCounts) -> Microbatch:
        """Add draft tokens to the scheduled ones, and start the step."""
        speculation = self.speculator.propose(num_scheduled_tokens, self.scheduler)
        plan = self.planner.plan(num_scheduled_tokens, speculation.drafts)
        self.executor.submit(plan)
        for sequence in num_scheduled_tokens:
            sequence.in_flight = True
        epochs = [sequence.epoch for sequence in num_scheduled_tokens]
        return Microbatch(num_scheduled_tokens, epochs, speculation, plan)

    def _num_to_wait_for(self, submitted_a_step: bool) -> int:
        """Return how many of the steps in flight must come back before the next can start."""
        num_in_flight = len(self._in_flight)
        if self.scheduler.layerwise_prefills:
            return num_in_flight  # a layerwise prefill's result would arrive behind those of all the steps in flight
        if not submitted_a_step:
            return min(1, num_in_flight)  # nothing new can start until the oldest returns
        if self.planner.recurrent and self._in_flight[-1].speculation.drafts:
            return num_in_flight  # `_advance_states` reads inputs of this step that the next would overwrite
        return max(0, num_in_flight - (self.executor.num_stages - 1))

    def _collect(self, microbatch: Microbatch) -> tuple[TokenCounts, Predictions]:
        """Wait for a step, and verify its draft tokens. Sequences that left or were preempted meanwhile are dropped."""
        (sampled, outputs), seconds = self.executor.next_result()
        scheduled = microbatch.num_scheduled_tokens
        predictions = predictions_by_sequence(scheduled, sampled)
        surviving: TokenCounts = {}
        for (sequence, num_tokens), epoch in zip(scheduled.items(), microbatch.epochs, strict=True):
            if sequence.in_flight and sequence.epoch == epoch:
                sequence.in_flight = False
                surviving[sequence] = num_tokens
            else:
                predictions.pop(sequence, None)
        computed = self.speculator.verify(surviving, microbatch.speculation, predictions, seconds)
        if outputs:
            self._keep_outputs(list(scheduled), computed, outputs)
        if not microbatch.speculation.drafts:
            self.pacer.observe(scheduled, seconds)
        elif self.planner.recurrent:
            self._advance_states(microbatch, surviving, computed)
        return computed, predictions

    def _keep_outputs(self, scheduled: list[Sequence], computed: TokenCounts, outputs: Outputs) -> None:
        """Keep a step's hidden states, logits and ranks for the events to come. Call this before `_update`."""
        for index, arrays in outputs.items():
            sequence = scheduled[index]
            if sequence in computed:
                buffer = self.outputs[sequence.request].buffer
                assert buffer
                buffer.add(arrays, sequence.num_computed_tokens + computed[sequence])

    def _advance_states(self, microbatch: Microbatch, surviving: TokenCounts, computed: TokenCounts) -> None:
        """Run only the recurrences again over the accepted draft tokens, as draft tokens write no recurrent state."""
        if any(num_tokens > surviving[sequence] for sequence, num_tokens in computed.items()):
            self.scheduler.kv_cache.allocate_for_step(computed)  # for snapshots at the accepted tokens
            state_indices = accepted_state_indices(microbatch.plan, microbatch.num_scheduled_tokens, computed)
            self.executor.advance_states(state_indices)
        for sequence in surviving.keys() - computed.keys():  # it must repeat a step that has changed its state
            self.scheduler.requeue(sequence)

    def _update(self, scheduled: Iterable[Sequence], computed: TokenCounts, predictions: Predictions) -> list[Event]:
        """Advance the sequences, turn their new tokens into events, and remove those that have finished."""
        events = []
        for sequence in _with_nan_logits(predictions):  # the request fails, and keeps nothing from this step
            index = sequence.num_computed_tokens + computed.pop(sequence) - 1
            del predictions[sequence]
            advice = "POST the prompt to /diagnostics/trace to find the layer."
            error = AnswerError(f"The model's logits are NaN or infinite by token {index}. {advice}")
            events.append(self.outputs[sequence.request].failure(error))
        if self.speculator.mtp:  # first, as a page must be whole before it is cached
            self.speculator.mtp.commit(scheduled, computed)
        self.scheduler.update(computed, predictions)
        for sequence, predicted in predictions.items():
            self.outputs[sequence.request].process(predicted, events)
        for event in events:
            if event.finish_reason:
                self.remove(event.request)
        return events

    def _advance_layerwise_prefills(self) -> list[Event]:
        """Advance each layerwise prefill by one step's budget of prompt tokens."""
        self._end_stale_layerwise_prefills()
        events = []
        for sequence, num_tokens in list(self.scheduler.layerwise_prefills.items()):
            req_index = sequence.req_index
            if sequence not in self._layerwise_started:
                self._layerwise_started[sequence] = (req_index, sequence.epoch)
                self.executor.start_layerwise_prefill(self.planner.plan({sequence: num_tokens}))
            if output := self.executor.advance_layerwise_prefill(req_index, self.scheduler.prefill_budget):
                del self._layerwise_started[sequence]
                self.executor.end_layerwise_prefill(req_index)
                computed = {sequence: num_tokens}
                self._keep_outputs([sequence], computed, output.outputs)
                events += self._update([sequence], computed, predictions_by_sequence(computed, output.sampled))
        return events

    def _end_stale_layerwise_prefills(self) -> None:
        """Free the layerwise prefills whose sequences have been aborted or preempted."""
        for sequence, (req_index, epoch) in list(self._layerwise_started.items()):
            if sequence not in self.scheduler.layerwise_prefills or sequence.epoch != epoch:
                del self._layerwise_started[sequence]
                self.executor.end_layerwise_prefill(req_index)

    def _encode_images(self, encoder: ImageEncoder, seconds: float) -> list[Event]:
        """Advance the vision tower. Returns the failures of the requests whose image found no memory."""
        events = []
        for sequence in encoder.advance(self.scheduler.running, seconds):
            error = AnswerError("There is no memory left to encode an image. Scale it down.", "messages")
            events.append(self.outputs[sequence.request].failure(error))
            self.remove(sequence.request)
        return events

    def reset_prefix_cache(self) -> Future[None] | None:
        """Empty the prefix cache. Requests go on. With a disk tier, the future is done once its files are deleted."""
        self.scheduler.kv_cache.evict_all()
        return self.disk_store.clear() if self.disk_store else None

    # New weights

    def update_weights(self, path: str | Path) -> str:
        """Load a checkpoint of the same shape, or a peft adapter for the served one. Returns the new fingerprint.

        If a `stream` is open, the requests that have started finish on the old weights before the switch.
        """
        weights = self.weights.registry.load_update(str(path))
        self.switch_to(weights)
        return self.weights.fingerprints_of(weights)[DEFAULT_ADAPTER].name

    def load_adapter(self, name: str, path: str | Path) -> str:
        """Load a LoRA adapter for requests that name it, in place of any of that name. Returns its fingerprint."""
        weights = self.weights.registry.load_adapter(name, str(path))
        self.switch_to(weights)
        return self.weights.fingerprints_of(weights)[name].name

    def unload_adapter(self, name: str) -> None:
        self.switch_to(self.weights.registry.unload_adapter(name))

    def switch_to(self, weights: WeightSet) -> Future[None]:
        """Serve weights that the registry has loaded. The future is done once they are active."""
        switched = self.weights.request(weights, self.scheduler)
        self.weights.poll(self.scheduler, self._restart_on)
        return switched

    def _restart_on(self, checkpoint_id: int) -> None:
        """Move to another checkpoint. No request has started, so each is queued again, with its new fingerprint."""
        decoder = self.weights.registry.checkpoints[checkpoint_id]
        if decoder.spec.shape != self.decoder.spec.shape and self.executor.num_stages == 1:
            self._warm_up_another_model(decoder)
        self.executor.use_checkpoint(checkpoint_id)
        self.decoder = decoder
        self.tower = self.weights.registry.towers.get(decoder)
        self._reset_image_encoder()
        self._bind_disk_store()
        requests = list(self.outputs)
        for request in requests:
            self.scheduler.remove(self.outputs.pop(request).sequence)
        self.scheduler.kv_cache.reset_prefix_cache()
        for request in requests:
            self.add(request)

    def _bind_disk_store(self) -> None:
        if self.disk_store:
            runner = self.executor.runner
            fingerprint = self._fingerprint_of(self.decoder, self.tower)  # with no adapter, which a page's key has
            mtp_tensors = runner.mtp.page_tensors if runner.mtp else []
            self.disk_store.bind(self.decoder.spec, runner.cache, runner.pages, fingerprint.name, mtp_tensors)

    # Starting

    def warm_up(self) -> None:
        """Compile every kernel and capture every CUDA graph, so that no request waits for one."""
        if self.decoder.backend.interpreted:
            return
        if self.draft_model:
            self._warm_up_another_model(self.draft_model.decoder)
        if self.options.enable_weight_updates or self.weights.active.adapters:
            self.executor.warm_up_lora()
        if self.tower:
            self.tower.warm_up()
        self.reset(use_disk=False)
        warmup.warm_up(self.generate, self.executor, self.draft_model.runner if self.draft_model else None)
        self.reset()

    def reset(self, *, use_disk: bool = True) -> None:
        """Start an idle engine again with no cached page, no timing and no statistics."""
        options = self.options
        spec = self.decoder.spec
        pages = self.executor.runner.pages
        limits = self.executor.runner.limits
        disk_store = self.disk_store if use_disk else None
        kv_cache = KVCacheManager.for_model(spec, pages, limits.max_num_seqs, options.enable_prefix_caching, disk_store)
        self.scheduler = Scheduler(
            kv_cache, options.max_num_batched_tokens, limits.max_num_seqs, self.executor.num_stages
        )
        free_rows = self.decoder.backend.free_rows
        self.pacer = PrefillPacer(spec, chunk_unit=free_rows)

        # Expanded prefill would give a draft token other bits than a decode step does.
        max_draft_tokens = 0 if self.decoder.expands_prompts else options.speculative_tokens
        max_num_rows = min(options.max_num_batched_tokens, limits.max_num_logits)
        if spec.recurrent:
            max_num_rows = min(max_num_rows, MAX_REPLAY_TOKENS)
        fixed_cost_in_rows = 2 if spec.has_experts else 2 * free_rows  # with experts, each row reads its own weights
        costs = StepCostModel(fixed_cost_in_rows)
        mtp = MtpProposer(self.executor.runner, self.planner) if self._has_mtp_head else None
        self.speculator = Speculator(max_draft_tokens, max_num_rows, costs, self.draft_model, mtp)
        self._reset_image_encoder()

    def _reset_image_encoder(self) -> None:
        self.image_encoder = None
        if self.tower:
            budget = self.options.max_num_batched_tokens
            caching = self.options.enable_prefix_caching
            self.image_encoder = ImageEncoder(self.tower, self.decoder.backend, budget, caching)

    def _warm_up_another_model(self, decoder: Decoder) -> None:
        """Compile another model's kernels, in an engine with a small cache of its own."""
        options = replace(self.options, kv_cache_tokens=4 * PAGE_SIZE, max_model_len=None, prefix_cache_dir=None)
        Engine(decoder, None, options).warm_up()


def _with_nan_logits(predictions: Predictions) -> set[Sequence]:
    return {sequence for sequence, tokens in predictions.items() for token in tokens if math.isnan(token.logprob)}
