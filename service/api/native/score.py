"""POST /score."""

from collections.abc import Iterable
from dataclasses import replace
from math import fsum

from anyio.from_thread import check_cancelled
from fastapi import APIRouter, Response
from pydantic import BaseModel, ConfigDict, Field

from latentserve.service.api.core.bodies import Index, List, Text
from latentserve.service.api.core.fields import Prompted, Salt
from latentserve.service.api.core.names import Id
from latentserve.service.api.core.prompts import encode, ids_of, laid_out
from latentserve.service.api.core.reply import Json, Reply
from latentserve.service.api.core.route import Route
from latentserve.service.api.core.service import Served, Service
from latentserve.service.api.http.jobs import ThisJob
from latentserve.service.api.native.generate import Usage
from latentserve.service.engine.errors import RequestError
from latentserve.service.engine.request import Completion, Event
from latentserve.service.engine.validation import check_token_ids

router = APIRouter(tags=["Generate"], route_class=Route)

MAX_CANDIDATES = 1024
MAX_TOKENS = 2**18  # the prompt's for each candidate, and their own


class ScoreBody(Prompted):
    model_config = ConfigDict(
        json_schema_extra={"examples": [{"prompt": "The capital of France is", "candidates": [" Paris", " Rome"]}]}
    )

    model: Id | None = None
    candidates: List[Text | List[Index]] = Field(min_length=1, max_length=MAX_CANDIDATES)
    cache_salt: Salt = ""
    mask: None = Field(None, description="Not supported")
    positions: None = Field(None, description="Not supported")


class Score(BaseModel):
    logprob: float
    token_ids: list[int]
    token_logprobs: list[float]
    is_greedy: bool


class Scores(BaseModel):
    scores: list[Score]
    prompt_token_ids: list[int]
    usage: Usage
    system_fingerprint: str


class ScoreReply(Reply):
    """Each candidate is a scored prompt. They share the prompt's pages and scores through the prefix cache."""

    def __init__(self, service: Service, body: ScoreBody) -> None:
        self.prompt, requests, total = ids_of(service, body), [], 0
        own = {"cache_salt": body.cache_salt, "adapter": service.check_model(body.model)}
        first = laid_out(service, body, self.prompt, max_tokens=0, prompt_logprobs=1, **own)
        for index, candidate in enumerate(body.candidates):
            check_cancelled()
            ids, field = candidate, f"candidates[{index}]"
            if isinstance(ids, str):
                tokenize = (
                    service.dialect(field).encode_answer if body.messages else service.tokenizer(field).encode_sequel
                )
                ids = encode(service, ids, field, tokenize)
            check_token_ids(field, ids, service.engine.decoder.spec.vocab_size)
            if not 0 < len(ids) <= (room := service.engine.max_model_len - len(self.prompt)):
                raise RequestError(
                    field, f"{field} has {len(ids)} tokens, and needs 1 to {room}, which the prompt leaves."
                )
            if (total := total + len(self.prompt) + len(ids)) > MAX_TOKENS:
                message = f"The candidates, each with the prompt, have over {MAX_TOKENS} tokens."
                raise RequestError("candidates", f"{message} Send them in several requests.")
            requests.append(replace(first, prompt=[*self.prompt, *ids]))
        super().__init__(service, requests, stream=False)

    def whole(self) -> Json:
        scores = map(self._score, self.completions)
        return {
            "scores": scores,
            "prompt_token_ids": self.prompt,
            "usage": self.usage(),
            "system_fingerprint": self.fingerprint,
        }

    def chunks(self, index: int, event: Event) -> Iterable[Json]:
        return ()

    def _score(self, completion: Completion) -> Json:
        own = completion.prompt_scores[len(self.prompt) - 1 :]
        return {
            "logprob": fsum(token.logprob for token in own),
            "token_ids": [token.id for token in own],
            "token_logprobs": [token.logprob for token in own],
            "is_greedy": all(token.id == token.top[0][0] for token in own),
        }


@router.post("/score", response_model=Scores)
async def score(body: ScoreBody, service: Served, job: ThisJob) -> Response:
    """How likely each candidate is after the prompt, or as the answer to a chat."""
    service.check_model(body.model)
    return await job.prepare(ScoreReply, service, body)
