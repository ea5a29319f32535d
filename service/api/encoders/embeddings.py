"""POST /v1/embeddings."""

import base64
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, ConfigDict, Field, field_validator

from latentserve.model.encoders import encoder
from latentserve.service.api.core.bodies import WHOLE, Index, List, Text
from latentserve.service.api.core.names import Name
from latentserve.service.api.core.route import Route
from latentserve.service.api.core.service import Served
from latentserve.service.api.encoders.openai_ids import ADVICE, text_of
from latentserve.service.api.encoders.shared import MAX_TEXTS, EncoderBody, encoded, tokenized, within_limit
from latentserve.service.api.http.encoding import JsonAnswer
from latentserve.service.api.http.jobs import ThisJob
from latentserve.service.engine.embedder import Embedder
from latentserve.service.engine.errors import RequestError
from latentserve.service.engine.validation import check_token_ids

router = APIRouter(tags=["Embeddings"], route_class=Route)


class EmbeddingsBody(EncoderBody):
    model_config = ConfigDict(json_schema_extra={"examples": [{"input": ["A river runs through Paris."]}]})

    input: Text | List[Index] | Annotated[List[Text | List[Index]], Field(max_length=MAX_TEXTS)]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Annotated[int, Field(ge=1), WHOLE] | None = Field(None, description="Keep only the first values")
    prompt_name: Name = Field("", description="One of the model's own prompts, to put before each text")
    add_special_tokens: bool = Field(True, description="If false, texts and the model's own ids are taken as they are")
    normalize: bool | None = Field(None, description="Only what the model does")

    @field_validator("input", mode="before")
    @classmethod
    def _has_no_null(cls, given: Any) -> Any:
        if isinstance(given, list) and None in given:
            raise RequestError(field := f"input[{given.index(None)}]", f"{field} is null. Send a text in its place.")
        return given

    def texts(self, embedder: Embedder) -> Iterator[encoder.EncoderInput]:
        spec, tokenizer, prompts = embedder.encoder.spec, embedder.tokenizer, dict(embedder.encoder.spec.prompts)
        if (self.dimensions or 0) > spec.width:
            raise RequestError("dimensions", f"dimensions is {self.dimensions}, and vectors have {spec.width}.")
        if self.normalize not in (None, spec.normalised):
            raise RequestError("normalize", "normalize differs from what the model does. Leave it out.")
        if (prompt := prompts.get(self.prompt_name)) is None:
            known = ", ".join(filter(None, prompts)) or "none"
            raise RequestError("prompt_name", f"prompt_name is {self.prompt_name!a}, and the model has {known}.")
        before, after = tokenizer.frame_for([]) if self.add_special_tokens else ([], [])
        room = self.room(embedder, len(before) + len(after))
        unpooled = 0 if spec.pools_prompt or not prompt else len(before) + len(next(tokenized(embedder, [prompt], "")))
        inputs = [self._read(one, f"input[{index}]", before, after) for index, one in enumerate(self._inputs)]
        own = tokenized(embedder, [prompt + one if isinstance(one, str) else "" for one in inputs], "input")
        for index, (one, ids) in enumerate(zip(inputs, own, strict=True)):
            ids = ids if isinstance(one, str) else one
            self.check_fit(f"input[{index}]", len(before) + len(ids) + len(after), embedder)
            if not (ids := before + ids[:room] + after):
                raise RequestError(f"input[{index}]", f"input[{index}] is empty. Send at least one token.")
            check_token_ids(f"input[{index}]", ids, spec.model.vocab_size)
            yield encoder.EncoderInput(ids, unpooled=min(unpooled * isinstance(one, str), len(ids) - 1))

    def _read(self, given: str | list[int], field: str, before: list[int], after: list[int]) -> str | list[int]:
        """Ids are the model's own if they have its special tokens around them, which are then taken off."""
        if not given or isinstance(given, str) or not self.add_special_tokens:
            return given or ""
        if not before + after:
            problem = f"{field} could be this model's ids or OpenAI's, as the model adds no special tokens."
            raise RequestError(field, f"{problem} {ADVICE}")
        inner = given[len(before) : len(given) - len(after)]
        return inner if before + inner + after == given else text_of(given, field)

    @property
    def _inputs(self) -> list[Any]:
        if not self.input and self.input != "":
            raise RequestError("input", "input is empty. Send at least one text.")
        return [self.input] if isinstance(self.input, str) or isinstance(self.input[0], int) else self.input


class Embeddings(BaseModel):
    object: Literal["list"]
    data: list[dict[str, Any]]
    model: str
    usage: dict[str, int]
    system_fingerprint: str


@router.post("/v1/embeddings", response_model=Embeddings)
async def embeddings(body: EmbeddingsBody, service: Served, job: ThisJob, http: Request) -> Response:
    """OpenAI's. A vector has the same bits in any batch."""
    name, embedder = service.encoder("embedding", body.model)
    vectors, tokens = await encoded(
        service, http, embedder, await job.prepare(within_limit, body.texts(embedder), "input")
    )

    def entry(index: int, vector: encoder.Vectors) -> dict[str, Any]:
        if len(own := vector[: body.dimensions]) < len(vector) and embedder.encoder.spec.normalised:
            own = encoder.at_unit_length(own)
        values = own.tolist() if body.encoding_format == "float" else base64.b64encode(own.tobytes()).decode()
        return {"object": "embedding", "index": index, "embedding": values}

    data, usage = (entry(*one) for one in enumerate(vectors)), {"prompt_tokens": tokens, "total_tokens": tokens}
    facts = {"model": name, "usage": usage, "system_fingerprint": embedder.fingerprint.name}
    return JsonAnswer({"object": "list", "data": data} | facts)
