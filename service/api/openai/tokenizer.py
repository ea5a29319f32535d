"""The model's tokenizer, as vLLM offers it."""

from fastapi import APIRouter
from pydantic import BaseModel, ConfigDict, Field

from latentserve.service.api.core.fields import Index, LenientBody, List, Messages, Text, check_one_prompt
from latentserve.service.api.core.service import Served
from latentserve.service.api.openai.chat import Templating
from latentserve.service.engine.request import RequestError
from latentserve.service.engine.validation import check_token_ids

router = APIRouter(tags=["Tokenizer"])

MAX_TEXT = 2**20  # characters to tokenize, or tokens to join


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


@router.post("/tokenize")
def tokenize(body: TokenizeBody, service: Served) -> Tokenized:
    service.check_model(body.model)
    check_one_prompt(body.prompt, body.messages)
    field, text = ("messages", body.render(service, body.messages)) if body.messages else ("prompt", body.prompt or "")
    if len(text) > MAX_TEXT:
        raise RequestError(field, f"{field} has {len(text)} characters, and the limit is {MAX_TEXT}. Send it in parts.")
    tokenizer, special = service.tokenizer(field), body.add_special_tokens
    ids = tokenizer.encode(text, body.messages is None if special is None else special)
    pieces = [tokenizer.token_bytes(id).decode(errors="replace") for id in ids] if body.return_token_strs else None
    return Tokenized(count=len(ids), max_model_len=service.engine.max_model_len, tokens=ids, token_strs=pieces)


class DetokenizeBody(LenientBody):
    model_config = ConfigDict(json_schema_extra={"examples": [{"tokens": [40, 41, 42]}]})

    model: str | None = None
    tokens: List[Index] = Field(max_length=MAX_TEXT)


class Detokenized(BaseModel):
    prompt: str


@router.post("/detokenize")
def detokenize(body: DetokenizeBody, service: Served) -> Detokenized:
    service.check_model(body.model)
    check_token_ids("tokens", body.tokens, service.engine.decoder.config.vocab_size)
    return Detokenized(prompt=service.tokenizer("tokens").decode(body.tokens, skip_special_tokens=False))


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
