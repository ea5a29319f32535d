"""POST /v1/embeddings.

An input is a text or token ids. LangChain sends ids from OpenAI's vocabulary whatever the model, so ids that lack the
model's own special tokens are decoded with that vocabulary, and then treated as text.
"""

import base64
import functools
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import suppress
from typing import Annotated, Any, Literal

import tiktoken
from fastapi import Request, Response
from pydantic import BaseModel, Field, field_validator

from latentserve.model.encoders import encoder
from latentserve.service.api.core.bodies import WHOLE_NUMBER, Int32, List, Name, Text, example
from latentserve.service.api.core.route import BodyRoute, JobDep, ServiceDep
from latentserve.service.api.encoders.base import MAX_TEXTS, EncoderBody, collect_inputs, run_encoder, tokenize_texts
from latentserve.service.api.http.encoding import Json, JsonResponse
from latentserve.service.api.http.routing import Access, Router
from latentserve.service.engine.embedder import Embedder
from latentserve.service.engine.errors import RequestError
from latentserve.service.engine.validation import check_token_ids


class EmbeddingRoute(BodyRoute):
    task = "embedding"


router = Router(Access.KEY, tags=["Embeddings"], route_class=EmbeddingRoute)

DOWNLOAD_TIMEOUT = 20  # seconds that a request waits for OpenAI's vocabulary
IDS_ADVICE = (
    "Send text (in LangChain, check_embedding_ctx_length=False), or the model's ids with add_special_tokens: false."
)


class EmbeddingsBody(EncoderBody):
    model_config = example(input=["A river runs through Paris."])

    input: Text | List[Int32] | Annotated[List[Text | List[Int32]], Field(max_length=MAX_TEXTS)]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Annotated[int, Field(ge=1), WHOLE_NUMBER] | None = Field(None, description="Keep only the first values")
    prompt_name: Name = Field("", description="One of the model's own prompts, to put before each text")
    add_special_tokens: bool = Field(True, description="If false, texts and the model's own ids are taken as they are")
    normalize: bool | None = Field(None, description="Only what the model does")

    @field_validator("input", mode="before")
    @classmethod
    def _refuse_nulls(cls, raw: Any) -> Any:
        if isinstance(raw, list) and None in raw:
            field = f"input[{raw.index(None)}]"
            raise RequestError(field, f"{field} is null. Send a text in its place.")
        return raw

    def encoder_inputs(self, embedder: Embedder) -> Iterator[encoder.EncoderInput]:
        """Yield each input as token ids, truncated if the request allows, with the special tokens around it."""
        spec = embedder.encoder.spec
        self._check_output_options(embedder)
        prompt = self._prompt(embedder)
        prefix, suffix = embedder.tokenizer.special_tokens_around([]) if self.add_special_tokens else ([], [])
        max_tokens = self.max_text_tokens(embedder, len(prefix) + len(suffix))
        num_unpooled = 0  # leading tokens that pooling leaves out
        if prompt and not spec.pools_prompt:
            num_unpooled = len(prefix) + len(next(tokenize_texts(embedder, [prompt], "")))

        inputs = [
            self._text_or_bare_ids(given, f"input[{index}]", prefix, suffix)
            for index, given in enumerate(self._input_list())
        ]
        texts = [prompt + given if isinstance(given, str) else "" for given in inputs]
        for index, (given, text_ids) in enumerate(zip(inputs, tokenize_texts(embedder, texts, "input"), strict=True)):
            field = f"input[{index}]"
            ids = text_ids if isinstance(given, str) else given
            self.check_fit(field, len(prefix) + len(ids) + len(suffix), embedder)
            ids = prefix + ids[:max_tokens] + suffix
            if not ids:
                raise RequestError(field, f"{field} is empty. Send at least one token.")
            check_token_ids(field, ids, spec.model.vocab_size)
            unpooled = min(num_unpooled, len(ids) - 1) if isinstance(given, str) else 0
            yield encoder.EncoderInput(ids, unpooled=unpooled)

    def _check_output_options(self, embedder: Embedder) -> None:
        spec = embedder.encoder.spec
        if self.dimensions and self.dimensions > spec.width:
            raise RequestError("dimensions", f"dimensions is {self.dimensions}, and vectors have {spec.width}.")
        if self.normalize not in (None, spec.normalized):
            raise RequestError("normalize", "normalize differs from what the model does. Leave it out.")

    def _prompt(self, embedder: Embedder) -> str:
        prompts = dict(embedder.encoder.spec.prompts)
        if self.prompt_name not in prompts:
            known = ", ".join(filter(None, prompts)) or "none"
            raise RequestError("prompt_name", f"prompt_name is {self.prompt_name!a}, and the model has {known}.")
        return prompts[self.prompt_name]

    def _input_list(self) -> list[Any]:
        if self.input == []:
            raise RequestError("input", "input is empty. Send at least one text.")
        is_single = isinstance(self.input, str) or isinstance(self.input[0], int)
        return [self.input] if is_single else list(self.input)

    def _text_or_bare_ids(
        self, given: str | list[int], field: str, prefix: list[int], suffix: list[int]
    ) -> str | list[int]:
        """Return an input as text, or as the model's ids without the special tokens around them.

        Ids between the model's `prefix` and `suffix` are its own. Any others are OpenAI's, and are decoded to text.
        """
        if not given:
            return ""
        if isinstance(given, str) or not self.add_special_tokens:
            return given
        if not prefix and not suffix:
            problem = f"{field} could be this model's ids or OpenAI's, as the model adds no special tokens."
            raise RequestError(field, f"{problem} {IDS_ADVICE}")
        bare = given[len(prefix) : len(given) - len(suffix)]
        return bare if prefix + bare + suffix == given else _decode_openai_ids(given, field)


def _decode_openai_ids(ids: list[int], field: str) -> str:
    try:
        vocabulary = _openai_vocabulary().result(DOWNLOAD_TIMEOUT)
    except (OSError, ValueError) as error:
        if _openai_vocabulary().done():
            _openai_vocabulary.cache_clear()  # so that a later request tries again
        problem = "is taken for ids of OpenAI's cl100k_base, which the server could not download."
        raise RequestError(field, f"{field} {problem} {IDS_ADVICE}") from error
    with suppress(KeyError, OverflowError):
        text = vocabulary.decode(ids)
        if vocabulary.encode_ordinary(text) == ids:
            return text
    raise RequestError(field, f"{field} lacks the model's special tokens, and is no text in OpenAI's ids. {IDS_ADVICE}")


@functools.cache
def _openai_vocabulary() -> Future[tiktoken.Encoding]:
    """Start loading cl100k_base on a thread, as tiktoken downloads it on first use with no time limit."""
    future = Future[tiktoken.Encoding]()

    def load() -> None:
        try:
            future.set_result(tiktoken.get_encoding("cl100k_base"))
        except (OSError, ValueError) as error:
            future.set_exception(error)

    threading.Thread(target=load, daemon=True).start()
    return future


class Embeddings(BaseModel):
    object: Literal["list"]
    data: list[dict[str, Any]]
    model: str
    usage: dict[str, int]
    system_fingerprint: str


@router.post("/v1/embeddings", response_model=Embeddings)
async def embeddings(body: EmbeddingsBody, service: ServiceDep, job: JobDep, raw_request: Request) -> Response:
    """Embed texts, as OpenAI's route does. A vector has the same bits in any batch."""
    name, embedder = service.encoders["embedding"]
    inputs = await job.prepare(collect_inputs, body.encoder_inputs(embedder), "input")
    vectors, num_tokens = await run_encoder(service, raw_request, name, embedder, inputs)

    def entry(index: int, full_vector: encoder.Vectors) -> Json:
        vector = full_vector[: body.dimensions]
        if len(vector) < len(full_vector) and embedder.encoder.spec.normalized:
            vector = encoder.l2_normalize(vector)
        values = vector.tolist() if body.encoding_format == "float" else base64.b64encode(vector.tobytes()).decode()
        return {"object": "embedding", "index": index, "embedding": values}

    return JsonResponse(
        {
            "object": "list",
            "data": (entry(index, vector) for index, vector in enumerate(vectors)),
            "model": name,
            "usage": {"prompt_tokens": num_tokens, "total_tokens": num_tokens},
            "system_fingerprint": embedder.fingerprint.name,
        }
    )
