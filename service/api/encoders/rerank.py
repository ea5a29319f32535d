"""POST /v1/rerank, /v2/rerank and /rerank: a cross-encoder scores each document against a query."""

from collections.abc import Iterator
from typing import Annotated

from fastapi import Request, Response
from pydantic import BaseModel, Field

from latentserve.model.encoders import encoder
from latentserve.model.portable_math import exp
from latentserve.service.api.core.bodies import WHOLE_NUMBER, LenientBody, List, Text, example
from latentserve.service.api.core.route import BodyRoute, JobDep, ServiceDep
from latentserve.service.api.encoders.base import MAX_TEXTS, EncoderBody, collect_inputs, run_encoder, tokenize_texts
from latentserve.service.api.http.encoding import Json, JsonResponse
from latentserve.service.api.http.routing import Access, Router
from latentserve.service.engine.embedder import Embedder


class RerankRoute(BodyRoute):
    task = "rerank"


router = Router(Access.KEY, tags=["Embeddings"], route_class=RerankRoute)


class Document(LenientBody):
    text: Text


class RerankBody(EncoderBody):
    model_config = example(query="Which river runs through Paris?", documents=["The Seine does.", "It rains."])
    unsupported = {"add_special_tokens": (True,)}

    query: Text
    documents: List[Text | Document] = Field(min_length=1, max_length=MAX_TEXTS)
    top_n: Annotated[int, Field(ge=0), WHOLE_NUMBER] = Field(0, description="By default, all")
    return_documents: bool = True
    max_tokens_per_doc: Annotated[int, Field(ge=1), WHOLE_NUMBER] | None = Field(
        None, description="Cut each document to this, and to what fits"
    )
    rank_fields: None = Field(None, description="Not supported")

    def document_texts(self) -> list[str]:
        return [document if isinstance(document, str) else document.text for document in self.documents]

    def encoder_inputs(self, embedder: Embedder) -> Iterator[encoder.EncoderInput]:
        """Yield the query paired with each document, as token ids with the special tokens around them."""
        special_ids, _ = embedder.tokenizer.with_special_tokens([], [])
        num_special = len(special_ids)
        max_tokens = self.max_text_tokens(embedder, num_special)
        default_prompt = dict(embedder.encoder.spec.prompts)[""]
        (query,) = tokenize_texts(embedder, [default_prompt + self.query], "query")
        self.check_fit("query", num_special + len(query) + 1, embedder)  # a document needs one token at least
        for index, ids in enumerate(tokenize_texts(embedder, self.document_texts(), "documents")):
            document = ids[: self.max_tokens_per_doc]
            if not self.max_tokens_per_doc:
                self.check_fit(f"documents[{index}]", num_special + len(query) + len(document), embedder)
            query_length = len(query)
            if self.truncate_prompt_tokens is not None:
                query_length = _truncated_query_length(len(query), len(document), max_tokens)
            document = document[: max_tokens - query_length]
            pair_ids, token_types = embedder.tokenizer.with_special_tokens(query[:query_length], document)
            yield encoder.EncoderInput(pair_ids, token_types)


def _truncated_query_length(query_length: int, document_length: int, max_tokens: int) -> int:
    """Return how many tokens the query keeps when it and a document must fit in `max_tokens`.

    The longer of the two is cut first. If both are cut, the longer keeps any odd token.
    """
    half = (max_tokens + 1) // 2 if query_length > document_length else max_tokens // 2
    return min(query_length, max(max_tokens - document_length, half))


def _sigmoid(logit: float) -> float:
    return 1 / (1 + exp(min(-logit, 700)))  # a larger exponent would overflow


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
async def rerank(body: RerankBody, service: ServiceDep, job: JobDep, raw_request: Request) -> Response:
    """Rank documents, as Cohere and Jina do, also at /v2/rerank and /rerank. A score is the sigmoid of a logit."""
    name, embedder = service.encoders["rerank"]
    pairs = await job.prepare(collect_inputs, body.encoder_inputs(embedder), "documents")
    outputs, num_tokens = await run_encoder(service, raw_request, name, embedder, pairs)
    logits = outputs[:, 0]
    best_first = (-logits).argsort(kind="stable")[: body.top_n or None].tolist()
    texts = body.document_texts()

    def result(index: int) -> Json:
        entry: Json = {"index": index, "relevance_score": _sigmoid(float(logits[index]))}
        if body.return_documents:
            entry["document"] = {"text": texts[index]}
        return entry

    return JsonResponse(
        {
            "id": f"rerank-{raw_request.scope['log'].id}",
            "model": name,
            "results": map(result, best_first),
            "usage": {"total_tokens": num_tokens},
            "system_fingerprint": embedder.fingerprint.name,
        }
    )
