"""A model's parameter counts and memory use, worked out from its spec before any weight is downloaded."""

import functools
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from latentserve.kernels.blocks import OWN_FORMS
from latentserve.model.errors import ModelError
from latentserve.model.layers.embedding import Embedding, LMHead
from latentserve.model.layers.layer import DecoderLayer
from latentserve.model.layers.mtp import MtpHead
from latentserve.model.layers.rope import RopeTables
from latentserve.model.pipeline import ModelPart
from latentserve.model.spec import FeedForwardSpec, ModelSpec, MoeSpec, ParallelMoeSpec, StoredBits, TensorNaming
from latentserve.model.weights.scope import WeightScope
from latentserve.model.weights.specs import ExpertStackSpec, LinearSpec, Precision, WeightSpec


class Storage(NamedTuple):
    """What decides how many bytes each parameter of a matrix takes."""

    precision: Precision
    stored_bits: float | None  # if the checkpoint has the matrix quantised


class Sizes(NamedTuple):
    """Counts of the parameters in a model's matrices. Norms and biases are too small to count."""

    counts: dict[Storage, int]
    active: int  # the parameters of the layers that each token is multiplied by
    largest: int  # the parameters of the largest single matrix
    stored: StoredBits

    @property
    def total(self) -> int:
        return sum(self.counts.values())

    def bytes(self, quantization: str | None, unquantized_bytes: float = 2) -> int:
        """Return the memory that the weights take under this `--quantization`."""
        sizes = (
            count * self._bytes_per_weight(storage, quantization, unquantized_bytes)
            for storage, count in self.counts.items()
        )
        return int(sum(sizes))

    def _bytes_per_weight(self, storage: Storage, quantization: str | None, unquantized_bytes: float) -> float:
        if storage.stored_bits and (self.stored.keeps_codes or not quantization):
            return storage.stored_bits / 8
        if not quantization:
            return unquantized_bytes
        if storage.precision == "exact":
            return 2
        needs_8_bits = storage.precision == "8 bits" or self.stored.keeps_codes
        return OWN_FORMS["int8" if needs_8_bits else quantization].bytes_per_weight


class ModuleList:
    """The modules that a quantisation config lists: by a part of their names, with `*`, or as `re:PATTERN`."""

    def __init__(self, entries: Iterable[str], naming: TensorNaming) -> None:
        self.names: set[str] = set()
        self.patterns: list[re.Pattern[str]] = []
        for entry in entries:
            if entry.startswith("re:"):
                try:
                    self.patterns.append(re.compile(entry.removeprefix("re:")))
                except re.error as error:
                    raise ModelError(f"quantization_config lists {entry!a:.80}, which is no pattern.") from error
                continue
            name = naming.rename(f"{entry}.").removesuffix(".")
            if "*" in name:
                self.patterns.append(re.compile(re.escape(name).replace(r"\*", ".*") + r"(\.|$)"))
            else:
                self.names.add(name)

    def __contains__(self, module: str) -> bool:
        words = module.split(".")
        subpaths = (".".join(words[start:end]) for end in range(len(words) + 1) for start in range(end))
        return not self.names.isdisjoint(subpaths) or any(pattern.match(module) for pattern in self.patterns)


@functools.lru_cache(maxsize=8)
def sizes_of(spec: ModelSpec, part: ModelPart | None = None) -> Sizes:
    """Count the parameters of a model, or of one pipeline stage's part of it."""
    module_bits = [(ModuleList(names, spec.naming), bits) for names, bits in spec.stored_bits.modules]
    counts: Counter[Storage] = Counter()
    active = 0
    largest = 0
    seen: set[str] = set()  # several weights may come from one tensor
    for weight, active_fraction in _weight_specs(spec, part or ModelPart.whole(spec)):
        tensors = {name: shape for name, shape in weight.tensors.items() if name not in seen}
        seen |= tensors.keys()
        for name, shape in tensors.items():
            counts[_storage(weight, name, spec.stored_bits, module_bits)] += count_matrix_parameters({name: shape})
        parameters = count_matrix_parameters(tensors)
        active += int(parameters * active_fraction)
        largest = max(largest, parameters // (weight.count if isinstance(weight, ExpertStackSpec) else 1))
    return Sizes(counts, active, largest, spec.stored_bits)


def count_matrix_parameters(shapes: Mapping[str, tuple[int, ...]]) -> int:
    """Count the parameters of these tensors, leaving out vectors and biases."""
    return sum(math.prod(shape) for name, shape in shapes.items() if len(shape) > 1 and not name.endswith("bias"))


def _weight_specs(spec: ModelSpec, part: ModelPart) -> Iterator[tuple[WeightSpec[Any], float]]:
    """Yield the spec of each weight, with the fraction of it that a prompt's token is multiplied by."""
    weights = WeightScope.dry_run(spec)
    if part.has_embedding:
        Embedding(spec, weights)
    if part.has_lm_head:
        LMHead(spec, weights, tied=spec.tied_head)
    yield from ((weight, 0.0) for weight in weights.loaded)

    ropes = RopeTables(spec.max_positions, torch.device("meta"))
    for index in part.layers:
        weights = WeightScope.dry_run(spec)
        if index in spec.naming.mtp_layers:
            MtpHead(spec, weights, ropes)
        else:
            DecoderLayer(spec, index, weights, ropes)
        routed = _routed_fraction(spec.layers[index].feed_forward)
        yield from ((weight, routed if isinstance(weight, ExpertStackSpec) else 1) for weight in weights.loaded)


def _routed_fraction(feed_forward: FeedForwardSpec) -> float:
    moe = feed_forward.experts if isinstance(feed_forward, ParallelMoeSpec) else feed_forward
    return moe.top_k / moe.num_experts if isinstance(moe, MoeSpec) else 1


def _storage(
    weight: WeightSpec[Any], tensor: str, stored: StoredBits, module_bits: list[tuple[ModuleList, float | None]]
) -> Storage:
    if not isinstance(weight, LinearSpec | ExpertStackSpec) or weight.precision == "exact":
        return Storage("exact", None)
    if isinstance(weight, ExpertStackSpec):
        module = f"{weight.prefix}.0.{weight.parts[0]}"  # the first expert stands for all
        default_bits = stored.experts
    else:
        module = tensor.removesuffix(".weight")
        default_bits = stored.layers if weight.precision == "any" else stored.vocabulary
    return Storage(weight.precision, next((bits for modules, bits in module_bits if module in modules), default_bits))
