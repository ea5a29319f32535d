"""The request fields that change how a prompt is attended to: `mask` and `positions`."""

from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from latentserve.kernels import masks
from latentserve.kernels.masks import Ints, Mask, MaskError
from latentserve.service.api.core.bodies import Body, Int32, List
from latentserve.service.engine.errors import RequestError

MAX_DENSE_TOKENS = 1024
MAX_MASKS = 8  # in a list


class CausalMask(Body):
    """Each token sees itself and the tokens before it."""

    type: Literal["causal"]

    def build(self, length: int) -> Mask:
        return masks.causal()


class BidirectionalMask(Body):
    """The mask is causal, except that the tokens within a span all see each other."""

    type: Literal["bidirectional"]
    spans: List[tuple[Int32, Int32]]

    def build(self, length: int) -> Mask:
        return masks.bidirectional(length, self.spans)


class DocumentsMask(Body):
    """The mask is causal within each document, and no token sees another document."""

    type: Literal["documents"]
    starts: List[Int32]

    def build(self, length: int) -> Mask:
        return masks.documents(length, self.starts)


class WindowMask(Body):
    """Each token sees the last `size` tokens, itself included, and the first `sinks`."""

    type: Literal["window"]
    size: Int32
    sinks: Int32 = 0

    def build(self, length: int) -> Mask:
        return masks.window(self.size, self.sinks)


class RowsMask(Body):
    """Token i sees token j when start[j] <= i < end[j]."""

    type: Literal["rows"]
    start: List[Int32]
    end: List[Int32]

    def build(self, length: int) -> Mask:
        _check_one_per_token("start", self.start, length)
        return masks.rows(self.start, self.end)


DenseRow = Annotated[List[bool], Field(max_length=MAX_DENSE_TOKENS)]
DenseRows = Annotated[List[DenseRow], Field(max_length=MAX_DENSE_TOKENS)]


class DenseMask(Body):
    """`visible` has a boolean for each [query, key], or for each [head, query, key]."""

    type: Literal["dense"]
    visible: DenseRows | List[DenseRows]

    def build(self, length: int) -> Mask:
        visible: Any = self.visible
        per_head = bool(visible and visible[0]) and isinstance(visible[0][0], list)
        for head, rows in enumerate(visible if per_head else [visible]):
            entry = f"visible[{head}]" if per_head else "visible"
            _check_one_per_token(entry, rows, length)
            for query, row in enumerate(rows):
                _check_one_per_token(f"{entry}[{query}]", row, length)
        return masks.dense(visible)


def _check_one_per_token(entry: str, values: list, length: int) -> None:
    if len(values) != length:
        raise MaskError(entry, f"has {len(values)} entries, and needs one for each of the {length} tokens.")


OneMask = Annotated[
    CausalMask | BidirectionalMask | DocumentsMask | WindowMask | RowsMask | DenseMask, Field(discriminator="type")
]
AnyMask = OneMask | Annotated[List[OneMask], Field(min_length=1, max_length=MAX_MASKS)]


def build_mask(mask: AnyMask | None, length: int) -> Mask:
    """Return the kernels' form of a request's mask, for a prompt of `length` tokens. A list shows what all show."""
    if mask is None:
        return masks.causal()
    by_field = {f"mask[{index}]": part for index, part in enumerate(mask)} if isinstance(mask, list) else {"mask": mask}
    built = None
    for field, part in by_field.items():
        try:
            built = part.build(length) if built is None else built & part.build(length)
        except MaskError as error:
            raise RequestError(f"{field}.{error.entry}", f"{field}.{error}") from error
    assert built is not None
    return built


class AttentionFields(Body):
    """Which tokens each token of the prompt sees, and its position for RoPE."""

    mask: AnyMask | None = Field(None, description="One mask, or a list of masks that must all allow a token")
    positions: List[Int32 | tuple[Int32, Int32, Int32]] | None = Field(
        None, description="p or [t, h, w] for each token"
    )

    def position_array(self) -> Ints | None:
        """Return the positions as [tokens], or as [tokens, 3] if any has three coordinates."""
        if self.positions is None:
            return None
        if all(isinstance(position, int) for position in self.positions):
            return np.array(self.positions, np.int64)
        return np.array([(position,) * 3 if isinstance(position, int) else position for position in self.positions])
