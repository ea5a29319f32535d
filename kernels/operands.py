"""The small bundles of tensors and constants that ops take and return. `ops.py` has the legend for their shapes."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor


class Shape(NamedTuple):
    """The widths of an attention layer. Under grouped-query attention (GQA), D is 0 and R, E and V are head_dim."""

    heads: int  # H
    rank: int  # R
    nope_width: int  # D
    rope_width: int  # E
    value_width: int  # V
    groups: int = 1  # G

    @property
    def row_width(self) -> int:
        """The values that one token leaves in the KV cache."""
        return self.groups * (self.rank + self.rope_width)


@dataclass(frozen=True)
class Gate:
    """A gated activation of a gate g and an up-projection u: g * sigmoid(slope * g + cubic * g ** 3) * (u + shift).

    First g is clamped to at most `limit`, and u to within plus or minus `limit`.
    """

    slope: float = 1.0
    cubic: float = 0.0
    limit: float = math.inf
    shift: float = 0.0


SILU = Gate()  # SwiGLU
GELU = Gate(slope=math.sqrt(8 / math.pi), cubic=0.044715 * math.sqrt(8 / math.pi))  # GeGLU, in its tanh form


@dataclass(frozen=True)
class Matrix:
    """A weight in plain form, before a backend packs it."""

    values: Tensor  # [N, C] from C inputs to N outputs, or a stack [G, N, C]
    bias: Tensor | None = None  # [N] or [G, N]
    gated: Gate | bool = False  # the rows are gates, then up-projections, for N / 2 outputs. True is `SILU`.
    opened: bool = False  # whether a gated weight's activation is skipped, so that the GEMM gives all N outputs

    @property
    def gate(self) -> Gate | None:
        """The activation that follows the GEMM, if any."""
        if self.opened or not self.gated:
            return None
        return SILU if self.gated is True else self.gated

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    @property
    def outputs(self) -> int:
        """The width of the result, after any gate."""
        return self.shape[-2] // (2 if self.gate else 1)


@dataclass(frozen=True)
class Norm:
    """An RMSNorm or, with a bias, a LayerNorm."""

    weight: Tensor  # [C] fp32
    eps: float
    bias: Tensor | None = None  # [C] fp32


@dataclass(frozen=True)
class Rope:
    """The tables of a rotary position embedding (RoPE), including the 3-D form (M-RoPE)."""

    table: Tensor  # [positions, 2, E / 2] fp32: the cosine, then the sine, of each frequency
    axes: Tensor  # [E / 2] int32: which of a 3-D position's (t, h, w) each frequency reads
    interleaved: bool  # whether a pair is two neighbours (GPT-J style), or one value from each half (NeoX style)


@dataclass(frozen=True)
class Router:
    """How a MoE layer chooses a token's experts. Ties go to the lower index."""

    scoring: Literal["sigmoid", "softmax"]  # a sigmoid group ranks by its two best experts, a softmax group by its best
    top_k: int
    groups: int
    top_groups: int
    normalize: bool  # the chosen weights sum to 1, before `scale`
    scale: float
    bias: Tensor  # [experts] fp32: added to the scores for the choice, but not to the weights
    gains: Tensor | None = None  # [experts] fp32: multiplies the weights, last of all


@dataclass(frozen=True)
class Decay:
    """The parameters of a gated delta rule's decay, which is one value for each head or one for each key channel."""

    rates: Tensor  # [H] fp32, above 0
    bias: Tensor  # [H, 1 or D] fp32


TAPS = 4  # the kernel size of the short convolution
STRIP = 16  # the columns in a strip of a delta rule's state
UNIT_EPS = 1e-6  # the epsilon of the L2 norm that a delta rule applies to q and k


class Routing(NamedTuple):
    """The result of `route`: vLLM's `topk_ids` and `topk_weights`."""

    experts: Tensor  # [T, top_k] int32, best first
    weights: Tensor  # [T, top_k] fp32


class LogProbs(NamedTuple):
    """The result of `log_softmax`."""

    values: Tensor  # [T, vocabulary] fp32; a row with a NaN or +inf logit is all NaN
    best: Tensor  # [T] int32: the argmax, with ties to the lower id
    best_values: Tensor  # [T] fp32: its entry in `values`


@dataclass(frozen=True, eq=False)
class Support:
    """The cache columns that matter to each head, as read from the zeros in a layer's weights.

    It is a promise that queries are zero outside `keys` and that results outside `values` are multiplied by zero.
    A backend may leave that work out, and return zeros for those results.
    """

    keys: Tensor  # [H, R + E] bool, on the host
    values: Tensor  # [H, R] bool, on the host


SKIPPED, PARTIAL, FULL = range(3)  # what the mask shows of a tile: none of it, some, or all


@dataclass(frozen=True)
class TileProbe:
    """A probe makes attention use these tile sizes, and record what it does with each tile.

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
        """Make a probe with room for every tile of a batch that has these lengths."""
        num_q_tiles = sum(-(-length // q_tile) for length in q_lens)
        num_kv_tiles = -(-max(kv_lens) // kv_tile)
        return cls(q_tile, kv_tile, torch.zeros(num_q_tiles, num_kv_tiles, 2, dtype=torch.int32, device=device))

    @property
    def kinds(self) -> Tensor:
        """Each tile's kind, [query tiles, key tiles]: SKIPPED, PARTIAL or FULL."""
        return self.visits[..., 0]

    @property
    def columns(self) -> Tensor:
        """The key columns that each query tile loaded, [query tiles]."""
        return self.visits[..., 1].sum(dim=1)


@dataclass(frozen=True)
class Seats:
    """The page table and mask of each running sequence, kept on the device as in vLLM's `InputBatch`. All are int32.

    Each tensor has a row for every `req_index`, which a few public names call a *seat*.
    """

    pages: Tensor  # [max_num_seqs, M]
    read_only: Tensor  # [max_num_seqs] the tokens before this index are in shared pages, and are not written again
    window: Tensor  # [max_num_seqs] the sliding window of the request's own mask
    sinks: Tensor  # [max_num_seqs] how many first keys stay visible outside that window
    mask_length: Tensor  # [max_num_seqs] how many of its first keys have their rows in `mask_rows`
    mask_rows: Tensor  # [max_num_seqs, keys, 2] the 2-vec mask: the (end, start) of the tokens that see each key


# The sampler is batch-invariant because it works in integers, whose sums are exact in any order.
MASS_UNIT = 2.0**40  # a token's mass is its unnormalised probability times this, rounded down
POINT_UNIT = 2.0**53  # a row's random point is a uniform integer below this


@dataclass(frozen=True)
class Samplers:
    """The sampling parameters of each running sequence, by its `req_index`."""

    temperature: Tensor  # [max_num_seqs] fp32, as are the next five. 0 is greedy.
    top_p: Tensor
    min_p: Tensor
    repetition_penalty: Tensor
    presence_penalty: Tensor
    frequency_penalty: Tensor
    top_k: Tensor  # [max_num_seqs] int32, as are the next three. 0 keeps every token.
    prompt_length: Tensor
    penalised: Tensor  # if 0, the penalties and `history` are not read
    biased: Tensor  # if 0, `bias` is not read
    history: Tensor  # [max_num_seqs, tokens] int32: the prompt, and then the answer
    bias: Tensor  # [max_num_seqs, N] fp32


@dataclass(frozen=True)
class Places:
    """The sampling metadata of each row of logits. A sequence with draft tokens or prompt logprobs has several rows."""

    seat: Tensor  # [T] int32, as are the next four: the `req_index` of the row's sequence
    length: Tensor  # the length of the history before the token that the row predicts
    given: Tensor  # the prompt token whose logprob is wanted, or -1 to sample one
    alternatives: Tensor  # how many top logprobs to return
    grammar: Tensor  # a row of `allowed`, or -1
    point: Tensor  # [T] int64: the row's uniform random number, below POINT_UNIT
    allowed: Tensor  # [rows, ceil(N / 32)] int32: grammar bitmasks, with a bit for each token, lowest first

    def part(self, rows: slice) -> "Places":
        """Return only these rows."""
        return Places(**{name: tensor if name == "allowed" else tensor[rows] for name, tensor in vars(self).items()})
