"""POST /v1/completions."""

import codecs
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Annotated, NamedTuple

from anyio.from_thread import check_cancelled
from fastapi import APIRouter, Response
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from latentserve.service.api.core.bodies import Index, List, Text
from latentserve.service.api.core.fields import Alternatives
from latentserve.service.api.core.prompts import build_request, grammar_fields, prompt_ids
from latentserve.service.api.core.reply import STREAMS, Json
from latentserve.service.api.core.route import Route
from latentserve.service.api.core.service import Served, Service
from latentserve.service.api.http.jobs import ThisJob
from latentserve.service.api.openai.shared import (
    MAX_SEQUENCES,
    UNSUPPORTED,
    Choice,
    Envelope,
    OpenAIBody,
    OpenAIReply,
    check_total,
)
from latentserve.service.engine.errors import RequestError
from latentserve.service.engine.request import Event, Request, Token
from latentserve.service.engine.validation import check_token_ids

router = APIRouter(tags=["OpenAI"], route_class=Route)

Many = Field(max_length=MAX_SEQUENCES)


class CompletionBody(OpenAIBody):
    model_config = ConfigDict(json_schema_extra={"examples": [{"prompt": "The capital of France is", "max_tokens": 8}]})
    unsupported = UNSUPPORTED | {"reasoning_effort": ("none",)}

    prompt: Text | List[Index] | Annotated[List[Text], Many] | Annotated[List[List[Index]], Many]
    echo: bool = False
    logprobs: Annotated[Alternatives | None, BeforeValidator(lambda given: None if given is False else given)] = None
    add_special_tokens: bool = True

    def prompts(self) -> Sequence[str | list[int]]:
        several = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        return self.prompt if several else [self.prompt]  # type: ignore[return-value, list-item]


class CompletionLogprobs(BaseModel):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class CompletionChoice(Choice):
    text: str
    logprobs: CompletionLogprobs | None
    seed: int
    prompt_token_ids: list[int] | None = None


class Completions(Envelope):
    choices: list[CompletionChoice]


class Placed(NamedTuple):
    """A token, as it stands in a choice's text."""

    id: int
    score: Token | None  # a prompt's first token has none
    opening: bool
    shown: bool


class Offsets:
    """Where each token starts in a choice's text, in characters."""

    def __init__(self) -> None:
        self.decoder, self.length = codecs.getincrementaldecoder("utf-8")(errors="replace"), 0

    def advance(self, data: bytes) -> int:
        start = self.length
        self.length += len(self.decoder.decode(data))
        return start


def _requests(service: Service, body: CompletionBody, fields: Json) -> Iterator[Request]:
    by_length: dict[int, Request] = {}  # a mask depends on nothing else, and can be large
    prompts, total, drawn = body.prompts(), 0, body.sampling(service.engine.sampling_defaults)
    for index, prompt in enumerate(prompts):
        check_cancelled()
        try:
            ids = prompt_ids(service, prompt, body.add_special_tokens)
            if len(ids) not in by_length:
                by_length[len(ids)] = build_request(service, body, ids, **fields)
            check_token_ids("prompt", ids, service.engine.decoder.spec.vocab_size)
        except RequestError as error:
            if len(prompts) == 1 or error.field != "prompt":
                raise
            raise RequestError(f"prompt[{index}]", f"In prompt[{index}]: {error}", error.code) from error
        # Without a seed, a prompt that is listed twice must still get two answers.
        sampling = drawn if body.seed is not None else replace(drawn, seed=(drawn.seed or 0) + index)
        request, total = replace(by_length[len(ids)], prompt=ids, sampling=sampling), total + body.n * len(ids)
        check_total(total, request.prompt_logprobs)
        yield request


class CompletionReply(OpenAIReply):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, service: Service, body: CompletionBody, held: Json) -> None:
        prompts = body.prompts()
        if len(prompts) * body.n > MAX_SEQUENCES:
            raise RequestError("n", f"{len(prompts)} prompts times n = {body.n} is over the limit of {MAX_SEQUENCES}.")
        self.echo, self.with_logprobs = body.echo, body.logprobs is not None or body.top_logprobs > 0
        alternatives = max(body.logprobs or 0, body.top_logprobs)
        fields = {"max_tokens": body.token_ceiling(16), "top_logprobs": alternatives, **held}
        if body.echo and self.with_logprobs:
            fields["prompt_logprobs"] = alternatives
        super().__init__(service, body, list(_requests(service, body, fields)))
        self.prompts = [prompt for prompt in prompts for _ in range(body.n)]
        self.offsets = [Offsets() for _ in self.prompts]

    def whole(self) -> Json:
        finished = enumerate(self.completions)
        return self.body_of(self._choice(index, one.text, one.tokens, first=True) for index, one in finished)

    def chunks(self, index: int, event: Event) -> Iterable[Json]:
        first = len(self.completions[index].pieces) == 1
        yield self.chunk_of(self._choice(index, event.text, [event.token] if event.token else [], first))

    def _choice(self, index: int, text: str, tokens: Sequence[Token], first: bool) -> Json:
        completion, prompt = self.completions[index], self.prompts[index]
        placed = []
        if first and self.echo:
            text = (prompt if isinstance(prompt, str) else self._decode(prompt)) + text
            placed = self._echoed(index) if self.with_logprobs else []
        logprobs = None
        if self.with_logprobs:
            placed += [Placed(one.id, one, one is completion.opener, one.id not in self.silent) for one in tokens]
            logprobs = self._logprobs(placed, self.offsets[index])
        own: Json = {"seed": completion.request.sampling.seed}
        if first and self.with_ids:
            own["prompt_token_ids"] = completion.request.prompt
        return self.choice(index, completion.finish_reason, tokens, text=text, logprobs=logprobs, **own)

    def _decode(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids, skip_special_tokens=False) if self.tokenizer else ""

    def _echoed(self, index: int) -> list[Placed]:
        """A BOS that the tokenizer added to a text is not shown, so the next token opens the text."""
        prompt, completion = self.prompts[index], self.completions[index]
        ids, scores = completion.request.prompt, [None, *completion.prompt_scores]
        spelled = not isinstance(prompt, str) or prompt.encode().startswith(self.token_bytes(ids[0]))
        first = int(ids[0] in self.silent and not spelled)
        return [Placed(id, scores[place], place == first, place >= first) for place, id in enumerate(ids)]

    def _logprobs(self, placed: list[Placed], offsets: Offsets) -> Json:
        pieces = (self.token_bytes(one.id, one.opening) if one.shown else b"" for one in placed)
        return {
            "tokens": [self.token_text(one.id, one.opening) for one in placed],
            "token_logprobs": [one.score and one.score.logprob for one in placed],
            "top_logprobs": (one.score and self._alternatives(one.score, one.opening) for one in placed),
            "text_offset": list(map(offsets.advance, pieces)),
        }

    def _alternatives(self, token: Token, opening: bool) -> dict[str, float]:
        by_text: dict[str, float] = {}
        for id, logprob in (*token.top, (token.id, token.logprob)):  # best first, so of two alike the larger stays
            by_text.setdefault(self.token_text(id, opening), logprob)
        return by_text


@router.post("/v1/completions", response_model=Completions, responses=STREAMS)
async def completions(body: CompletionBody, service: Served, job: ThisJob) -> Response:
    """Continue one prompt or several. With `echo` and `logprobs`, score them too."""
    service.check_model(body.model)
    return await job.prepare(CompletionReply, service, body, await grammar_fields(service, job, body))
