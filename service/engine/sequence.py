"""A request while the engine has it: its tokens so far, and how many of them are computed into the KV cache."""

import hashlib
import secrets
from array import array
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from latentserve.kernels.masks import FOREVER, Ints
from latentserve.service.engine.grammar.thinking_budget import AnyMatcher, BudgetMatcher
from latentserve.service.engine.request import PromptImage, Request, Token

CACHED_TOP_LOGPROBS = 5  # the top logprobs that the prefix cache keeps for each scored prompt token
NOT_RUNNING = -1  # in the place of a `req_index`


class LoRARef(NamedTuple):
    """Names a LoRA adapter that every pipeline stage has loaded."""

    id: int
    digest: str
    needs_own_batch: bool  # it replaces whole tensors of the model, so its sequences share a step with no others


NO_LORA = LoRARef(0, "", needs_own_batch=False)


@dataclass
class KVAllocation:
    """Where a sequence's keys, values and recurrent states are. The KV cache manager writes it, and a plan reads it."""

    pages: list[int] = field(default_factory=list)  # the page table
    num_shared_tokens: int = 0  # in pages from the prefix cache, which it may compute again but never writes
    window_pages: list[int] = field(default_factory=list)  # the sliding-window layers' own page table, if any
    num_freed_window_pages: int = 0  # the leading entries of `window_pages` that are now `NULL_PAGE`
    initial_state: int | None = None  # the slot of a snapshot to resume from, instead of the state at `req_index`
    new_snapshots: dict[int, int] = field(default_factory=dict)  # the state slots that this step fills, by token count


class Sequence:
    """One request's progress. There are no prefill and decode phases, only tokens that are not computed yet."""

    def __init__(self, request: Request, vocab_size: int = FOREVER, lora: LoRARef = NO_LORA) -> None:
        self.request = request
        self.lora = lora
        self.token_ids = list(request.prompt)
        self.num_prompt_tokens = len(request.prompt)
        self.num_computed_tokens = 0
        self.num_cached_tokens: int | None = None  # its prefix cache hit, when it first started
        self.max_length = self.num_prompt_tokens + request.max_tokens  # the context's length may lower it
        self.kv = KVAllocation()

        # Scheduling
        self.owner = request.owner
        self.group = request if request.group is None else (request.owner, request.group)
        self.group_has_started = False
        self.req_index = NOT_RUNNING  # its row in the `InputBatch`
        self.epoch = -1  # a new number for each time that it gets a `req_index`
        self.in_flight = False  # it is in a step whose result has not come back
        self.times_overtaken = 0  # while it waited for pages
        self.times_preempted = 0  # to make room for a waiting sequence
        self.steps_skipped = 0  # since it last ran, because its grammar is costly

        # Images
        self.image_embeddings: dict[bytes, Any] = {}  # the tower's tensors for its `upcoming_images`, by digest
        self.num_encoded_images = 0  # that it has waited for the tower to encode

        # The first token whose hidden state or logits it has asked for, and has yet to get
        self.next_output_row = 0 if request.row_outputs else FOREVER

        # Logprobs and sampling
        self.prompt_scores: list[Token] = []  # prompt logprobs: entry i is that of prompt token i + 1
        self.needs_prompt_scores = request.prompt_logprobs is not None and self.num_prompt_tokens > 1
        self.num_top_logprobs = 0 if request.logprob_token_ids else min(request.top_logprobs, vocab_size)
        self.num_prompt_top_logprobs = min(max(CACHED_TOP_LOGPROBS, request.prompt_logprobs or 0), vocab_size)
        matcher = request.grammar.matcher() if request.grammar else None
        budget = request.thinking_budget
        self.matcher: AnyMatcher | None = BudgetMatcher(budget, matcher) if budget else matcher
        self.has_penalties = request.sampling.has_penalties
        self._is_greedy = request.sampling.is_greedy
        self._seed = secrets.randbits(64) if request.sampling.seed is None else request.sampling.seed
        self._page_keys: list[bytes] = []
        self._first_output_position = 0 if request.positions is None else int(request.positions.max()) + 1

    @property
    def num_uncomputed_tokens(self) -> int:
        return len(self.token_ids) - self.num_computed_tokens

    @property
    def num_remaining_tokens(self) -> int:
        """The most tokens that may still be generated."""
        return self.max_length - len(self.token_ids)

    def upcoming_images(self, budget: int) -> list[PromptImage]:
        """Return the images that its next chunk can reach, in a step of up to `budget` tokens."""
        start = self.num_computed_tokens
        if start >= self.num_prompt_tokens:
            return []
        end = self.request.mask.cut_after(start + budget)
        return [image for image in self.request.images if image.start < end and start < image.end]

    def awaits_images(self, budget: int) -> bool:
        """Return whether the vision tower has yet to encode one of its `upcoming_images`."""
        return any(image.digest not in self.image_embeddings for image in self.upcoming_images(budget))

    def advance(self, num_tokens: int, predicted: list[Token]) -> None:
        """Count tokens as computed, and take what they predicted: any prompt scores first, and then new tokens."""
        self.num_computed_tokens += num_tokens
        if self.needs_prompt_scores:
            num_missing = self.num_prompt_tokens - 1 - len(self.prompt_scores)
            self.add_prompt_scores(predicted[:num_missing])
            predicted = predicted[num_missing:]
        for token in predicted:
            self.token_ids.append(token.id)

    def add_prompt_scores(self, scores: list[Token]) -> None:
        self.prompt_scores += scores
        self.needs_prompt_scores = len(self.prompt_scores) < self.num_prompt_tokens - 1

    def draw(self, index: int) -> int:
        """Return the random number with which the token at this index is sampled."""
        return 0 if self._is_greedy else hashed_draw(self._seed, self.request.sampling.choice, index)

    def positions(self, start: int, end: int) -> Ints | None:
        """Return the RoPE positions of these tokens, or None if they are simply the tokens' indices."""
        given = self.request.positions
        if given is None:
            return None
        generated = np.arange(max(start, len(given)), end) - len(given) + self._first_output_position
        if given.ndim > 1:
            generated = generated[:, None].repeat(3, axis=1)
        return np.concatenate([given[start:end], generated])

    def page_key(self, page_index: int, page_size: int) -> bytes | None:
        """Return a page's key for prefix caching (vLLM's block hash), or None until the page is full.

        It digests all that the page depends on: the tokens, positions, mask and images from the start to the page's end
        or, if its tokens see later ones, to the end of that span.
        """
        if (page_index + 1) * page_size > len(self.token_ids):
            return None
        mask = self.request.mask
        images = self.request.images
        keys = self._page_keys
        while len(keys) <= page_index:
            start = mask.cut_after(len(keys) * page_size)
            end = mask.cut_after((len(keys) + 1) * page_size)
            digest = hashlib.sha256(keys[-1] if keys else self._root_key())
            for part in (
                array("q", self.token_ids[start:end]).tobytes(),
                self._positions_key(start, end),
                mask.cache_key(start, end),
                *(image.start.to_bytes(8) + image.digest for image in images if start <= image.start < end),
            ):
                digest.update(len(part).to_bytes(8) + part)
            keys.append(digest.digest())
        return keys[page_index]

    def _positions_key(self, start: int, end: int) -> bytes:
        """Return these tokens' positions, or nothing if they are the indices, as in the text before a first image."""
        positions = self.positions(start, end)
        if positions is None or (np.arange(start, end) == positions.T).all():
            return b""
        return positions.tobytes()

    def _root_key(self) -> bytes:
        namespace = [self.request.owner, self.request.cache_salt, self.lora.digest]
        return hashlib.sha256(ascii(namespace).encode()).digest()


TokenCounts: TypeAlias = dict[Sequence, int]  # how many of each sequence's tokens a step computes
Predictions: TypeAlias = dict[Sequence, list[Token]]  # the scores of prompt tokens, and then new tokens


def has_cacheable_scores(request: Request) -> bool:
    """Return whether the prefix cache keeps all that a request asks about its prompt's tokens. It keeps no ranks."""
    return (request.prompt_logprobs or 0) <= CACHED_TOP_LOGPROBS and not request.return_prompt_ranks


def hashed_draw(seed: int, choice: int, index: int) -> int:
    """Return 53 uniform bits that depend on these three numbers alone, which makes sampling batch-invariant."""
    digest = hashlib.blake2b(f"{seed} {choice} {index}".encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 11
