"""The model's tokenizer, as vLLM offers it."""

import sys

from fastapi import APIRouter, Response
from pydantic import BaseModel, ConfigDict, Field

from latentserve.service.api.core.encoding import JsonAnswer
from latentserve.service.api.core.fields import Index, LenientBody, List, Messages, Text, check_one_prompt
from latentserve.service.api.core.load import ThisJob
from latentserve.service.api.core.prompts import MAX_TEXT
from latentserve.service.api.core.route import Route
from latentserve.service.api.core.service import PROMPT_TOKEN_BYTES, Served, Service
from latentserve.service.api.openai.chat import Templating
from latentserve.service.engine.request import RequestError
from latentserve.service.engine.validation import check_token_ids

router = APIRouter(tags=["Tokenizer"], route_class=Route)

MAX_TOKENS = 2**20  # to join


class TokenizeBody(Templating):
    model_config = ConfigDict(json_schema_extra={"examples": [{"prompt": "Hello, world"}]})

    model: str | None = None
    prompt: Text | None = None
    messages: Messages | None = None
    add_special_tokens: bool | None = Field(None, description="By default, for a prompt but not for messages")
    return_token_strs: bool = False
    chat_template: None = Field(None, description="Not supported")


class Tokenized(BaseModel):
    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: list[str] | None


@router.post("/tokenize", response_model=Tokenized)
async def tokenize(body: TokenizeBody, service: Served, job: ThisJob) -> Response:
    service.check_model(body.model)
    check_one_prompt(body.prompt, body.messages)
    ids, tokenizer = await job.prepare(_token_ids, service, body), service.tokenizer("prompt")
    job.hold(PROMPT_TOKEN_BYTES * len(ids))
    pieces = (tokenizer.token_bytes(id).decode(errors="replace") for id in ids) if body.return_token_strs else None
    context = service.engine.max_model_len
    return JsonAnswer({"count": len(ids), "max_model_len": context, "tokens": ids, "token_strs": pieces})


def _token_ids(service: Service, body: TokenizeBody) -> list[int]:
    field, text = ("messages", body.render(service, body.messages)) if body.messages else ("prompt", body.prompt or "")
    if (size := len(text.encode())) > MAX_TEXT:
        raise RequestError(field, f"{field} has {size} bytes of UTF-8, and the limit is {MAX_TEXT}. Send it in parts.")
    special = body.messages is None if body.add_special_tokens is None else body.add_special_tokens
    return service.tokenizer(field).encode(text, special)


class DetokenizeBody(LenientBody):
    model_config = ConfigDict(json_schema_extra={"examples": [{"tokens": [40, 41, 42]}]})

    model: str | None = None
    tokens: List[Index] = Field(max_length=MAX_TOKENS)


class Detokenized(BaseModel):
    prompt: str


@router.post("/detokenize", response_model=Detokenized)
async def detokenize(body: DetokenizeBody, service: Served, job: ThisJob) -> Response:
    service.check_model(body.model)
    text = await job.prepare(_text, service, body.tokens)
    job.hold(3 * sys.getsizeof(text))  # with its JSON, and the copy that is being sent
    return JsonAnswer({"prompt": text})


def _text(service: Service, ids: list[int]) -> str:
    check_token_ids("tokens", ids, service.engine.decoder.config.vocab_size)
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
