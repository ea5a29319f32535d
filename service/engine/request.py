"""What goes into the engine (`Request` and its `Sampling`), and what comes out (`Event` and `Completion`)."""

import math
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from latentserve.kernels.masks import Ints, Mask
from latentserve.model.vision.processor import ImagePatches
from latentserve.service.engine.errors import RequestError as RequestError  # callers import it from here
from latentserve.service.engine.grammar.matcher import Grammar
from latentserve.service.engine.grammar.thinking_budget import ThinkingBudget

FinishReason = Literal["stop", "length", "error"]
OutputName = Literal["hidden_states", "logits", "prompt_ranks"]  # the tensors that a request may ask for

GREEDY_BELOW = 1e-5  # a lower temperature counts as 0


class SamplingOption(NamedTuple):
    """A number that steers the sampler, with its range. It is an integer if its default is."""

    default: float
    low: float
    high: float

    @property
    def is_integer(self) -> bool:
        return isinstance(self.default, int)


def _option(default: float, low: float, high: float) -> Any:
    return field(default=default, metadata={"option": SamplingOption(default, low, high)})


@dataclass(frozen=True)
class Sampling:
    """How a request's tokens are chosen.

    Each `_option` is declared here alone. Validation, the HTTP API's fields and the tensor of the same name that the
    sampler kernel reads are all made from `SAMPLING_OPTIONS`.
    """

    temperature: float = _option(0.0, 0, 1000)
    top_p: float = _option(1.0, 0, 1)
    top_k: int = _option(0, 0, math.inf)  # 0 keeps every token
    min_p: float = _option(0.0, 0, 1)
    seed: int | None = None
    choice: int = 0  # tells apart several answers that share a seed
    repetition_penalty: float = _option(1.0, 0.001, 1000)
    presence_penalty: float = _option(0.0, -2, 2)
    frequency_penalty: float = _option(0.0, -2, 2)
    logit_bias: Mapping[int, float] = field(default_factory=dict)

    @property
    def is_greedy(self) -> bool:
        return self.temperature < GREEDY_BELOW

    @property
    def has_penalties(self) -> bool:
        """Whether the sampler needs the tokens so far."""
        return bool(self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty)


SAMPLING_OPTIONS: dict[str, SamplingOption] = {
    declared.name: declared.metadata["option"] for declared in fields(Sampling) if declared.metadata
}


@dataclass(frozen=True, eq=False)
class PromptImage:
    """An image in a prompt. The vision tower's output for it replaces the embeddings of its placeholder tokens."""

    digest: bytes  # of its file
    patches: ImagePatches
    token_indices: Ints  # in the prompt, rising: one for each of the tower's embeddings

    @property
    def start(self) -> int:
        return int(self.token_indices[0])

    @property
    def end(self) -> int:
        return int(self.token_indices[-1]) + 1


@dataclass(frozen=True, eq=False)
class Request:
    """One prompt, and how to answer it. Requests compare by identity."""

    prompt: Sequence[int]
    max_tokens: int = 256
    sampling: Sampling = field(default_factory=Sampling)
    stop: Sequence[str] = ()
    stop_token_ids: Collection[int] = frozenset()
    ignore_eos: bool = False
    top_logprobs: int = 0  # how many of the likeliest tokens come with each generated one
    prompt_logprobs: int | None = None  # score the prompt too, with this many top logprobs for each token
    mask: Mask = field(default_factory=Mask)
    positions: Ints | None = None  # [prompt tokens] or [prompt tokens, 3]
    grammar: Grammar | None = None
    group: Hashable = None  # requests with the same group get one share of the engine between them
    new_text: bool = False  # the answer is decoded as a text of its own, as in a chat, and not as the prompt's sequel
    cache_salt: str = ""  # only requests with the same salt share cached pages
    shown: Collection[int] = frozenset()  # special tokens whose text is part of the answer
    stop_until: Sequence[str] = ()  # once one of these has been written, `stop` does not count
    owner: str = ""  # who sent it. Owners share no cached page, whatever their salts.
    adapter: str = ""  # the name of a LoRA adapter that the engine has loaded
    images: Sequence[PromptImage] = ()  # in the prompt's order. `Engine.chat_request` makes them.
    withheld: str = ""  # the prompt's end, left for the model to write. The first token's text loses it.
    thinking_budget: ThinkingBudget | None = None
    priority: int = 0  # lower goes first, among one owner's requests
    return_hidden_states: bool = False  # after the final norm, for each token that is run
    return_logits: bool = False  # before any bias, penalty or temperature, for each token that is run
    return_prompt_ranks: bool = False  # with `prompt_logprobs`: how many tokens are at least as likely as each one
    logprob_token_ids: Sequence[int] = ()  # a generated token's `top` has these, in place of the likeliest

    def __post_init__(self) -> None:
        vars(self).update(  # as the class is frozen
            stop=[self.stop] if isinstance(self.stop, str) else self.stop,
            stop_token_ids=frozenset(self.stop_token_ids),
            positions=None if self.positions is None else np.asarray(self.positions),
            logprob_token_ids=tuple(self.logprob_token_ids),
        )

    @property
    def row_outputs(self) -> list[OutputName]:
        """The outputs that it asks for, of those that have a row for each token that is run."""
        asked: dict[OutputName, bool] = {"hidden_states": self.return_hidden_states, "logits": self.return_logits}
        return [name for name, is_asked in asked.items() if is_asked]


class Token(NamedTuple):
    """A token that was sampled or scored."""

    id: int
    logprob: float  # the model's own, before temperature and penalties
    top: tuple[tuple[int, float], ...] = ()  # the likeliest (id, logprob), best first, or the `logprob_token_ids`


@dataclass(frozen=True)
class Event:
    """What one token added to a request's answer."""

    request: Request
    token: Token | None = None
    text: str = ""
    prompt_scores: Sequence[Token] | None = None  # in the first event, for every prompt token but the first
    cached_tokens: int = 0
    finish_reason: FinishReason | None = None
    error: str | None = None
    error_field: str | None = None  # set if the request itself is at fault
    opens_text: bool = False  # its token was decoded as the start of a text, so it may have lost a leading space
    guessed: bool = False  # its token is a draft token that speculative decoding accepted
    fingerprint: str = ""  # of the weights and settings that it came from
    stop: str | None = None  # the stop string that ended the answer
    # The tensors that were asked for. The first event has the prompt's rows, and a later one the row before its token.
    outputs: Mapping[OutputName, Tensor] | None = field(default=None, compare=False)


@dataclass
class Completion:
    """A request's events, added up."""

    request: Request
    tokens: list[Token] = field(default_factory=list)
    pieces: list[str] = field(default_factory=list)
    prompt_scores: Sequence[Token] = ()
    cached_tokens: int = 0
    finish_reason: FinishReason | None = None
    error: str | None = None
    opener: Token | None = None  # the token of the event that had `opens_text`, if any
    stop: str | None = None
    outputs: dict[OutputName, list[Tensor]] = field(default_factory=dict, compare=False)  # each in runs of rows

    def add(self, event: Event) -> None:
        if event.token:
            self.tokens.append(event.token)
        if event.opens_text:
            self.opener = event.token
        if event.prompt_scores:
            self.prompt_scores = event.prompt_scores
        if event.outputs:
            for name, rows in event.outputs.items():
                self.outputs.setdefault(name, []).append(rows)
        self.pieces.append(event.text)
        self.stop = event.stop
        self.cached_tokens = event.cached_tokens
        self.finish_reason = event.finish_reason
        self.error = event.error

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    @property
    def prompt_logprobs(self) -> list[float | None]:
        """The logprob of each token of a scored prompt. The first is None, as nothing predicts it."""
        return [None, *(token.logprob for token in self.prompt_scores)]

    @property
    def hidden_states(self) -> Tensor | None:
        """[rows, hidden size] fp32, with a row for each token of the prompt and each generated one but the last."""
        return self._joined("hidden_states")

    @property
    def logits(self) -> Tensor | None:
        """[rows, vocabulary] fp32, with the rows of `hidden_states`. Row i predicts token i + 1."""
        return self._joined("logits")

    @property
    def prompt_ranks(self) -> list[int]:
        """The rank of each of `prompt_scores` in the vocabulary. The likeliest token's is 1."""
        return [rank for run in self.outputs.get("prompt_ranks", ()) for rank in run.tolist()]

    def _joined(self, name: OutputName) -> Tensor | None:
        runs = self.outputs.get(name)
        if not runs:
            return None
        if len(runs) > 1:
            runs[:] = [torch.cat(runs)]
        return runs[0]
