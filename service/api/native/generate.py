"""POST /generate."""

import math
from collections.abc import Iterable, Sequence
from typing import Literal

import numpy as np
from anyio.lowlevel import checkpoint
from fastapi import Response
from pydantic import BaseModel, Field
from torch import Tensor

from latentserve.service.api.core.bodies import example
from latentserve.service.api.core.fields import EXAMPLE_MESSAGES, LogprobFields, PromptFields
from latentserve.service.api.core.images import LoadedMessages
from latentserve.service.api.core.prompt_logprobs import PromptLogprobs, format_prompt_logprobs
from latentserve.service.api.core.prompts import build_generation_request, grammar_fields, load_messages, read_prompt
from latentserve.service.api.core.reply import STREAM_RESPONSES, Reply
from latentserve.service.api.core.route import BodyRoute, JobDep, ServiceDep
from latentserve.service.api.core.service import Service
from latentserve.service.api.http.encoding import Base64, Json
from latentserve.service.api.http.jobs import MAX_REQUEST_MEMORY
from latentserve.service.api.http.routing import Access, Router
from latentserve.service.engine.engine import Engine
from latentserve.service.engine.errors import RequestError
from latentserve.service.engine.execution.readout import output_width
from latentserve.service.engine.request import Event, Request, Token

router = Router(Access.KEY, tags=["Generate"], route_class=BodyRoute)

OUTPUT_DTYPE = np.dtype("<f4")
RUN_BYTES = 1024  # what a tensor takes besides its values. Each generated token has its own.


class GenerateBody(LogprobFields, PromptFields):
    model_config = example(messages=EXAMPLE_MESSAGES, max_tokens=32)

    max_tokens: int = Field(256, ge=0, description="A ceiling. 0 only scores the prompt")
    logprobs: bool = False
    return_hidden_states: bool = Field(False, description="After the final norm, for each token that is run")
    return_logits: bool = Field(False, description="Before any bias or penalty, for each token that is run")


class Alternative(BaseModel):
    token_id: int
    token: str
    logprob: float


class Usage(BaseModel):
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int


class Timings(BaseModel):
    first_token_seconds: float
    total_seconds: float
    tokens_per_second: float | None = Field(description="After the first token")


class EncodedTensor(BaseModel):
    shape: list[int] = Field(description="A row for each token of the prompt, and each generated one but the last")
    data: str = Field(description="Little-endian fp32, row after row, in base64")


class Generated(BaseModel):
    id: str
    text: str
    token_ids: list[int]
    prompt_token_ids: list[int]
    finish_reason: Literal["stop", "length"]
    usage: Usage
    timings: Timings
    system_fingerprint: str
    seed: int
    logprobs: list[float] | None = None
    top_logprobs: list[list[Alternative]] | None = None
    prompt_logprobs: PromptLogprobs | None = None
    hidden_states: EncodedTensor | None = None
    logits: EncodedTensor | None = None


def _encoded_tensor(runs: list[Tensor]) -> Json:
    """Return the JSON of a matrix that is given in runs of rows."""
    parts = (run.numpy().astype(OUTPUT_DTYPE, copy=False).data.cast("B") for run in runs)
    return {"shape": [sum(map(len, runs)), runs[0].shape[1]], "data": Base64(parts)}


def _output_bytes(engine: Engine, request: Request) -> int:
    """Return the most memory that a request's hidden states and logits can take. Refuses one that can never fit."""
    names = request.row_outputs
    num_prompt_tokens = len(request.prompt)
    num_later_rows = max(0, min(request.max_tokens, engine.max_model_len - num_prompt_tokens) - 1)
    row_bytes = sum(OUTPUT_DTYPE.itemsize * output_width(engine.decoder, name) for name in names)
    num_rows = num_prompt_tokens + num_later_rows
    num_bytes = num_rows * row_bytes + num_later_rows * len(names) * RUN_BYTES
    if num_bytes > MAX_REQUEST_MEMORY:
        raise RequestError(
            f"return_{names[-1]}",
            f"The {' and '.join(names)} of up to {num_rows} tokens take {math.ceil(num_bytes / 2**20)} MiB, and the "
            f"limit for requests is {MAX_REQUEST_MEMORY // 2**20} MiB. Shorten the prompt, or lower max_tokens.",
            "answer_too_large",
        )
    return num_bytes


class GenerateReply(Reply):
    """The reply of /generate. Each chunk of a stream has one token's fields, and the last also has the summary."""

    def __init__(self, service: Service, body: GenerateBody, loaded: LoadedMessages, grammar_fields: Json) -> None:
        prompt = read_prompt(service, body, loaded)
        fields = body.model_dump(include={"max_tokens", "return_hidden_states", "return_logits"}) | grammar_fields
        request = build_generation_request(service, body, prompt, new_text=bool(body.messages), **fields)
        super().__init__(service, [request], body.stream)
        self.completion = self.completions[0]
        self.return_top_logprobs = bool(body.top_logprobs or body.logprob_token_ids)
        self.return_logprobs = body.logprobs or self.return_top_logprobs
        self.prompt_logprobs = body.prompt_logprobs
        self.output_names = request.row_outputs
        self.output_bytes = _output_bytes(service.engine, request)
        self.echo = bool(self.output_names)  # the first chunk has the prompt's rows

    def full_body(self) -> Json:
        completion = self.completion
        outputs = {name: _encoded_tensor(completion.outputs[name]) for name in self.output_names}
        return self._token_fields(completion.text, completion.tokens) | self._summary() | outputs

    def event_chunks(self, index: int, event: Event) -> Iterable[Json]:
        chunk = self._token_fields(event.text, [event.token] if event.token else [])
        chunk["guessed"] = event.guessed
        if event.outputs:
            chunk |= {name: _encoded_tensor([event.outputs[name]]) for name in self.output_names}
        if event.finish_reason:
            chunk |= self._summary()
        yield chunk

    def _token_fields(self, text: str, tokens: Sequence[Token]) -> Json:
        fields: Json = {"text": text, "token_ids": [token.id for token in tokens]}
        if self.return_logprobs:
            fields["logprobs"] = [token.logprob for token in tokens]
        if self.return_top_logprobs:
            fields["top_logprobs"] = map(self._top_logprobs, tokens)
        return fields

    def _top_logprobs(self, token: Token) -> list[Json]:
        starts_text = token is self.completion.opener  # a first token, whose leading space the decoder may drop
        return [
            {"token_id": token_id, "token": self.token_text(token_id, starts_text), "logprob": logprob}
            for token_id, logprob in token.top
        ]

    def _summary(self) -> Json:
        completion = self.completion
        decode_seconds = self.total_seconds - self.first_token_seconds
        summary = {
            "id": f"gen-{self.log.id}",
            "prompt_token_ids": completion.request.prompt,
            "finish_reason": completion.finish_reason,
            "usage": self.token_counts()._asdict(),
            **self.provenance(),
            "timings": {
                "first_token_seconds": self.first_token_seconds,
                "total_seconds": self.total_seconds,
                "tokens_per_second": (len(completion.tokens) - 1) / decode_seconds if decode_seconds else None,
            },
        }
        if self.prompt_logprobs is not False:
            summary["prompt_logprobs"] = format_prompt_logprobs(completion, self.prompt_logprobs, self.tokenizer)
        return summary


@router.post("/generate", response_model=Generated, responses=STREAM_RESPONSES)
async def generate(body: GenerateBody, service: ServiceDep, job: JobDep) -> Response:
    """Continue a prompt or answer a chat, under any mask. With `stream`, the answer comes as server-sent events."""
    service.check_model(body.model)
    loaded = await load_messages(service, job, body, body.cache_salt)
    reply = await job.prepare(GenerateReply, service, body, loaded, await grammar_fields(service, job, body))
    job.charge(reply.output_bytes)
    await checkpoint()  # if the charge has cancelled this job, it ends here, before anything runs
    return reply
