"""Loading an adapter for a decoder. Only one that holds whole tensors reads the base's files."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

import torch
from torch import Tensor

from latentserve.kernels.low_rank import Bank, Factors
from latentserve.kernels.operands import Gate
from latentserve.kernels.ops import Weight
from latentserve.model.adapters.adapting import Target
from latentserve.model.adapters.converted import ForSource
from latentserve.model.adapters.factors import changes
from latentserve.model.adapters.peft import Saved
from latentserve.model.decoder import Decoder
from latentserve.model.errors import ModelError
from latentserve.model.layers.embedding import Ends
from latentserve.model.layers.layer import DecoderLayer
from latentserve.model.layers.mla import DEFAULT_MLA_OPTIONS, Halves
from latentserve.model.loader.checkpoint import EMBEDDING, HEAD
from latentserve.model.weights.source import Values, WeightSource
from latentserve.model.weights.specs import Matrices, Need, Stack, Supply, refilled


@dataclass(frozen=True, eq=False)
class Adapter:
    digest: str
    decoder: Decoder  # the base or, if it replaces weights, one that shares all the others
    factors: dict[Target, tuple[Factors, Gate | None]]


def load_adapter(
    folder: Path, base: Decoder, source: Callable[[], WeightSource], *, for_source: bool = False
) -> Adapter:
    """`for_source`, it was trained on the Llama that the base was converted from."""
    spec, part, source = base.spec, base.part, cache(source)
    is_own = partial(part.holds, replace(spec, tied_head=False))
    saved = ForSource(folder, spec, is_own) if for_source else Saved(folder, spec.naming, is_own)
    overlay, factors, swapped = _Overlay(saved, source), dict[Target, tuple[Factors, Gate | None]](), []
    supply = Supply(overlay, base.backend, base.ropes)
    fresh = cache(lambda need: need.load(supply))

    def adapted(need: Need, held: Weight) -> Weight:
        weight = fresh(need) if overlay.replaces(need) else held
        if isinstance(need, Halves) and weight.support and not for_source:
            weight = weight._replace(support=None)  # training fills in the zeros that it stands for
        swapped.append(weight is not held)
        for kernel, own, pair in changes(saved, need, weight):
            if pair and pair.down.numel() and pair.up.any():
                down, up = (one if one.ndim == 3 else one[None] for one in pair)
                gate = need.gate if isinstance(need, Matrices) else None
                factors[Target(kernel, own)] = Factors.of(down, up, base.backend), gate
        return weight

    with saved.unchanged:
        ends = refilled(Ends.needing(spec, part, tied=False), base.ends, adapted)
        needing = (DecoderLayer.needing(spec, number, DEFAULT_MLA_OPTIONS) for number in part.layers)
        layers = tuple(map(partial(refilled, weight_for=adapted), needing, base.layers))
        saved.finish()
    return Adapter(saved.digest, replace(base, ends=ends, layers=layers) if any(swapped) else base, factors)


def with_adapters(adapters: Sequence[Adapter]) -> Decoder:
    """The decoder that they share, with banks in which they have the places from 1 on."""
    gates = {target: gate for adapter in adapters for target, (_, gate) in adapter.factors.items()}
    banks = {
        target: (Bank.of([None, *(one.factors.get(target, (None,))[0] for one in adapters)]), gate)
        for target, gate in gates.items()
    }
    return replace(adapters[0].decoder, banks=banks)


class _Overlay(WeightSource):
    """The base's tensors, under those of an adapter's that differ from them."""

    digest = ""

    def __init__(self, saved: Saved, base: Callable[[], WeightSource]) -> None:
        self.base, self.own = base, dict[str, Tensor]()
        for name, tensor in saved.wholes(base).items():
            try:
                theirs = base().tensor(EMBEDDING if name == HEAD and HEAD not in base() else name, *tensor.shape)
            except ModelError as error:
                raise ModelError(f"{saved.misfit(name)} {error}") from error
            if not torch.equal(tensor.float(), theirs.float()):
                self.own[name] = tensor
        self.quantised = bool(self.own) and base().quantised

    def replaces(self, need: Need) -> bool:
        by_expert = isinstance(need, Stack) and any(name.startswith(f"{need.at}.") for name in self.own)
        return by_expert or bool(self.own and self.own.keys() & need.tensors.keys())

    def __contains__(self, name: str) -> bool:
        return name in self.own or name in self.base()

    def values(self, name: str, *shape: int, index: int | None = None) -> Values:
        if name not in self.own:
            return self.base().values(name, *shape, index=index)
        return self.own[name] if index is None else self.own[name][index]
