"""POST /score: the logprobs of candidate continuations of one prompt."""

from collections.abc import Iterable
from dataclasses import replace
from math import fsum

from anyio.from_thread import check_cancelled
from fastapi import Response
from pydantic import BaseModel, Field

from latentserve.service.api.core.bodies import Id, Int32, List, Text, example
from latentserve.service.api.core.fields import CacheSalt, Priority, PromptFields
from latentserve.service.api.core.images import LoadedMessages
from latentserve.service.api.core.prompts import build_request, load_messages, read_prompt, tokenize_within_context
from latentserve.service.api.core.reply import Reply
from latentserve.service.api.core.route import BodyRoute, JobDep, ServiceDep
from latentserve.service.api.core.service import Service
from latentserve.service.api.http.encoding import Json
from latentserve.service.api.http.routing import Access, Router
from latentserve.service.api.native.generate import Usage
from latentserve.service.engine.errors import RequestError
from latentserve.service.engine.request import Completion, Event
from latentserve.service.engine.validation import check_token_ids

router = Router(Access.KEY, tags=["Generate"], route_class=BodyRoute)

MAX_CANDIDATES = 1024
MAX_TOKENS = 2**18  # of all candidates, with the prompt counted once for each


class ScoreBody(PromptFields):
    model_config = example(prompt="The capital of France is", candidates=[" Paris", " Rome"])

    model: Id | None = None
    candidates: List[Text | List[Int32]] = Field(min_length=1, max_length=MAX_CANDIDATES)
    cache_salt: CacheSalt = ""
    priority: Priority = 0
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


def _candidate_ids(service: Service, body: ScoreBody, index: int, max_tokens: int) -> list[int]:
    """Return a candidate's token ids, as they would follow the prompt or stand in the chat's answer."""
    field = f"candidates[{index}]"
    ids = body.candidates[index]
    if isinstance(ids, str):
        tokenize = (
            service.chat_format(field).encode_answer if body.messages else service.tokenizer(field).encode_continuation
        )
        ids = tokenize_within_context(service, ids, field, tokenize)
    check_token_ids(field, ids, service.engine.decoder.spec.vocab_size)
    if not 0 < len(ids) <= max_tokens:
        problem = f"{field} has {len(ids)} tokens, and needs 1 to {max_tokens}, which the prompt leaves."
        raise RequestError(field, problem)
    return ids


class ScoreReply(Reply):
    """The reply of /score. Each candidate is a request with prompt logprobs, and prefix caching shares the prompt."""

    def __init__(self, service: Service, body: ScoreBody, loaded: LoadedMessages) -> None:
        prompt = read_prompt(service, body, loaded)
        self.prompt = prompt.token_ids
        fields = {
            "max_tokens": 0,
            "prompt_logprobs": 1,
            "cache_salt": body.cache_salt,
            "priority": body.priority,
            "adapter": service.check_model(body.model),
        }
        prompt_request = build_request(service, body, prompt, **fields)
        requests = []
        total_tokens = 0
        for index in range(len(body.candidates)):
            check_cancelled()
            ids = _candidate_ids(service, body, index, service.engine.max_model_len - len(self.prompt))
            total_tokens += len(self.prompt) + len(ids)
            if total_tokens > MAX_TOKENS:
                problem = f"The candidates, each with the prompt, have over {MAX_TOKENS} tokens."
                raise RequestError("candidates", f"{problem} Send them in several requests.")
            whole = [*self.prompt, *ids]
            if prompt.images:  # their mask and positions must cover the candidate too
                requests.append(build_request(service, body, prompt._replace(token_ids=whole), **fields))
            else:
                requests.append(replace(prompt_request, prompt=whole))
        super().__init__(service, requests, stream=False)

    def full_body(self) -> Json:
        return {
            "scores": map(self._score, self.completions),
            "prompt_token_ids": self.prompt,
            "usage": self.token_counts()._asdict(),
            "system_fingerprint": self.fingerprint,
        }

    def event_chunks(self, index: int, event: Event) -> Iterable[Json]:
        return ()

    def _score(self, completion: Completion) -> Json:
        tokens = completion.prompt_scores[len(self.prompt) - 1 :]  # the prompt's first token has no score
        return {
            "logprob": fsum(token.logprob for token in tokens),
            "token_ids": [token.id for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            "is_greedy": all(token.id == token.top[0][0] for token in tokens),
        }


@router.post("/score", response_model=Scores)
async def score(body: ScoreBody, service: ServiceDep, job: JobDep) -> Response:
    """Say how likely each candidate is after the prompt, or as the answer to a chat."""
    service.check_model(body.model)
    loaded = await load_messages(service, job, body, body.cache_salt)
    return await job.prepare(ScoreReply, service, body, loaded)
