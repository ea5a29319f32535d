"""One layer of the decoder."""

from dataclasses import dataclass
from typing import Any, TypeAlias

from latentserve.kernels.batch import Batch
from latentserve.kernels.ops import Ops
from latentserve.model.layers.feed_forward import Experts, Mlp, SideBySide
from latentserve.model.layers.gqa import GroupedAttention
from latentserve.model.layers.layer_inputs import InputBranch
from latentserve.model.layers.mla import LatentAttention, MlaOptions
from latentserve.model.layers.recurrent import DeltaNet, GatedConvolution
from latentserve.model.layers.residual import HiddenStates, Norms
from latentserve.model.spec import (
    DeltaNetSpec,
    GqaSpec,
    MixerSpec,
    MlaSpec,
    MlpSpec,
    ModelSpec,
    MoeSpec,
    ParallelMoeSpec,
)
from latentserve.model.weights.specs import Number, Place

Mixer: TypeAlias = LatentAttention | GroupedAttention | GatedConvolution | DeltaNet


@dataclass(frozen=True, eq=False)
class DecoderLayer:
    mixer: Mixer
    feed_forward: Mlp | Experts | SideBySide
    own_input: InputBranch | None
    scale: float | None

    @classmethod
    def needing(cls, model: ModelSpec, number: int, forms: MlaOptions) -> "DecoderLayer":
        """With needs in the place of its weights."""
        spec, at = model.layers[number], root_of(model) / f"layers.{number}"
        first = Norms(at.norm(spec.norms.before_mixer), at.norm(spec.norms.after_mixer))
        second = Norms(at.norm(spec.norms.before_feed_forward), at.norm(spec.norms.after_feed_forward))
        mixer = _mixer(spec.mixer, at, first, forms)
        own_input = InputBranch.needing(model.layer_inputs, at, number) if model.layer_inputs else None
        scale: Any = Number(f"{at.at}.layer_scalar") if spec.scaled else None
        return cls(mixer, _feed_forward(spec.feed_forward, at, second), own_input, scale)

    def forward(self, backend: Ops, flow: HiddenStates, batch: Batch, cache: Any) -> HiddenStates:
        """`backend` is the one that packed the weights, or a wrapper around it. `cache` is of its mixer's kind."""
        flow = self.mixer.forward(backend, flow, batch, cache)
        x = self.feed_forward.forward(backend, flow.x)
        if self.own_input:
            x = self.own_input.forward(backend, x, flow.layer_inputs)
        return flow._replace(x=x if self.scale is None else backend.scale(x, self.scale))

    def write(self, backend: Ops, flow: HiddenStates, batch: Batch, cache: Any) -> None:
        """Only leave the tokens' keys in the cache."""
        assert isinstance(self.mixer, LatentAttention | GroupedAttention)
        self.mixer.write(backend, flow.x, batch, cache)

    def recur(self, backend: Ops, batch: Batch, cache: Any) -> None:
        """Only move any states, by the inputs of the step before."""
        if isinstance(self.mixer, GatedConvolution | DeltaNet):
            self.mixer.recur(backend, cache.inputs_for(backend, len(batch.slots)), batch, cache)


def root_of(model: ModelSpec) -> Place:
    return Place("model", model.hidden_size, model.norm_eps, model.norm_offset)


def _mixer(spec: MixerSpec, at: Place, norms: Norms, forms: MlaOptions) -> Mixer:
    if isinstance(spec, MlaSpec):
        return LatentAttention.needing(spec, at / "self_attn", norms, forms)
    if isinstance(spec, GqaSpec):
        return GroupedAttention.needing(spec, at / "self_attn", norms)
    if isinstance(spec, DeltaNetSpec):
        return DeltaNet.needing(spec, at, norms)
    return GatedConvolution.needing(spec, at / "conv", norms)


def _feed_forward(spec: MlpSpec | MoeSpec | ParallelMoeSpec, at: Place, norms: Norms) -> Mlp | Experts | SideBySide:
    if isinstance(spec, MlpSpec):
        return Mlp.needing(spec, at / "mlp", norms)
    if isinstance(spec, ParallelMoeSpec):
        return SideBySide.needing(spec, at, norms)
    assert norms.before and not norms.after
    return Experts.needing(spec, at / "mlp", norms.before)
