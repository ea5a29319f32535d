"""What goes into the engine, and what comes out."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np

from latentserve.kernels.masks import Ints, Mask
from latentserve.service.engine.errors import RequestError as RequestError  # its public home

if TYPE_CHECKING:
    from latentserve.service.engine.grammar.matcher import Grammar

FinishReason = Literal["stop", "length", "error"]


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0  # 0 keeps every token
    min_p: float = 0.0
    seed: int | None = None
    choice: int = 0  # tells apart several answers that share a seed
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Request:
    prompt: Sequence[int]
    max_tokens: int = 256
    sampling: Sampling = field(default_factory=Sampling)
    stop: Sequence[str] = ()
    stop_token_ids: Collection[int] = frozenset()
    ignore_eos: bool = False
    top_logprobs: int = 0  # alternatives for each generated token
    prompt_logprobs: int | None = None  # score the prompt too, with this many alternatives for each token
    mask: Mask = field(default_factory=Mask)
    positions: Ints | None = None  # [prompt tokens] or [prompt tokens, 3]
    grammar: "Grammar | None" = None
    group: Hashable = None  # requests with the same group get one share of the engine between them
    new_text: bool = False  # the answer is decoded as a text of its own, as in a chat, and not as the prompt's sequel
    cache_salt: str = ""  # only requests with the same salt share pages
    shown: Collection[int] = frozenset()  # special tokens whose text is part of the answer
    stop_until: Sequence[str] = ()  # once one of these has been written, `stop` does not count
    owner: str = ""  # who sent it. Owners share no page, whatever their salts.
    adapter: str = ""  # the name of one that the engine has loaded

    def __post_init__(self) -> None:
        positions = None if self.positions is None else np.asarray(self.positions)
        stop = [self.stop] if isinstance(self.stop, str) else self.stop
        vars(self).update(stop=stop, stop_token_ids=frozenset(self.stop_token_ids), positions=positions)


class Token(NamedTuple):
    id: int
    logprob: float  # the model's own, before temperature and penalties
    top: tuple[tuple[int, float], ...] = ()  # the likeliest (id, logprob), best first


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
    opens_text: bool = False  # its token is the first of a text
    guessed: bool = False  # its token was guessed, and so needed no step of its own
    fingerprint: str = ""  # of the weights and settings that it came from
    stop: str | None = None  # the stop string that ended the answer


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
    opener: Token | None = None  # the token that is the first of a text, if any is
    stop: str | None = None

    def add(self, event: Event) -> None:
        self.tokens += [event.token] if event.token else []
        self.opener = event.token if event.opens_text else self.opener
        self.pieces.append(event.text)
        self.stop = event.stop
        self.prompt_scores = event.prompt_scores or self.prompt_scores
        self.cached_tokens, self.finish_reason, self.error = event.cached_tokens, event.finish_reason, event.error

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    @property
    def prompt_logprobs(self) -> list[float | None]:
        """One for each token of a scored prompt. Nothing predicts the first."""
        return [None, *(token.logprob for token in self.prompt_scores)]
