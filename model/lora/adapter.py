"""Loading a LoRA adapter for a decoder.

peft saves factors by module, but the decoder merges, splits and stacks modules. Each weight's spec says how, so this
file rearranges the factors in the same way. An adapter may also replace whole tensors (`modules_to_save`), and only
then are the base model's files read.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from latentserve.kernels.low_rank import Bank, Factors
from latentserve.kernels.operands import Gate
from latentserve.kernels.ops import Weight
from latentserve.model.decoder import Decoder
from latentserve.model.errors import ModelError
from latentserve.model.layers.embedding import Embedding, LMHead, vocabulary_matrix
from latentserve.model.layers.layer import DecoderLayer
from latentserve.model.layers.mla import AbsorbedWeightsSpec
from latentserve.model.loader.checkpoint import EMBEDDING, LM_HEAD
from latentserve.model.lora.interceptor import Target
from latentserve.model.lora.peft import LoRAPair, PeftAdapter, PeftAdapterForLlama, merge_pairs
from latentserve.model.weights.scope import WeightScope
from latentserve.model.weights.source import Values, WeightSource, dequantized
from latentserve.model.weights.specs import (
    ExpertStackSpec,
    LinearSpec,
    MatrixSpec,
    UnmergedLinear,
    WeightSpec,
    merge_rows,
)


@dataclass(frozen=True, eq=False)
class LoRAAdapter:
    """A loaded adapter."""

    digest: str
    decoder: Decoder  # the base or, if the adapter replaces weights, a copy that shares the base's other weights
    factors: dict[Target, tuple[Factors, Gate | None]]  # each with the activation that its GEMM fuses, if any


def load_adapter(
    folder: Path, base: Decoder, source: Callable[[], WeightSource], *, trained_on_llama: bool = False
) -> LoRAAdapter:
    """Load a peft folder for `base`, whose weights `source` opens if they are needed.

    `trained_on_llama` means that the adapter was trained on the Llama that `base` was converted from.
    """
    spec = base.spec
    on_this_stage = partial(base.part.holds, replace(spec, tied_head=False))
    if trained_on_llama:
        peft: PeftAdapter = PeftAdapterForLlama(folder, spec, on_this_stage)
    else:
        peft = PeftAdapter(folder, spec.naming, on_this_stage)
    overlay = _Overlay(peft, cache(source))
    # An adapter changes the LM head apart from the embedding, even where the base ties them.
    base_weights = base.weights | ({vocabulary_matrix(spec, "lm_head"): base.lm_head.weight} if base.lm_head else {})
    factors: dict[Target, tuple[Factors, Gate | None]] = {}

    def adapt(weight_spec: WeightSpec[Any]) -> Any:
        """Return the base's weight, or the adapter's replacement, and note the factors that apply to it."""
        weight = weight_spec.load(overlay, base.backend) if overlay.replaces(weight_spec) else base_weights[weight_spec]
        if isinstance(weight_spec, AbsorbedWeightsSpec) and weight.support and not trained_on_llama:
            weight = weight._replace(support=None)  # training fills in the zeros that the support stands for
        gate = weight_spec.gate if isinstance(weight_spec, MatrixSpec) else None
        for op, operand, pair in _pairs_for(peft, weight_spec, weight):
            if pair and pair.down.numel() and pair.up.any():
                down, up = (factor if factor.ndim == 3 else factor[None] for factor in pair)
                factors[Target(op, operand)] = Factors.of(down, up, base.backend), gate
        return weight

    weights = WeightScope.root(spec, adapt)
    with peft.change_guard:
        decoder = replace(
            base,
            embedding=Embedding(spec, weights) if base.embedding else None,
            lm_head=LMHead(spec, weights, tied=False) if base.lm_head else None,
            layers=tuple(DecoderLayer(spec, i, weights, base.ropes, base.mla_options) for i in base.part.layers),
            weights=weights.loaded,
        )
        peft.finish()
    replaces_weights = any(weight is not base_weights[key] for key, weight in weights.loaded.items())
    return LoRAAdapter(peft.digest, decoder if replaces_weights else base, factors)


def with_adapters(adapters: Sequence[LoRAAdapter]) -> Decoder:
    """Return the decoder that these adapters share, with banks that number them from 1. Index 0 is no adapter."""
    gates = {target: gate for adapter in adapters for target, (_, gate) in adapter.factors.items()}
    banks = {}
    for target, gate in gates.items():
        factors = [adapter.factors[target][0] if target in adapter.factors else None for adapter in adapters]
        banks[target] = Bank.of([None, *factors]), gate
    return replace(adapters[0].decoder, banks=banks)


def _pairs_for(peft: PeftAdapter, spec: WeightSpec[Any], weight: Any) -> Iterator[tuple[str, Weight, LoRAPair | None]]:
    """Yield each op that reads the weight or a part of it, the matrix that it reads, and the change to that matrix."""
    if isinstance(spec, LinearSpec) and isinstance(weight, UnmergedLinear):
        for rows, matrix in zip(spec.parts, weight.weights, strict=True):
            yield "linear", matrix, _linear_pair(peft, replace(spec, parts=(rows,), groups=1))
    elif isinstance(spec, LinearSpec) and ".embed_tokens" in spec.name:
        [table] = spec.parts
        yield "embed", weight, peft.pair(table.module, spec.inputs, table.outputs, "embed")
    elif isinstance(spec, LinearSpec):
        yield "linear", weight, _linear_pair(peft, spec)
    elif isinstance(spec, ExpertStackSpec):
        yield "experts", weight, peft.stacked_pair(spec) or _stack_expert_pairs(peft, spec)
    elif isinstance(spec, AbsorbedWeightsSpec) and (pair := _linear_pair(peft, spec.kv_b)):
        up_k, up_v = pair.up.unflatten(0, (spec.shape.heads, -1)).tensor_split([spec.shape.nope_width], dim=1)
        # The absorbed form multiplies queries by w_k transposed, so there the two factors change places.
        yield "project_k_thd", weight.w_k, LoRAPair(up_k.mT, pair.down.T)
        yield "project_v_htr", weight.w_v, LoRAPair(pair.down, up_v)


def _linear_pair(peft: PeftAdapter, spec: LinearSpec) -> LoRAPair | None:
    """Return the change to a merged matrix, with its rows in the matrix's order."""
    if spec.gate:  # the model that was trained may fuse two modules that the served checkpoint holds apart
        mlp = spec.parts[0].module.rpartition(".")[0]
        if pair := peft.pair(f"{mlp}.gate_up_proj", sum(part.outputs for part in spec.parts), spec.inputs):
            return pair
    outputs = {part.module: part.module_outputs for part in spec.parts}
    sizes = list(outputs.values())
    merged = merge_pairs([peft.pair(module, count, spec.inputs) for module, count in outputs.items()], sizes)
    if not merged:
        return None
    up_by_module = dict(zip(outputs, merged.up.split(sizes), strict=True))
    up = merge_rows([part.select(up_by_module[part.module]) for part in spec.parts], spec.groups)
    return LoRAPair(merged.down, dequantized(up))


def _stack_expert_pairs(peft: PeftAdapter, spec: ExpertStackSpec) -> LoRAPair | None:
    """Return the change to a stack from an adapter that has modules for each expert, padded to the largest rank."""
    no_change = LoRAPair(torch.zeros(0, spec.inputs), torch.zeros(len(spec.parts) * spec.outputs, 0))
    pairs = []
    for expert in range(spec.count):
        by_part = [peft.pair(f"{spec.prefix}.{expert}.{part}", spec.outputs, spec.inputs) for part in spec.parts]
        pairs.append(merge_pairs(by_part, [spec.outputs] * len(by_part)) or no_change)
    rank = max(len(pair.down) for pair in pairs)
    if not rank:
        return None
    return LoRAPair(
        torch.stack([functional.pad(pair.down, (0, 0, 0, rank - len(pair.down))) for pair in pairs]),
        torch.stack([functional.pad(pair.up, (0, rank - len(pair.down))) for pair in pairs]),
    )


class _Overlay(WeightSource):
    """The base model's tensors, overlaid with those whole tensors of an adapter that differ from them."""

    digest = ""

    def __init__(self, peft: PeftAdapter, base: Callable[[], WeightSource]) -> None:
        self.base = base
        self.replacements: dict[str, Tensor] = {}
        for name, tensor in peft.whole_tensors(base).items():
            try:
                base_name = EMBEDDING if name == LM_HEAD and LM_HEAD not in base() else name
                original = base().tensor(base_name, *tensor.shape)
            except ModelError as error:
                raise ModelError(f"{peft.unknown_tensor_error(name)} {error}") from error
            if not torch.equal(tensor.float(), original.float()):
                self.replacements[name] = tensor
        self.quantized = bool(self.replacements) and base().quantized

    def replaces(self, spec: WeightSpec[Any]) -> bool:
        """Return whether the weight is made from any tensor that the adapter replaces."""
        if isinstance(spec, ExpertStackSpec) and any(name.startswith(f"{spec.prefix}.") for name in self.replacements):
            return True
        return not self.replacements.keys().isdisjoint(spec.tensors)

    def __contains__(self, name: str) -> bool:
        return name in self.replacements or name in self.base()

    def values(self, name: str, *shape: int, index: int | None = None) -> Values:
        if name not in self.replacements:
            return self.base().values(name, *shape, index=index)
        return self.replacements[name] if index is None else self.replacements[name][index]
