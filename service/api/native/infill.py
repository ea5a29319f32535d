"""POST /infill: fill in the middle, with the fields of llama.cpp's server, as its editor plugins send them."""

import re
import time
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, Literal

from anyio.from_thread import check_cancelled
from fastapi import Response
from pydantic import BaseModel, ConfigDict, Field, field_validator

from latentserve.model.chat.fim import FimFormat, SourceFile
from latentserve.service.api.core.bodies import Id, LenientBody, List, Name, Text, example
from latentserve.service.api.core.fields import GenerationFields
from latentserve.service.api.core.prompts import (
    MAX_TEXT_BYTES,
    Prompt,
    build_generation_request,
    fim_format,
    grammar_fields,
)
from latentserve.service.api.core.reply import STREAM_RESPONSES, Reply
from latentserve.service.api.core.route import BodyRoute, JobDep, ServiceDep
from latentserve.service.api.core.service import Service
from latentserve.service.api.http.encoding import Json
from latentserve.service.api.http.routing import Access, Router
from latentserve.service.engine.errors import RequestError
from latentserve.service.engine.request import Event, Sampling

router = Router(Access.KEY, tags=["Generate"], route_class=BodyRoute)

MAX_CHUNKS = 1024
MAX_NAMES = 64  # in `samplers`, and in `response_fields`
ANSWER_SHARE = 1 / 4  # of the context, kept free for the answer unless `n_predict` is less
SUFFIX_SHARE = 1 / 4  # of the room for code, when both the prefix and the suffix must be cut

# The options that have no effect if `samplers` leaves their sampler out.
WITHOUT_SAMPLER: dict[str, dict[str, Any]] = {
    "penalties": {"repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0},
    "top_k": {"top_k": 0},
    "top_p": {"top_p": 1.0},
    "min_p": {"min_p": 0.0},
    "temperature": {"temperature": 1.0},
}
# The last four do nothing without fields that are refused by name.
Sampler = Literal["penalties", "top_k", "top_p", "min_p", "temperature", "infill", "dry", "top_n_sigma", "typ_p", "xtc"]


class Chunk(LenientBody):
    """A part of another file, which the editor offers as context."""

    text: Text
    filename: Id = "untitled"


class InfillBody(GenerationFields):
    model_config = ConfigDict(extra="ignore") | example(
        input_prefix="def add(a, b):\n", input_suffix="\n\nprint(add(1, 2))\n", n_predict=16
    )
    unsupported = dict.fromkeys(["top_logprobs"], (False,))

    input_prefix: Text
    input_suffix: Text
    prompt: Text = Field("", description="The cursor's line up to the cursor, which follows input_prefix")
    input_extra: List[Chunk] = Field([], max_length=MAX_CHUNKS)
    n_predict: int = Field(-1, ge=-1, description="The most tokens. -1 is up to the context's end.")
    n_indent: int = Field(0, ge=0, description="The answer ends before a line that is indented by less")
    t_max_predict_ms: float = Field(0, description="If above 0, the answer ends with the first line to end after it")
    samplers: List[Sampler] | None = Field(None, max_length=MAX_NAMES, description="Those in use. infill is greedy.")
    response_fields: List[Name] = Field([], max_length=MAX_NAMES, description="Return only these, as timings/prompt_n")

    @field_validator("model")
    @classmethod
    def _empty_means_default(cls, name: str | None) -> str | None:
        return name or None  # llama.vim sends "" unless it is given a name

    def sampling(self, server_defaults: Mapping[str, Any]) -> Sampling:
        sampling = super().sampling(server_defaults)
        if self.samplers is None:
            return sampling
        for name in WITHOUT_SAMPLER.keys() - set(self.samplers):
            sampling = replace(sampling, **WITHOUT_SAMPLER[name])
        # llama.cpp's infill sampler keeps only the few likeliest tokens. Greedy decoding is our nearest.
        return replace(sampling, temperature=0.0) if "infill" in self.samplers else sampling


class Infilled(BaseModel):
    content: str
    tokens: list[int]
    stop: bool = Field(description="False in a stream's chunks, but for the last")
    stop_type: Literal["eos", "word", "limit"]
    stopping_word: str
    truncated: bool = Field(description="Whether some of the input was left out, to fit the context")
    model: str
    tokens_evaluated: int
    tokens_cached: int
    tokens_predicted: int
    timings: dict[str, float]
    system_fingerprint: str
    seed: int


def fit_prompt(fim: FimFormat, body: InfillBody, withheld: str, max_length: int) -> tuple[list[int], bool]:
    """Return a prompt of at most `max_length` tokens, and whether any input was left out of it.

    The first chunks go first, and then the code that is farthest from the cursor.
    """
    texts = [body.input_prefix, body.prompt, body.input_suffix]
    texts += (chunk.filename + chunk.text for chunk in body.input_extra)
    size = sum(len(text.encode()) for text in texts)
    if size > MAX_TEXT_BYTES:
        problem = f"The code and its chunks have {size} bytes of UTF-8, and the limit is {MAX_TEXT_BYTES}."
        raise RequestError("input_prefix", f"{problem} Send less of them.")
    prefix = fim.encode((body.input_prefix + body.prompt).removesuffix(withheld))
    suffix = fim.encode(body.input_suffix)

    room = max(0, max_length - len(fim.prompt([], [])))
    if len(prefix) + len(suffix) > room:
        suffix = suffix[: max(int(SUFFIX_SHARE * room), room - len(prefix))]
        num_dropped = max(0, len(prefix) + len(suffix) - room)
        return fim.prompt(prefix[num_dropped:], suffix), True

    room = max_length - len(fim.prompt(prefix, suffix, files=[[]]))
    files: list[list[int]] = []
    for chunk in reversed(body.input_extra):
        check_cancelled()
        file = fim.encode_file(SourceFile(chunk.filename, chunk.text))
        room -= len(file)
        if room < 0:
            break
        files.insert(0, file)
    return fim.prompt(prefix, suffix, files), len(files) < len(body.input_extra)


class LineLimits:
    """Ends a text at the start of a line: one that is indented too little, or any once the time is up."""

    def __init__(self, min_indent: int) -> None:
        self.min_indent = min_indent
        self.reached = False
        self._indent: str | None = None  # held back until its line has more. None once it has, and in the first line.

    def read(self, text: str, *, out_of_time: bool, last: bool) -> str:
        """Take more of the text, and return what is certain to be within the limits."""
        kept = ""
        for part in re.findall(r"[ \t]+|\n|[^ \t\n]+", text):
            if self._indent is not None:
                if part[0] in " \t":
                    self._indent += part
                    continue
                if len(self._indent) < self.min_indent and not part.isspace():
                    self.reached = True
                    return kept
                kept += self._indent
            kept += part
            self._indent = "" if part == "\n" else None
            if part == "\n" and out_of_time:
                self.reached = True
                return kept
        return kept + (self._indent or "") if last else kept


class InfillReply(Reply):
    """The reply of /infill. Each chunk of a stream has one token, and a last one has the summary."""

    ends_with_done = False

    def __init__(self, service: Service, body: InfillBody, grammar_fields: Json) -> None:
        fim = fim_format(service, "input_suffix")
        context = service.engine.max_model_len
        max_tokens = context if body.n_predict < 0 else body.n_predict
        answer_tokens = min(max_tokens, int(ANSWER_SHARE * context))
        withheld = "" if grammar_fields else fim.withheld(body.input_prefix + body.prompt)
        prompt, self.truncated = fit_prompt(fim, body, withheld, context - answer_tokens)
        stop_token_ids = fim.stop_token_ids.union(body.stop_token_ids)
        fields = {"max_tokens": max_tokens, "stop_token_ids": stop_token_ids, "withheld": withheld}
        request = build_generation_request(service, body, Prompt(prompt), **fields, **grammar_fields)
        super().__init__(service, [request], body.stream)
        self.completion = self.completions[0]
        self.response_fields = body.response_fields
        self.line_limits = LineLimits(body.n_indent)
        self.max_predict_seconds = body.t_max_predict_ms / 1000

    def amended(self, event: Event) -> Event:
        seconds = time.monotonic() - self.log.arrival_time - self.first_token_seconds
        out_of_time = bool(self.completion.tokens) and 0 < self.max_predict_seconds < seconds
        text = self.line_limits.read(event.text, out_of_time=out_of_time, last=bool(event.finish_reason))
        if self.line_limits.reached:
            return replace(event, text=text, finish_reason="length", stop=None)
        return replace(event, text=text)

    def full_body(self) -> Json:
        return self._summary(self.completion.text, [token.id for token in self.completion.tokens])

    def event_chunks(self, index: int, event: Event) -> Iterable[Json]:
        return [{"content": event.text, "tokens": [event.token.id] if event.token else [], "stop": False}]

    def closing_chunks(self) -> Iterable[Json]:
        return [self._summary("", [])]

    def _summary(self, content: str, token_ids: list[int]) -> Json:
        counts = self.token_counts()
        stop_type = "word" if self.completion.stop else "eos"
        timings = {
            "cache_n": counts.cached_tokens,
            **_timings("prompt", counts.prompt_tokens - counts.cached_tokens, self.first_token_seconds),
            **_timings("predicted", counts.completion_tokens, self.total_seconds - self.first_token_seconds),
        }
        summary = {
            "content": content,
            "tokens": token_ids,
            "stop": True,
            "stop_type": "limit" if self.completion.finish_reason == "length" else stop_type,
            "stopping_word": self.completion.stop or "",
            "truncated": self.truncated,
            "model": self.model_name,
            "tokens_evaluated": counts.prompt_tokens,
            "tokens_cached": counts.cached_tokens,
            "tokens_predicted": counts.completion_tokens,
            "timings": timings,
            **self.provenance(),
        }
        if not self.response_fields:
            return summary
        by_path = summary | {f"timings/{name}": value for name, value in timings.items()}
        return {path: by_path[path] for path in self.response_fields if path in by_path}


def _timings(phase: str, num_tokens: int, seconds: float) -> dict[str, float]:
    return {
        f"{phase}_n": num_tokens,
        f"{phase}_ms": 1000 * seconds,
        f"{phase}_per_token_ms": 1000 * seconds / num_tokens if num_tokens else 0.0,
        f"{phase}_per_second": num_tokens / seconds if seconds else 0.0,
    }


@router.post("/infill", response_model=Infilled, responses=STREAM_RESPONSES)
async def infill(body: InfillBody, service: ServiceDep, job: JobDep) -> Response:
    """Write the code that belongs between a prefix and a suffix. The model needs tokens for filling in the middle."""
    service.check_model(body.model)
    return await job.prepare(InfillReply, service, body, await grammar_fields(service, job, body))
