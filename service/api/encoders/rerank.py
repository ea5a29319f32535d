"""POST /v1/rerank, /v2/rerank and /rerank."""

from collections.abc import Iterator
from typing import Annotated, Any

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, ConfigDict, Field

from latentserve.model.encoders import encoder
from latentserve.model.portable_math import exp
from latentserve.service.api.core.bodies import WHOLE, LenientBody, List, Text
from latentserve.service.api.core.route import Route
from latentserve.service.api.core.service import Served
from latentserve.service.api.encoders.shared import MAX_TEXTS, EncoderBody, encoded, tokenized, within_limit
from latentserve.service.api.http.encoding import JsonAnswer
from latentserve.service.api.http.jobs import ThisJob
from latentserve.service.engine.embedder import Embedder

router = APIRouter(tags=["Embeddings"], route_class=Route)
EXAMPLE: dict[str, Any] = {"query": "Which river runs through Paris?", "documents": ["The Seine does.", "It rains."]}


class Document(LenientBody):
    text: Text


class RerankBody(EncoderBody):
    model_config = ConfigDict(json_schema_extra={"examples": [EXAMPLE]})
    unsupported = {"add_special_tokens": (True,)}

    query: Text
    documents: List[Text | Document] = Field(min_length=1, max_length=MAX_TEXTS)
    top_n: Annotated[int, Field(ge=0), WHOLE] = Field(0, description="By default, all")
    return_documents: bool = True
    max_tokens_per_doc: Annotated[int, Field(ge=1), WHOLE] | None = Field(
        None, description="Cut each to this, and to what fits"
    )
    rank_fields: None = Field(None, description="Not supported")

    @property
    def texts(self) -> list[str]:
        return [one if isinstance(one, str) else one.text for one in self.documents]

    def pairs(self, embedder: Embedder) -> Iterator[encoder.EncoderInput]:
        marks = len(embedder.tokenizer.framed([], [])[0])
        prompt, room = dict(embedder.encoder.spec.prompts)[""], self.room(embedder, marks)
        (query,) = tokenized(embedder, [prompt + self.query], "query")
        self.check_fit("query", marks + len(query) + 1, embedder)  # a document needs one token at least
        for index, whole in enumerate(tokenized(embedder, self.texts, "documents")):
            document = whole[: self.max_tokens_per_doc]
            if not self.max_tokens_per_doc:
                self.check_fit(f"documents[{index}]", marks + len(query) + len(document), embedder)
            kept = len(query)
            if self.truncate_prompt_tokens is not None:  # the longer of the two is cut first
                kept = min(kept, max(room - len(document), (room + (len(query) > len(document))) // 2))
            yield encoder.EncoderInput(*embedder.tokenizer.framed(query[:kept], document[: room - kept]))


class Result(BaseModel):
    index: int
    relevance_score: float
    document: dict[str, str] | None = None


class Ranking(BaseModel):
    id: str
    model: str
    results: list[Result]
    usage: dict[str, int]
    system_fingerprint: str


@router.post("/rerank", include_in_schema=False)
@router.post("/v2/rerank", include_in_schema=False)
@router.post("/v1/rerank", response_model=Ranking)
async def rerank(body: RerankBody, service: Served, job: ThisJob, http: Request) -> Response:
    """Cohere's and Jina's, also at /v2/rerank and /rerank. A score is the sigmoid of the model's logit."""
    name, embedder = service.encoder("rerank", body.model)
    pairs, texts = await job.prepare(within_limit, body.pairs(embedder), "documents"), body.texts
    logits, tokens = await encoded(service, http, embedder, pairs)
    results = (
        {"index": index, "relevance_score": 1 / (1 + exp(min(-float(logits[index, 0]), 700)))}
        | ({"document": {"text": texts[index]}} if body.return_documents else {})
        for index in (-logits[:, 0]).argsort(kind="stable")[: body.top_n or None].tolist()
    )
    facts = {"usage": {"total_tokens": tokens}, "system_fingerprint": embedder.fingerprint.name}
    return JsonAnswer({"id": f"rerank-{http.scope['record'].id}", "model": name, "results": results} | facts)
