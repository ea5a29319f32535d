"""How large a model is, from its spec alone."""

import functools
import re
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from latentserve.kernels.blocks import OWN_FORMS
from latentserve.model.errors import ModelError
from latentserve.model.layers.embedding import Ends
from latentserve.model.layers.layer import DecoderLayer
from latentserve.model.layers.mla import DEFAULT_MLA_OPTIONS
from latentserve.model.pipeline import ModelPart
from latentserve.model.spec import ModelSpec, MoeSpec, Naming, ParallelMoeSpec, StoredBits
from latentserve.model.weights.specs import Linear, Need, Stack, matrix_values, needs_in


class Storage(NamedTuple):
    """How a matrix may be held."""

    precision: str  # that it needs: "any", "8 bits" or "exact"
    bits: float | None  # for each weight, if the checkpoint has it quantised


class Sizes(NamedTuple):
    """Counts of the values in matrices."""

    counts: dict[Storage, int]
    active: int  # in the layers, that each token is multiplied by
    largest: int  # in one matrix
    stored: StoredBits

    @property
    def total(self) -> int:
        return sum(self.counts.values())

    def bytes(self, quantization: str | None, plain_bytes: float = 2) -> int:
        return int(sum(count * self._each(kind, quantization, plain_bytes) for kind, count in self.counts.items()))

    def _each(self, kind: Storage, quantization: str | None, plain_bytes: float) -> float:
        """The bytes that one weight takes."""
        if kind.bits and (self.stored.keeps_codes or not quantization):
            return kind.bits / 8
        if not quantization:
            return plain_bytes
        if kind.precision == "exact":
            return 2
        needs_8_bits = kind.precision == "8 bits" or self.stored.keeps_codes
        return OWN_FORMS["int8" if needs_8_bits else quantization].bytes_per_weight


class Modules:
    """The modules that a quantisation config lists: by a part of their names, with `*`, or as `re:PATTERN`."""

    def __init__(self, listed: Iterable[str], naming: Naming) -> None:
        self.names, self.patterns = set[str](), list[re.Pattern[str]]()
        for entry in listed:
            if entry.startswith("re:"):
                try:
                    self.patterns.append(re.compile(entry.removeprefix("re:")))
                except re.error as error:
                    raise ModelError(f"quantization_config lists {entry!a:.80}, which is no pattern.") from error
            elif "*" in (name := naming.renamed(f"{entry}.").removesuffix(".")):
                self.patterns.append(re.compile(re.escape(name).replace(r"\*", ".*") + r"(\.|$)"))
            else:
                self.names.add(name)

    def __contains__(self, module: str) -> bool:
        words = module.split(".")
        runs = (".".join(words[start:end]) for end in range(len(words) + 1) for start in range(end))
        return not self.names.isdisjoint(runs) or any(pattern.match(module) for pattern in self.patterns)


@functools.lru_cache(maxsize=8)
def sizes_of(spec: ModelSpec, part: ModelPart | None = None) -> Sizes:
    counts, active, largest, seen = Counter[Storage](), 0, 0, set[str]()
    listed = [(Modules(names, spec.naming), bits) for names, bits in spec.stored_bits.modules]
    for need, share in _needs(spec, part or ModelPart.whole(spec)):
        tensors = {name: shape for name, shape in need.tensors.items() if name not in seen}
        seen |= tensors.keys()
        for name, shape in tensors.items():
            counts[_storage(need, name, spec.stored_bits, listed)] += matrix_values({name: shape})
        values = matrix_values(tensors)
        active += int(values * share)
        largest = max(largest, values // (need.count if isinstance(need, Stack) else 1))
    return Sizes(counts, active, largest, spec.stored_bits)


def _storage(need: Need, tensor: str, stored: StoredBits, listed: list[tuple[Modules, float | None]]) -> Storage:
    if not isinstance(need, Linear | Stack) or need.precision == "exact":
        return Storage("exact", None)
    if isinstance(need, Stack):  # its first expert stands for all
        module, usual = f"{need.at}.0.{need.parts[0]}", stored.experts
    else:
        module, usual = tensor.removesuffix(".weight"), stored.layers if need.precision == "any" else stored.vocabulary
    return Storage(need.precision, next((bits for modules, bits in listed if module in modules), usual))


def _needs(spec: ModelSpec, part: ModelPart) -> list[tuple[Need, float]]:
    """Each with the share of it that a token of a prompt is multiplied by."""
    needs = [(need, 0.0) for need in needs_in(Ends.needing(spec, part, spec.tied_head))]
    for number in part.layers:
        layer = spec.layers[number]
        experts = layer.feed_forward.experts if isinstance(layer.feed_forward, ParallelMoeSpec) else layer.feed_forward
        chosen = experts.top_k / experts.count if isinstance(experts, MoeSpec) else 1
        own = needs_in(DecoderLayer.needing(spec, number, DEFAULT_MLA_OPTIONS))
        needs += ((need, chosen if isinstance(need, Stack) else 1) for need in own)
    return needs
