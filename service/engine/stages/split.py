"""Which layers each stage has."""

from collections.abc import Sequence
from functools import cache
from itertools import accumulate, pairwise

from latentserve.kernels.backend import Backend
from latentserve.model.errors import ModelError
from latentserve.model.layers.kv_cache import kv_source_layer
from latentserve.model.pipeline import ModelPart
from latentserve.model.spec import ModelSpec
from latentserve.service.engine.sizing import weight_bytes


def split(spec: ModelSpec, backend: Backend, memories: Sequence[int], *, shared: bool = False) -> list[ModelPart]:
    """So that the fullest stage is as empty as it can be. A layer stays with any whose cache it reads.

    If all have one `shared` memory, only their work counts, and an embedding is none.
    """

    def size(layers: range, embeds: bool = False, predicts: bool = False) -> int:
        return weight_bytes(spec, backend, ModelPart(layers, embeds, predicts))

    # The embedding and the head count as layers of their own, so a place is one more than a layer's number.
    layers = (size(range(number, number + 1)) for number in spec.layer_indices)
    sizes, lenders = (
        [size(range(0), embeds=not shared), *layers, size(range(0), predicts=True)],
        [*map(kv_source_layer, spec.mixers)],
    )
    before = [0, *accumulate(sizes)]
    cuts = [cut + 1 for cut in range(len(lenders) + 1) if all(one is None or one >= cut for one in lenders[cut:])]
    if len(cuts) + 1 < len(memories):
        raise ModelError(f"This model's layers make {len(cuts) + 1} stages at most. Lower --pipeline-parallel-size.")

    @cache
    def best(stage: int, first: int) -> tuple[list[float], list[int]]:
        """For this stage and the later ones: how full they are, the fullest first, and where they end."""
        later = len(memories) - 1 - stage
        ends = [cut for cut in cuts[: len(cuts) - later + 1] if cut > first] if later else [len(sizes)]
        each = ((end, *(best(stage + 1, end) if later else ([], []))) for end in ends)
        return min(
            (sorted([(before[end] - before[first]) / memories[stage], *loads], reverse=True), [end, *rest])
            for end, loads, rest in each
        )

    places = pairwise([0, *best(0, 0)[1]])
    return [
        ModelPart(spec.layer_indices[max(first - 1, 0) : end - 1], not first, end == len(sizes))
        for first, end in places
    ]
