"""How large a model is, from its spec alone."""

import functools
from typing import NamedTuple

from latentserve.model.layers.ends import Ends
from latentserve.model.layers.latent import USUAL_FORMS
from latentserve.model.layers.layer import Layer
from latentserve.model.spec import ExpertsSpec, ModelSpec, SideBySideSpec
from latentserve.model.weights.needs import Matrices, Need, Stack, matrix_values, needs_in

QUANTIZED_BYTES = {"int8": 8.25 / 8, "int4": 4.25 / 8}  # for each weight, with the scales


class Sizes(NamedTuple):
    """Counts of the values in matrices."""

    quantisable: int  # to any width
    sensitive: int  # that need 8 bits
    plain: int  # that are never quantised
    active: int  # in the layers, that each token is multiplied by
    largest: int  # in one matrix

    @property
    def total(self) -> int:
        return self.quantisable + self.sensitive + self.plain

    def bytes(self, quantization: str | None, plain_bytes: float = 2) -> int:
        if not quantization:
            return int(self.total * plain_bytes)
        packed = self.quantisable * QUANTIZED_BYTES[quantization] + self.sensitive * QUANTIZED_BYTES["int8"]
        return int(packed + self.plain * 2)


@functools.lru_cache(maxsize=8)
def sizes_of(spec: ModelSpec) -> Sizes:
    counts, active, largest, seen = {"any": 0, "8 bits": 0, "exact": 0}, 0, 0, set[str]()
    for need, share in _needs(spec):
        values = matrix_values({name: shape for name, shape in need.tensors.items() if name not in seen})
        seen |= need.tensors.keys()
        counts[need.precision if isinstance(need, Matrices) else "exact"] += values
        active += int(values * share)
        largest = max(largest, values // (need.count if isinstance(need, Stack) else 1))
    return Sizes(counts["any"], counts["8 bits"], counts["exact"], active, largest)


def _needs(spec: ModelSpec) -> list[tuple[Need, float]]:
    """Each with the share of it that a token of a prompt is multiplied by."""
    needs = [(need, 0.0) for need in needs_in(Ends.needing(spec, spec.tied_head))]
    for number, layer in enumerate(spec.layers):
        experts = layer.feed_forward.experts if isinstance(layer.feed_forward, SideBySideSpec) else layer.feed_forward
        chosen = experts.top_k / experts.count if isinstance(experts, ExpertsSpec) else 1
        own = needs_in(Layer.needing(spec, number, USUAL_FORMS))
        needs += ((need, chosen if isinstance(need, Stack) else 1) for need in own)
    return needs
