"""POST /tokenize, POST /detokenize and GET /tokenizer_info, as vLLM has them."""

from collections import Counter

from fastapi import Response
from pydantic import BaseModel, Field

from latentserve.service.api.core.bodies import Id, Int32, LenientBody, List, Text, example
from latentserve.service.api.core.fields import check_one_prompt
from latentserve.service.api.core.foreign_fields import FOREIGN_INPUT_FIELDS
from latentserve.service.api.core.messages import Messages
from latentserve.service.api.core.prompts import check_text_size
from latentserve.service.api.core.route import BodyRoute, JobDep, ServiceDep
from latentserve.service.api.core.service import Service
from latentserve.service.api.core.state import PROMPT_TOKEN_BYTES
from latentserve.service.api.http.encoding import Json, JsonResponse
from latentserve.service.api.http.routing import Access, Router
from latentserve.service.api.openai.tools import TemplateFields
from latentserve.service.engine.validation import check_token_ids

router = Router(Access.KEY, tags=["Tokenizer"], route_class=BodyRoute)

MAX_DETOKENIZED = 2**20  # tokens


class TokenizeBody(TemplateFields):
    model_config = example(prompt="Hello, world")
    foreign = FOREIGN_INPUT_FIELDS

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
async def tokenize(body: TokenizeBody, service: ServiceDep, job: JobDep) -> Response:
    """Return the token ids of a text, or of a chat after its template."""
    service.check_model(body.model)
    check_one_prompt(body.prompt, body.messages)
    ids, offset_fields = await job.prepare(_tokenize, service, body)
    job.charge(PROMPT_TOKEN_BYTES * len(ids) * (4 if body.return_offsets else 1))
    tokenizer = service.tokenizer("prompt")
    token_strs = (tokenizer.token_bytes(token_id).decode(errors="replace") for token_id in ids)
    return JsonResponse(
        {
            "count": len(ids),
            "max_model_len": service.engine.max_model_len,
            "tokens": ids,
            "token_strs": token_strs if body.return_token_strs else None,
            **offset_fields,
        }
    )


def _tokenize(service: Service, body: TokenizeBody) -> tuple[list[int], Json]:
    """Return the token ids, and the response's fields for `return_offsets`."""
    field = "messages" if body.messages else "prompt"
    text = body.chat_of(body.messages).prompt_text(service) if body.messages else body.prompt or ""
    check_text_size(text, field)
    quoting = service.chat_format(field).quoting
    text_ids = quoting.encode(text)
    add_special_tokens = body.add_special_tokens
    if add_special_tokens is None:
        add_special_tokens = body.messages is None
    prefix, suffix = service.tokenizer(field).special_tokens_around(text_ids) if add_special_tokens else ([], [])
    ids = [*prefix, *text_ids, *suffix]
    if not body.return_offsets:
        return ids, {}
    text, text_offsets = quoting.offsets(text)
    offsets = [(0, 0)] * len(prefix) + list(text_offsets) + [(len(text), len(text))] * len(suffix)
    fields: Json = {"offsets": iter(offsets)}
    if body.messages:
        fields["text"] = text
    return ids, fields


class DetokenizeBody(LenientBody):
    model_config = example(tokens=[40, 41, 42])

    model: Id | None = None
    tokens: List[Int32] = Field(max_length=MAX_DETOKENIZED)


class Detokenized(BaseModel):
    prompt: str


@router.post("/detokenize", response_model=Detokenized)
async def detokenize(body: DetokenizeBody, service: ServiceDep, job: JobDep) -> Response:
    """Return the text of token ids, with that of special tokens."""
    service.check_model(body.model)
    text_bytes = await job.prepare(_text_bytes, service, body.tokens)
    job.charge(3 * text_bytes)  # the text, its JSON, and the copy that is sent
    return JsonResponse({"prompt": await job.prepare(_detokenize, service, body.tokens)})


def _text_bytes(service: Service, ids: list[int]) -> int:
    """Return the size of the ids' text, without making it."""
    check_token_ids("tokens", ids, service.engine.decoder.spec.vocab_size)
    tokenizer = service.tokenizer("tokens")
    return sum(len(tokenizer.token_bytes(token_id)) * count for token_id, count in Counter(ids).items())


def _detokenize(service: Service, ids: list[int]) -> str:
    return service.tokenizer("tokens").decode(ids, skip_special_tokens=False)


class TokenizerInfo(BaseModel):
    tokenizer_class: str = "PreTrainedTokenizerFast"
    bos_token: str | None
    eos_token: str | None
    pad_token: str | None
    chat_template: str | None
    model_max_length: int


@router.get("/tokenizer_info")
async def tokenizer_info(service: ServiceDep) -> TokenizerInfo:
    """Return the special tokens and the chat template."""
    tokenizer = service.tokenizer("/tokenizer_info")
    return TokenizerInfo(
        bos_token=tokenizer.bos_token,
        eos_token=tokenizer.eos_token,
        pad_token=tokenizer.pad_token,
        chat_template=tokenizer.chat_template,
        model_max_length=service.engine.max_model_len,
    )
