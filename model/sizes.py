"""How large a model is, from its spec alone."""

import functools
from typing import NamedTuple

from latentserve.kernels.blocks import OWN_FORMS
from latentserve.model.layers.ends import Ends
from latentserve.model.layers.latent import USUAL_FORMS
from latentserve.model.layers.layer import Layer
from latentserve.model.part import Part
from latentserve.model.spec import ExpertsSpec, ModelSpec, SideBySideSpec, StoredBits
from latentserve.model.weights.needs import Linear, Need, Stack, matrix_values, needs_in


class Sizes(NamedTuple):
    """Counts of the values in matrices. The first three are in the order of `StoredBits`."""

    experts: int
    layers: int
    vocabulary: int  # with the others that need 8 bits
    plain: int  # that are never quantised
    active: int  # in the layers, that each token is multiplied by
    largest: int  # in one matrix
    stored: StoredBits

    @property
    def total(self) -> int:
        return self.experts + self.layers + self.vocabulary + self.plain

    def bytes(self, quantization: str | None, plain_bytes: float = 2) -> int:
        own = quantization and ("int8" if any(self.stored) else quantization)
        others = [OWN_FORMS[name].bytes_per_weight if name else plain_bytes for name in (own, own, own and "int8")]
        parts = zip(self[:3], self.stored, others, strict=True)
        packed = sum(count * (bits / 8 if bits else other) for count, bits, other in parts)
        return int(packed + self.plain * (2 if quantization else plain_bytes))


@functools.lru_cache(maxsize=8)
def sizes_of(spec: ModelSpec, part: Part | None = None) -> Sizes:
    counts, active, largest, seen = {"experts": 0, "any": 0, "8 bits": 0, "exact": 0}, 0, 0, set[str]()
    for need, share in _needs(spec, part or Part.of(spec)):
        values = matrix_values({name: shape for name, shape in need.tensors.items() if name not in seen})
        seen |= need.tensors.keys()
        counts["experts" if isinstance(need, Stack) else need.precision if isinstance(need, Linear) else "exact"] += (
            values
        )
        active += int(values * share)
        largest = max(largest, values // (need.count if isinstance(need, Stack) else 1))
    return Sizes(counts["experts"], counts["any"], counts["8 bits"], counts["exact"], active, largest, spec.stored_bits)


def _needs(spec: ModelSpec, part: Part) -> list[tuple[Need, float]]:
    """Each with the share of it that a token of a prompt is multiplied by."""
    needs = [(need, 0.0) for need in needs_in(Ends.needing(spec, part, spec.tied_head))]
    for number in part.layers:
        layer = spec.layers[number]
        experts = layer.feed_forward.experts if isinstance(layer.feed_forward, SideBySideSpec) else layer.feed_forward
        chosen = experts.top_k / experts.count if isinstance(experts, ExpertsSpec) else 1
        own = needs_in(Layer.needing(spec, number, USUAL_FORMS))
        needs += ((need, chosen if isinstance(need, Stack) else 1) for need in own)
    return needs
