"""The bodies of the diagnostic routes, with the limits that keep each one short and small."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field

from latentserve.kernels.operands import Shape
from latentserve.service.api.core.bodies import Body, Index, List
from latentserve.service.api.core.fields import AnyMask, Prompted
from latentserve.service.diagnostics.ceilings import SIZES
from latentserve.service.diagnostics.settings import SHAPES, Lengths, read_shape
from latentserve.service.engine.errors import RequestError
from latentserve.service.engine.options import Dtype

MAX_BATCH = 256
MAX_QUERIES, MAX_KEYS = 4096, 65_536  # in all of a batch's sequences
MAX_TILES = 65_536
MAX_MASK_PAIRS = 2**24
MAX_SCORES = 2**25  # queries times keys times heads
MAX_FLOPS = 2**36
MAX_OPERAND = 3 * 2**24  # values; a check at DeepSeek-V3's shape just fits
MAX_PROMPT = 1024
MAX_WEIGHTS = 2**20

Counts = Annotated[List[Index], Field(min_length=1, max_length=MAX_BATCH)]
Rate = Annotated[float, Field(ge=1e-9)]
TileSide = Annotated[int, Field(ge=1, le=256)]


def _example(**fields: Any) -> ConfigDict:
    return ConfigDict(json_schema_extra={"examples": [fields]})


def within(field: str, what: str, count: int, limit: int) -> None:
    if count > limit:
        raise RequestError(field, f"{field} asks for {count:,} {what}, and the limit is {limit:,}. Ask for less.")


def check_batch(lengths: Lengths) -> int:
    """Returns its (query, key) pairs."""
    within("q_lens", "queries", sum(queries for queries, _ in lengths), MAX_QUERIES)
    within("kv_lens", "keys", sum(keys for _, keys in lengths), MAX_KEYS)
    return sum(queries * keys for queries, keys in lengths)


def check_work(shape: Shape, lengths: Lengths) -> None:
    pairs, width = check_batch(lengths), 2 * shape.rank + shape.rope_width
    within("q_lens", "scores (queries x keys x heads)", pairs * max(shape.heads, 4), MAX_SCORES)
    within("q_lens", "operations in one call", 2 * pairs * shape.heads * width, MAX_FLOPS)


def check_operands(shape: Shape, lengths: Lengths, kernels: Sequence[str], field: str) -> None:
    heads, rank, nope_width, rope_width, value_width, _ = shape
    queries, keys = map(sum, zip(*lengths, strict=True))
    expanded = heads * (nope_width + rope_width + value_width) if "attend_expanded" in kernels else 0
    within("q_lens", "values in the queries", queries * heads * (rank + rope_width), MAX_OPERAND)
    within(field, "values in the keys", keys * max(shape.row_width, expanded), MAX_OPERAND)


class Shaped(Body):
    shape: str | Annotated[List[Index], Field(max_length=6)] | None = Field(
        None, description=f"{', '.join(SHAPES)}, or [H, R, D, E, V] and any G; else the model's"
    )
    dtype: Dtype | None = Field(None, description="By default, the server's")

    def shape_or(self, served: Shape) -> Shape:
        return served if self.shape is None else read_shape(self.shape)


class CheckBody(Shaped):
    model_config = _example(kernels=["attend", "project_k_thd"])

    kernels: Annotated[List[str], Field(max_length=64)] | None = Field(None, description="By default, all")
    backend: Literal["auto", "triton", "cpu", "reference"] | None = Field(None, description="By default, the live one")
    seed: int = Field(0, ge=0, lt=2**63)


class GivenCeilings(Body):
    gb_per_s: Rate
    gflop_per_s: Rate
    noise: float = Field(ge=0)
    gb_per_s_by_size: List[Rate] = Field(min_length=len(SIZES), max_length=len(SIZES))


class BenchmarkBody(CheckBody):
    model_config = _example(kernels=["project_v_htr"], q_lens=[1, 64], kv_lens=[512, 64])

    q_lens: Counts | None = Field(None, description="Each sequence's queries. Alone, they are whole prompts")
    kv_lens: Counts | None = Field(None, description="Each sequence's keys. Alone, they are decode steps")
    ceilings: GivenCeilings | None = Field(None, description="An earlier report's, to share them. Else measured")


class MaskBody(Body):
    model_config = _example(q_lens=[128], kv_lens=[139], q_tile=32)

    q_lens: Counts
    kv_lens: Counts | None = Field(None, description="By default, q_lens")
    mask: AnyMask | None = Field(None, description="It covers each sequence's keys, and the queries are the last")
    q_tile: TileSide = 32
    kv_tile: TileSide = 32


class TraceBody(Prompted):
    model_config = _example(prompt="The capital of France is")


class AttentionBody(Prompted):
    model_config = _example(prompt="The capital of France is", layer=0, heads=[0])

    layer: Index
    heads: Annotated[List[Index], Field(min_length=1, max_length=1024)] | None = Field(None, description="Else all")


class CompileBody(Shaped):
    model_config = _example(arch=90, shape="deepseek-v3")

    arch: int = Field(description="The compute capability: 80, 86, 87, 89, 90, 100 or 120")
