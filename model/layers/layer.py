"""One layer of the decoder."""

from dataclasses import dataclass
from typing import Any

from latentserve.kernels.batch import Batch
from latentserve.kernels.contract import Backend
from latentserve.model.layers.branch import Flow, Norms
from latentserve.model.layers.cache import LayerCache
from latentserve.model.layers.feed_forward import Experts, Mlp, SideBySide
from latentserve.model.layers.grouped import GroupedAttention
from latentserve.model.layers.latent import Forms, LatentAttention
from latentserve.model.layers.layer_inputs import InputBranch
from latentserve.model.spec import ExpertsSpec, LatentSpec, MlpSpec, ModelSpec, SideBySideSpec
from latentserve.model.weights.needs import Number, Place


@dataclass(frozen=True, eq=False)
class Layer:
    mixer: LatentAttention | GroupedAttention
    feed_forward: Mlp | Experts | SideBySide
    own_input: InputBranch | None
    scale: float | None

    @classmethod
    def needing(cls, model: ModelSpec, number: int, forms: Forms) -> "Layer":
        """With needs in the place of its weights."""
        spec, at = model.layers[number], root_of(model) / f"layers.{number}"
        first = Norms(at.norm(spec.norms.before_mixer), at.norm(spec.norms.after_mixer))
        second = Norms(at.norm(spec.norms.before_feed_forward), at.norm(spec.norms.after_feed_forward))
        mixer: LatentAttention | GroupedAttention
        if isinstance(spec.mixer, LatentSpec):
            mixer = LatentAttention.needing(spec.mixer, at / "self_attn", first, forms)
        else:
            mixer = GroupedAttention.needing(spec.mixer, at / "self_attn", first)
        own_input = InputBranch.needing(model.layer_inputs, at, number) if model.layer_inputs else None
        scale: Any = Number(f"{at.at}.layer_scalar") if spec.scaled else None
        return cls(mixer, _feed_forward(spec.feed_forward, at, second), own_input, scale)

    def forward(self, backend: Backend, flow: Flow, batch: Batch, cache: LayerCache) -> Flow:
        """`backend` is the one that packed the weights, or a wrapper around it."""
        flow = self.mixer.forward(backend, flow, batch.for_window(self.mixer.spec.window), cache)
        x = self.feed_forward.forward(backend, flow.x)
        if self.own_input:
            x = self.own_input.forward(backend, x, flow.layer_inputs)
        return flow._replace(x=x if self.scale is None else backend.scale(x, self.scale))

    def write(self, backend: Backend, flow: Flow, batch: Batch, cache: LayerCache) -> None:
        """Only leave the tokens' keys in the cache."""
        self.mixer.write(backend, flow.x, batch.for_window(self.mixer.spec.window), cache)


def root_of(model: ModelSpec) -> Place:
    return Place("model", model.hidden_size, model.norm_eps, model.norm_offset)


def _feed_forward(spec: MlpSpec | ExpertsSpec | SideBySideSpec, at: Place, norms: Norms) -> Mlp | Experts | SideBySide:
    if isinstance(spec, MlpSpec):
        return Mlp.needing(spec, at / "mlp", norms)
    if isinstance(spec, SideBySideSpec):
        return SideBySide.needing(spec, at, norms)
    assert norms.before and not norms.after
    return Experts.needing(spec, at / "mlp", norms.before)
