"""POST /v1/completions."""

import codecs
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Annotated, NamedTuple, TypeAlias

from anyio.from_thread import check_cancelled
from fastapi import Response
from pydantic import BaseModel, BeforeValidator, Field

from latentserve.service.api.core.bodies import Int32, List, Text, example
from latentserve.service.api.core.fields import TopLogprobs
from latentserve.service.api.core.prompts import (
    Prompt,
    build_generation_request,
    fim_format,
    grammar_fields,
    tokenize_prompt,
    tokenize_within_context,
)
from latentserve.service.api.core.reply import STREAM_RESPONSES
from latentserve.service.api.core.route import BodyRoute, JobDep, ServiceDep
from latentserve.service.api.core.service import Service
from latentserve.service.api.http.encoding import Json
from latentserve.service.api.http.routing import Access, Router
from latentserve.service.api.openai.base import (
    MAX_SEQUENCES,
    UNSUPPORTED,
    Choice,
    Envelope,
    OpenAIBody,
    OpenAIReply,
    check_total_tokens,
)
from latentserve.service.engine.errors import RequestError
from latentserve.service.engine.request import Event, Request, Token
from latentserve.service.engine.validation import check_token_ids

router = Router(Access.KEY, tags=["OpenAI"], route_class=BodyRoute)

DEFAULT_MAX_TOKENS = 16  # OpenAI's

SeveralTexts = Annotated[List[Text], Field(max_length=MAX_SEQUENCES)]
SeveralIdLists = Annotated[List[List[Int32]], Field(max_length=MAX_SEQUENCES)]


class CompletionBody(OpenAIBody):
    model_config = example(prompt="The capital of France is", max_tokens=8)
    unsupported = UNSUPPORTED | {"reasoning_effort": ("none",)}

    prompt: Text | List[Int32] | SeveralTexts | SeveralIdLists
    suffix: Text = Field("", description="What follows the answer, for a model that can fill in the middle")
    echo: bool = False
    logprobs: Annotated[TopLogprobs | None, BeforeValidator(lambda raw: None if raw is False else raw)] = None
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


class TextToken(NamedTuple):
    """A token of an echoed prompt or of an answer, with what its entry in `logprobs` needs."""

    id: int
    score: Token | None  # its logprobs. A prompt's first token has none.
    starts_text: bool  # whether it is a text's first token, whose leading space some tokenizers drop
    has_text: bool  # whether it adds to the choice's text


class TextOffsets:
    """Counts where each token starts in a choice's text, in characters."""

    def __init__(self, withheld: str) -> None:
        self.withheld = withheld.encode()  # the first token may begin with it, and the text does not
        self.decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self.length = 0

    def advance(self, data: bytes) -> int:
        """Add a token's bytes, and return its offset."""
        start = self.length
        self.length += len(self.decoder.decode(data.removeprefix(self.withheld)))
        self.withheld = b""
        return start


PromptReader: TypeAlias = Callable[[str | list[int]], tuple[list[int], str]]


def _prompt_reader(service: Service, body: CompletionBody, has_grammar: bool) -> PromptReader:
    """Return the function that gives a prompt's tokens, and the text that they leave as the request's `withheld`."""
    if not body.suffix:
        return lambda prompt: (tokenize_prompt(service, prompt, body.add_special_tokens), "")
    if body.echo:
        raise RequestError("echo", "echo cannot be used with suffix. Leave one out.")
    fim = fim_format(service, "suffix")
    suffix = tokenize_within_context(service, body.suffix, "suffix", fim.encode)

    def tokenize(prefix: str) -> list[int]:
        return fim.prompt(fim.encode(prefix), suffix)

    def read(prefix: str | list[int]) -> tuple[list[int], str]:
        if not isinstance(prefix, str):
            return fim.prompt(prefix, suffix), ""
        withheld = "" if has_grammar else fim.withheld(prefix)
        return tokenize_within_context(service, prefix.removesuffix(withheld), "prompt", tokenize), withheld

    return read


def _build_requests(service: Service, body: CompletionBody, fields: Json) -> Iterator[Request]:
    """Yield a request for each prompt."""
    prompts = body.prompts()
    sampling = body.sampling(service.engine.sampling_defaults)
    read_prompt = _prompt_reader(service, body, has_grammar="grammar" in fields)
    by_length: dict[int, Request] = {}  # prompts of one length share their mask, which can be large
    total_tokens = 0
    for index, prompt in enumerate(prompts):
        check_cancelled()
        try:
            ids, withheld = read_prompt(prompt)
            if len(ids) not in by_length:
                by_length[len(ids)] = build_generation_request(service, body, Prompt(ids), **fields)
            check_token_ids("prompt", ids, service.engine.decoder.spec.vocab_size)
        except RequestError as error:
            if len(prompts) == 1 or error.field != "prompt":
                raise
            raise RequestError(f"prompt[{index}]", f"In prompt[{index}]: {error}", error.code) from error
        # Without a seed, a prompt that is listed twice must still get two different answers.
        seed = body.seed if body.seed is not None else (sampling.seed or 0) + index
        request = replace(by_length[len(ids)], prompt=ids, withheld=withheld, sampling=replace(sampling, seed=seed))
        total_tokens += body.n * len(ids)
        check_total_tokens(total_tokens, request)
        yield request


class CompletionReply(OpenAIReply):
    id_prefix = "cmpl"
    body_object = "text_completion"
    chunk_object = "text_completion"

    def __init__(self, service: Service, body: CompletionBody, grammar_fields: Json) -> None:
        prompts = body.prompts()
        if len(prompts) * body.n > MAX_SEQUENCES:
            raise RequestError("n", f"{len(prompts)} prompts times n = {body.n} is over the limit of {MAX_SEQUENCES}.")
        self.echo = body.echo
        self.return_logprobs = body.logprobs is not None or bool(body.top_logprobs or body.logprob_token_ids)
        top_logprobs = max(body.logprobs or 0, body.top_logprobs)
        fields = {"max_tokens": body.max_tokens_or(DEFAULT_MAX_TOKENS), "top_logprobs": top_logprobs, **grammar_fields}
        if self.echo and self.return_logprobs:
            fields["prompt_logprobs"] = max(top_logprobs, body.logprob_fields()["prompt_logprobs"] or 0)
        if body.suffix:
            fields["stop_token_ids"] = fim_format(service, "suffix").stop_token_ids.union(body.stop_token_ids)
        super().__init__(service, body, list(_build_requests(service, body, fields)))
        self.prompts = [prompt for prompt in prompts for _ in range(body.n)]  # of each choice, as the client sent it
        self.offsets = [TextOffsets(completion.request.withheld) for completion in self.completions]

    def full_body(self) -> Json:
        return self.body_of(
            self._choice(index, completion.text, completion.tokens, is_first=True)
            for index, completion in enumerate(self.completions)
        )

    def event_chunks(self, index: int, event: Event) -> Iterable[Json]:
        is_first = len(self.completions[index].pieces) == 1
        yield self.chunk_of(self._choice(index, event.text, [event.token] if event.token else [], is_first))

    def _choice(self, index: int, text: str, tokens: Sequence[Token], is_first: bool) -> Json:
        """Return a whole choice, or one chunk's part of it. Only the first part has the prompt."""
        completion = self.completions[index]
        echoes = is_first and self.echo
        fields: Json = {
            "text": self._prompt_text(index) + text if echoes else text,
            "logprobs": None,
            "seed": completion.request.sampling.seed,
        }
        if self.return_logprobs:
            entries = self._prompt_tokens(index) if echoes else []
            for token in tokens:
                starts_text = token is completion.opener
                has_text = token.id not in self.textless_ids
                entries.append(TextToken(token.id, token, starts_text, has_text))
            fields["logprobs"] = self._logprobs(entries, self.offsets[index])
        if is_first and self.return_token_ids:
            fields["prompt_token_ids"] = completion.request.prompt
        return self.choice(index, completion.finish_reason, tokens, **fields)

    def _prompt_text(self, index: int) -> str:
        prompt = self.prompts[index]
        if isinstance(prompt, str):
            return prompt
        return self.tokenizer.decode(prompt, skip_special_tokens=False) if self.tokenizer else ""

    def _prompt_tokens(self, index: int) -> list[TextToken]:
        """Return an echoed prompt's tokens. A BOS that the tokenizer added has no text, so the next starts the text."""
        prompt = self.prompts[index]
        completion = self.completions[index]
        ids = completion.request.prompt
        num_top = completion.request.top_logprobs  # `prompt_logprobs` may have asked for more
        scores = [None, *(score._replace(top=score.top[:num_top]) for score in completion.prompt_scores)]
        client_sent_first_token = not isinstance(prompt, str) or prompt.encode().startswith(self.token_bytes(ids[0]))
        start = 1 if ids[0] in self.textless_ids and not client_sent_first_token else 0
        return [
            TextToken(token_id, scores[position], starts_text=position == start, has_text=position >= start)
            for position, token_id in enumerate(ids)
        ]

    def _logprobs(self, tokens: list[TextToken], offsets: TextOffsets) -> Json:
        token_bytes = (self.token_bytes(token.id, token.starts_text) if token.has_text else b"" for token in tokens)
        return {
            "tokens": [self.token_text(token.id, token.starts_text) for token in tokens],
            "token_logprobs": [token.score.logprob if token.score else None for token in tokens],
            "top_logprobs": map(self._top_logprobs, tokens),
            "text_offset": list(map(offsets.advance, token_bytes)),
        }

    def _top_logprobs(self, token: TextToken) -> dict[str, float] | None:
        if token.score is None:
            return None
        by_text: dict[str, float] = {}
        # Of two tokens with the same text the first stays, which among the likeliest is the likelier.
        for token_id, logprob in (*token.score.top, (token.score.id, token.score.logprob)):
            by_text.setdefault(self.token_text(token_id, token.starts_text), logprob)
        return by_text


@router.post("/v1/completions", response_model=Completions, responses=STREAM_RESPONSES)
async def completions(body: CompletionBody, service: ServiceDep, job: JobDep) -> Response:
    """Continue one prompt or several, up to any `suffix`. With `echo` and `logprobs`, score them too."""
    service.check_model(body.model)
    return await job.prepare(CompletionReply, service, body, await grammar_fields(service, job, body))
