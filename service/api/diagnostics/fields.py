"""The bodies of the diagnostic routes, with the limits that keep each diagnostic short and small."""

from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import Field

from latentserve.kernels.cases.case import Lengths
from latentserve.kernels.operands import Shape
from latentserve.service.api.core.bodies import Body, Id, Int32, List, example
from latentserve.service.api.core.fields import PromptFields
from latentserve.service.api.core.masks import AnyMask
from latentserve.service.diagnostics.settings import SHAPES, read_shape
from latentserve.service.diagnostics.timing import BUFFER_SIZES
from latentserve.service.engine.errors import RequestError
from latentserve.service.engine.options import Dtype

MAX_SEQUENCES = 256
MAX_QUERIES = 4096  # in all of a batch's sequences
MAX_KEYS = 65_536  # in all of a batch's sequences
MAX_TILES = 65_536
MAX_MASK_PAIRS = 2**24
MAX_SCORES = 2**25  # queries times keys times heads
MAX_FLOPS = 2**36
MAX_OPERAND = 3 * 2**24  # values in one tensor; a check at DeepSeek-V3's shape just fits
MAX_PROMPT = 1024  # tokens
MAX_WEIGHTS = 2**20  # attention weights in one response
MAX_IMAGE_PROMPT = 4096  # tokens of a chat and its answer, for `image-attention`
MAX_IMAGE_SCORES = 2**24  # its heads, times the answer's tokens, times all the tokens

ONE_PIXEL = "data:image/gif;base64,R0lGODdhAQABAIEAAP8AAAAAAAAAAAAAACwAAAAAAQABAAAIBAABBAQAOw=="
EXAMPLE_IMAGE = {"type": "image_url", "image_url": {"url": ONE_PIXEL}}

SequenceLengths = Annotated[List[Int32], Field(min_length=1, max_length=MAX_SEQUENCES)]
Rate = Annotated[float, Field(ge=1e-9)]
TileSize = Annotated[int, Field(ge=1, le=256)]


def check_limit(field: str, what: str, count: int, limit: int) -> None:
    if count > limit:
        raise RequestError(field, f"{field} asks for {count:,} {what}, and the limit is {limit:,}. Ask for less.")


def check_batch(lengths: Lengths) -> None:
    check_limit("q_lens", "queries", sum(q_len for q_len, _ in lengths), MAX_QUERIES)
    check_limit("kv_lens", "keys", sum(kv_len for _, kv_len in lengths), MAX_KEYS)


def _num_pairs(lengths: Lengths) -> int:
    return sum(q_len * kv_len for q_len, kv_len in lengths)


def check_attention_work(shape: Shape, lengths: Lengths) -> None:
    """Limit the memory and the time of one attention call."""
    check_batch(lengths)
    num_pairs = _num_pairs(lengths)
    flops_per_score = 2 * (2 * shape.rank + shape.rope_width)
    check_limit("q_lens", "scores (queries x keys x heads)", num_pairs * max(shape.heads, 4), MAX_SCORES)
    check_limit("q_lens", "operations in one call", num_pairs * shape.heads * flops_per_score, MAX_FLOPS)


def check_operands(shape: Shape, lengths: Lengths, kernels: Sequence[str], kv_field: str) -> None:
    """Limit the size of the query and key tensors. Too large a key tensor is blamed on `kv_field`."""
    num_queries = sum(q_len for q_len, _ in lengths)
    num_keys = sum(kv_len for _, kv_len in lengths)
    query_width = shape.heads * (shape.rank + shape.rope_width)
    key_width = shape.row_width
    if "attend_expanded" in kernels:
        key_width = max(key_width, shape.heads * (shape.nope_width + shape.rope_width + shape.value_width))
    check_limit("q_lens", "values in the queries", num_queries * query_width, MAX_OPERAND)
    check_limit(kv_field, "values in the keys", num_keys * key_width, MAX_OPERAND)


def check_mask_report(lengths: Lengths, q_tile: int, kv_tile: int) -> None:
    """Limit the size of a mask, and of its table of tiles."""
    check_batch(lengths)
    check_limit("q_lens", "pairs of a query and a key", _num_pairs(lengths), MAX_MASK_PAIRS)
    num_q_tiles = sum(-(-q_len // q_tile) for q_len, _ in lengths)
    num_kv_tiles = -(-max(kv_len for _, kv_len in lengths) // kv_tile)
    check_limit("kv_tile", "tiles", num_q_tiles * num_kv_tiles, MAX_TILES)


class ModelField(Body):
    model: Id | None = Field(None, description="The model to examine. By default, the first")


class ShapeFields(ModelField):
    """The attention shape and the dtype that kernels are run or compiled for."""

    shape: str | Annotated[List[Int32], Field(max_length=6)] | None = Field(
        None, description=f"{', '.join(SHAPES)}, or [H, R, D, E, V] and optionally G. By default, the model's"
    )
    dtype: Dtype | None = Field(None, description="By default, the server's")

    def shape_or(self, served: Shape) -> Shape:
        return served if self.shape is None else read_shape(self.shape)


class CheckBody(ShapeFields):
    model_config = example(kernels=["attend", "project_k_thd"])

    kernels: Annotated[List[str], Field(max_length=64)] | None = Field(None, description="By default, all")
    backend: Literal["auto", "triton", "cpu", "reference"] | None = Field(None, description="By default, the live one")
    seed: int = Field(0, ge=0, lt=2**63)


class GivenCeilings(Body):
    """The `ceilings` of an earlier benchmark's report."""

    gb_per_s: Rate
    gflop_per_s: Rate
    noise: float = Field(ge=0)
    gb_per_s_by_size: List[Rate] = Field(min_length=len(BUFFER_SIZES), max_length=len(BUFFER_SIZES))


class BenchmarkBody(CheckBody):
    model_config = example(kernels=["project_v_htr"], q_lens=[1, 64], kv_lens=[512, 64])

    q_lens: SequenceLengths | None = Field(None, description="Each sequence's queries. Alone, they are whole prompts")
    kv_lens: SequenceLengths | None = Field(None, description="Each sequence's keys. Alone, they are decode steps")
    ceilings: GivenCeilings | None = Field(None, description="From an earlier report. By default, measured anew")


class MaskBody(ModelField):
    model_config = example(q_lens=[128], kv_lens=[139], q_tile=32)

    q_lens: SequenceLengths
    kv_lens: SequenceLengths | None = Field(None, description="By default, q_lens")
    mask: AnyMask | None = Field(None, description="It covers a sequence's keys, whose last are the queries")
    q_tile: TileSize = 32
    kv_tile: TileSize = 32


class TraceBody(PromptFields, ModelField):
    model_config = example(prompt="The capital of France is")


class AttentionBody(PromptFields, ModelField):
    model_config = example(prompt="The capital of France is", layer=0, heads=[0])

    layer: Int32
    heads: Annotated[List[Int32], Field(min_length=1, max_length=1024)] | None = Field(
        None, description="By default, all"
    )


class ImageAttentionBody(AttentionBody):
    model_config = example(messages=[{"role": "user", "content": [EXAMPLE_IMAGE]}], token_ids=[40, 41], layer=0)

    token_ids: List[Int32] = Field(min_length=1, max_length=MAX_IMAGE_PROMPT, description="The answer's tokens")
    mask: None = Field(None, description="Not supported")
    positions: None = Field(None, description="Not supported")


class CompileBody(ShapeFields):
    model_config = example(arch=90, shape="deepseek-v3")

    arch: int = Field(description="The compute capability: 80, 86, 87, 89, 90, 100 or 120")
