"""The small bundles of constants that kernels take beside their tensors."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor


class Shape(NamedTuple):
    """Under grouped-query attention D is 0, and R, E and V are all a head's width."""

    heads: int  # H
    rank: int  # R
    nope_width: int  # D
    rope_width: int  # E
    value_width: int  # V
    groups: int = 1  # G

    @property
    def row_width(self) -> int:
        """Of the cache."""
        return self.groups * (self.rank + self.rope_width)


@dataclass(frozen=True)
class Gate:
    """How a gate g scales an up-projection u: g * sigmoid(slope * g + cubic * g ** 3) * (u + shift).

    Before that, g is cut to at most `limit`, and u to within it.
    """

    slope: float = 1.0
    cubic: float = 0.0
    limit: float = math.inf
    shift: float = 0.0


SILU = Gate()
GELU = Gate(slope=math.sqrt(8 / math.pi), cubic=0.044715 * math.sqrt(8 / math.pi))  # its tanh form


@dataclass(frozen=True)
class Matrix:
    """A weight in plain form, before a backend packs it."""

    values: Tensor  # [N, C] from C inputs to N outputs, or a stack [G, N, C]
    bias: Tensor | None = None  # [N] or [G, N]
    gated: Gate | bool = False  # the rows are gates, then up-projections, for N / 2 outputs. True is `SILU`.
    opened: bool = False  # though gated, it gives all N sums

    @property
    def gate(self) -> Gate | None:
        return None if self.opened else SILU if self.gated is True else self.gated or None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    @property
    def outputs(self) -> int:
        return self.shape[-2] // (2 if self.gate else 1)


@dataclass(frozen=True)
class Norm:
    """An RMSNorm or, with a bias, a LayerNorm."""

    weight: Tensor  # [C] fp32
    eps: float
    bias: Tensor | None = None  # [C] fp32


@dataclass(frozen=True)
class Rope:
    table: Tensor  # [positions, 2, E / 2] fp32: the cosine, then the sine, of each frequency
    axes: Tensor  # [E / 2] int32: which of a 3-D position's (t, h, w) each frequency reads
    interleaved: bool  # a pair is two neighbours, not the same place in the two halves


@dataclass(frozen=True)
class Router:
    """How a token chooses its experts. Ties go to the lower index."""

    scoring: Literal["sigmoid", "softmax"]  # a sigmoid group ranks by its two best experts, a softmax group by its best
    top_k: int
    groups: int
    top_groups: int
    normalize: bool  # the chosen weights sum to 1, before `scale`
    scale: float
    bias: Tensor  # [experts] fp32: added to the scores for the choice, but not to the weights
    gains: Tensor | None = None  # [experts] fp32: on the weights, after all else


@dataclass(frozen=True)
class Decay:
    """How fast the heads of a delta rule forget: each as a whole, or each of its rows."""

    rates: Tensor  # [H] fp32, above 0
    bias: Tensor  # [H, 1 or D] fp32


TAPS, STRIP = 4, 16  # of a convolution; the columns in a strip of a delta rule's state
UNIT_EPS = 1e-6  # under the root, when a delta rule brings a vector to unit length


class Routing(NamedTuple):
    experts: Tensor  # [T, top_k] int32, best first
    weights: Tensor  # [T, top_k] fp32


class LogProbs(NamedTuple):
    values: Tensor  # [T, vocabulary] fp32; a row with a NaN or +inf logit is all NaN
    best: Tensor  # [T] int32: the first largest logit
    best_values: Tensor  # [T] fp32: its entry in `values`


@dataclass(frozen=True, eq=False)
class Support:
    """The cache columns that matter to each head, as read from the zeros in a layer's weights.

    It is a promise that queries are zero outside `keys` and that results outside `values` are multiplied by zero.
    A backend may leave that work out, and return zeros for those results.
    """

    keys: Tensor  # [H, R + E] bool, on the host
    values: Tensor  # [H, R] bool, on the host


SKIPPED, PARTIAL, FULL = 0, 1, 2


@dataclass(frozen=True)
class TileProbe:
    """Has attention use these tile sizes, and note what it does with each tile.

    Query tiles are numbered through the batch; key tiles from each sequence's key 0. Under sparse attention a
    query tile is one token, and key tiles walk its list of chosen keys.
    """

    q_tile: int
    kv_tile: int
    visits: Tensor  # [query tiles, key tiles, 2] int32, zeros at first: the kind of tile, and the key columns loaded

    @classmethod
    def covering(
        cls, q_lens: tuple[int, ...], kv_lens: tuple[int, ...], q_tile: int, kv_tile: int, device: torch.device
    ) -> "TileProbe":
        shape = sum(-(-length // q_tile) for length in q_lens), -(-max(kv_lens) // kv_tile), 2
        return cls(q_tile, kv_tile, torch.zeros(shape, dtype=torch.int32, device=device))

    @property
    def kinds(self) -> Tensor:
        return self.visits[..., 0]

    @property
    def columns(self) -> Tensor:
        """[query tiles] the key columns that each loaded."""
        return self.visits[..., 1].sum(dim=1)


@dataclass(frozen=True)
class Seats:
    """What stays on the device about each running sequence, in the row of its seat. All are int32."""

    pages: Tensor  # [seats, M]
    read_only: Tensor  # [seats] the tokens before this one are in shared pages, and are not written again
    window: Tensor  # [seats] of its own mask
    sinks: Tensor  # [seats]
    mask_length: Tensor  # [seats] how many of its first keys have their rows in `mask_rows`
    mask_rows: Tensor  # [seats, keys, 2] the (end, start) of the tokens that see each


MASS_UNIT = 2.0**40  # a token's weight is cut to a whole number of 1 / MASS_UNIT, so its sums are exact in any order
POINT_UNIT = 2.0**53


@dataclass(frozen=True)
class Samplers:
    """How the sequence in each seat chooses its tokens."""

    temperature: Tensor  # [seats] fp32, as are the next five. 0 is greedy.
    top_p: Tensor
    min_p: Tensor
    repetition_penalty: Tensor
    presence_penalty: Tensor
    frequency_penalty: Tensor
    top_k: Tensor  # [seats] int32, as are the next three. 0 keeps every token.
    prompt_length: Tensor
    penalised: Tensor  # if 0, the penalties and `history` are not read
    biased: Tensor  # if 0, `bias` is not read
    history: Tensor  # [seats, tokens] int32: the prompt, and then the answer
    bias: Tensor  # [seats, N] fp32


@dataclass(frozen=True)
class Places:
    """Rows of logits, each of which predicts one token of a sequence. A sequence may have several."""

    seat: Tensor  # [T] int32, as are the next four
    length: Tensor  # of the history before that token
    given: Tensor  # the token, if it is only to be scored, else -1
    alternatives: Tensor  # how many of the likeliest tokens to return
    grammar: Tensor  # a row of `allowed`, or -1
    point: Tensor  # [T] int64: the draw, below POINT_UNIT
    allowed: Tensor  # [rows, ceil(N / 32)] int32: a bit for each token, lowest first

    def part(self, rows: slice) -> "Places":
        return Places(**{name: tensor if name == "allowed" else tensor[rows] for name, tensor in vars(self).items()})
