"""The model's tokenizer, as vLLM offers it."""

from collections import Counter
from typing import Any

from fastapi import APIRouter, Response
from pydantic import BaseModel, ConfigDict, Field

from latentserve.service.api.core.bodies import Index, LenientBody, List, Text
from latentserve.service.api.core.fields import check_one_prompt
from latentserve.service.api.core.foreign_fields import MODEL_INPUTS
from latentserve.service.api.core.messages import Messages
from latentserve.service.api.core.names import Id
from latentserve.service.api.core.prompts import check_size
from latentserve.service.api.core.route import Route
from latentserve.service.api.core.service import PROMPT_TOKEN_BYTES, Served, Service
from latentserve.service.api.http.encoding import JsonAnswer
from latentserve.service.api.http.jobs import ThisJob
from latentserve.service.api.openai.tools import Templating
from latentserve.service.engine.validation import check_token_ids

router = APIRouter(tags=["Tokenizer"], route_class=Route)

MAX_TOKENS = 2**20  # to join


class TokenizeBody(Templating):
    model_config = ConfigDict(json_schema_extra={"examples": [{"prompt": "Hello, world"}]})
    foreign = MODEL_INPUTS

    model: Id | None = None
    prompt: Text | None = None
    messages: Messages | None = None
    add_special_tokens: bool | None = Field(None, description="By default, for a prompt but not for messages")
    return_token_strs: bool = False
    return_offsets: bool = Field(False, description="Each token's start and end in the text, in characters")
    chat_template: None = Field(None, description="Not supported")


class Tokenized(BaseModel):
    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: list[str] | None
    offsets: list[tuple[int, int]] | None = None
    text: str | None = Field(None, description="The rendered chat, which the offsets of messages count in")


@router.post("/tokenize", response_model=Tokenized)
async def tokenize(body: TokenizeBody, service: Served, job: ThisJob) -> Response:
    service.check_model(body.model)
    check_one_prompt(body.prompt, body.messages)
    (ids, placed), tokenizer = await job.prepare(_tokenized, service, body), service.tokenizer("prompt")
    job.hold(PROMPT_TOKEN_BYTES * len(ids) * (4 if placed else 1))
    pieces = (tokenizer.token_bytes(id).decode(errors="replace") for id in ids) if body.return_token_strs else None
    context = service.engine.max_model_len
    return JsonAnswer({"count": len(ids), "max_model_len": context, "tokens": ids, "token_strs": pieces} | placed)


def _tokenized(service: Service, body: TokenizeBody) -> tuple[list[int], dict[str, Any]]:
    """The ids, and the fields for their offsets."""
    field, text = (
        ("messages", body.chat(body.messages).prompt(service)) if body.messages else ("prompt", body.prompt or "")
    )
    check_size(text, field)
    tokenizer, quoting = service.tokenizer(field), service.dialect(field).quoting
    framed = body.messages is None if body.add_special_tokens is None else body.add_special_tokens
    own = quoting.encode(text)
    before, after = tokenizer.frame_for(own) if framed else ([], [])
    ids = [*before, *own, *after]
    if not body.return_offsets:
        return ids, {}
    text, offsets = quoting.offsets(text)
    placed = {"offsets": iter([*[(0, 0)] * len(before), *offsets, *[(len(text), len(text))] * len(after)])}
    return ids, placed | ({"text": text} if body.messages else {})


class DetokenizeBody(LenientBody):
    model_config = ConfigDict(json_schema_extra={"examples": [{"tokens": [40, 41, 42]}]})

    model: Id | None = None
    tokens: List[Index] = Field(max_length=MAX_TOKENS)


class Detokenized(BaseModel):
    prompt: str


@router.post("/detokenize", response_model=Detokenized)
async def detokenize(body: DetokenizeBody, service: Served, job: ThisJob) -> Response:
    service.check_model(body.model)
    job.hold(3 * await job.prepare(_text_bytes, service, body.tokens))  # with its JSON, and the copy that is sent
    return JsonAnswer({"prompt": await job.prepare(_text, service, body.tokens)})


def _text_bytes(service: Service, ids: list[int]) -> int:
    """Return the size of the ids' text, without making it."""
    check_token_ids("tokens", ids, service.engine.decoder.spec.vocab_size)
    tokenizer = service.tokenizer("tokens")
    return sum(len(tokenizer.token_bytes(id)) * count for id, count in Counter(ids).items())


def _text(service: Service, ids: list[int]) -> str:
    return service.tokenizer("tokens").decode(ids, skip_special_tokens=False)


class TokenizerInfo(BaseModel):
    tokenizer_class: str = "PreTrainedTokenizerFast"
    bos_token: str | None
    eos_token: str | None
    pad_token: str | None
    chat_template: str | None
    model_max_length: int


@router.get("/tokenizer_info")
async def tokenizer_info(service: Served) -> TokenizerInfo:
    tokenizer = service.tokenizer("/tokenizer_info")
    return TokenizerInfo(
        bos_token=tokenizer.bos_token,
        eos_token=tokenizer.eos_token,
        pad_token=tokenizer.pad_token,
        chat_template=tokenizer.chat_template,
        model_max_length=service.engine.max_model_len,
    )
