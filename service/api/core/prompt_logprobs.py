"""A scored prompt as JSON: a flat list for `prompt_logprobs: true`, and vLLM's form for a number."""

from collections.abc import Iterable, Iterator
from typing import TypeAlias

from pydantic import BaseModel, Field

from latentserve.model.chat.tokenizer import Tokenizer
from latentserve.service.api.core.prompts import token_text
from latentserve.service.api.http.encoding import Json
from latentserve.service.engine.request import Completion


class RankedLogprob(BaseModel):
    logprob: float
    rank: int = Field(description="In the whole vocabulary. The likeliest token's is 1")
    decoded_token: str


PromptLogprobs: TypeAlias = list[float | None] | list[dict[int, RankedLogprob] | None]  # for the OpenAPI document


def format_prompt_logprobs(completion: Completion, asked: bool | int, tokenizer: Tokenizer | None) -> Iterable:
    """Return an entry for each prompt token, of which the first is null. `asked` is the body's `prompt_logprobs`."""
    return completion.prompt_logprobs if asked is True else _ranked_entries(completion, asked, tokenizer)


def _ranked_entries(completion: Completion, num_top: int, tokenizer: Tokenizer | None) -> Iterator[Json | None]:
    """Yield objects that are keyed by token id, with the prompt's own token first, and then the likeliest."""
    yield None
    for token, own_rank in zip(completion.prompt_scores, completion.prompt_ranks, strict=True):
        ranked = {token.id: (token.logprob, own_rank)}
        for rank, (token_id, logprob) in enumerate(token.top[:num_top], start=1):
            ranked[token_id] = (logprob, rank)
        yield {
            str(token_id): {"logprob": logprob, "rank": rank, "decoded_token": token_text(tokenizer, token_id)}
            for token_id, (logprob, rank) in ranked.items()
        }
