"""One decoder layer: a mixer, which is attention or a recurrence, and then a feed-forward block."""

from typing import Any, TypeAlias

from latentserve.kernels.batch import Batch
from latentserve.kernels.ops import Ops
from latentserve.model.layers.embedding import PerLayerInputBranch
from latentserve.model.layers.feed_forward import Mlp, Moe, ParallelMoe
from latentserve.model.layers.gqa import GqaAttention
from latentserve.model.layers.mla import DEFAULT_MLA_OPTIONS, MlaAttention, MlaOptions
from latentserve.model.layers.recurrent import GatedDeltaNet, ShortConv
from latentserve.model.layers.residual import BranchNorms, HiddenStates
from latentserve.model.layers.rope import RopeTables
from latentserve.model.spec import DeltaNetSpec, GqaSpec, LayerSpec, MlaSpec, MlpSpec, ModelSpec, ParallelMoeSpec
from latentserve.model.weights.scope import WeightScope
from latentserve.model.weights.specs import ScalarSpec

Mixer: TypeAlias = MlaAttention | GqaAttention | ShortConv | GatedDeltaNet


class DecoderLayer:
    """Layer `index` of a model. Its methods take the layer's own cache, which is of its mixer's kind."""

    def __init__(
        self,
        model: ModelSpec,
        index: int,
        weights: WeightScope,
        ropes: RopeTables,
        mla_options: MlaOptions = DEFAULT_MLA_OPTIONS,
    ) -> None:
        spec = model.layers[index]
        weights = weights / f"layers.{index}"
        self.mixer = _build_mixer(spec, weights, ropes, mla_options)
        self.feed_forward = _build_feed_forward(spec, weights)
        self.per_layer_input = None
        if model.per_layer_embedding:
            self.per_layer_input = PerLayerInputBranch(model.per_layer_embedding, weights, index)
        self.output_scale = weights.load(ScalarSpec(weights.name("layer_scalar"))) if spec.has_output_scale else None

    def forward(self, ops: Ops, hidden: HiddenStates, batch: Batch, cache: Any) -> HiddenStates:
        hidden = self.mixer.forward(ops, hidden, batch, cache)
        x = self.feed_forward.forward(ops, hidden.x)
        if self.per_layer_input:
            x = self.per_layer_input.forward(ops, x, hidden.per_layer_inputs)
        if self.output_scale is not None:
            x = ops.scale(x, self.output_scale)
        if hidden.deepstack is None:
            return hidden._replace(x=x)
        remaining = hidden.deepstack[:, 1:] if hidden.deepstack.shape[1] > 1 else None
        return hidden._replace(x=ops.scale(hidden.deepstack[:, 0], residual=x), deepstack=remaining)

    def write_kv(self, ops: Ops, hidden: HiddenStates, batch: Batch, cache: Any) -> None:
        """Write the tokens' keys and values to the KV cache and do nothing else, for layerwise prefill."""
        assert isinstance(self.mixer, MlaAttention | GqaAttention)
        self.mixer.write_kv(ops, hidden.x, batch, cache)

    def replay_recurrence(self, ops: Ops, batch: Batch, cache: Any) -> None:
        """Advance a recurrent state over the accepted draft tokens, from the inputs that the last step saved."""
        if isinstance(self.mixer, ShortConv | GatedDeltaNet):
            self.mixer.recurrence(ops, cache.input_buffers(ops, len(batch.slots)), batch, cache)


def _build_mixer(layer: LayerSpec, weights: WeightScope, ropes: RopeTables, mla_options: MlaOptions) -> Mixer:
    spec = layer.mixer
    norms = _load_norms(weights, layer.norms.before_mixer, layer.norms.after_mixer)
    if isinstance(spec, MlaSpec):
        return MlaAttention(spec, weights / "self_attn", norms, ropes, mla_options)
    if isinstance(spec, GqaSpec):
        return GqaAttention(spec, weights / "self_attn", norms, ropes)
    if isinstance(spec, DeltaNetSpec):
        return GatedDeltaNet(spec, weights / ("self_attn" if spec.layout == "low rank" else "linear_attn"), norms)
    return ShortConv(spec, weights / "conv", norms)


def _build_feed_forward(layer: LayerSpec, weights: WeightScope) -> Mlp | Moe | ParallelMoe:
    spec = layer.feed_forward
    norms = _load_norms(weights, layer.norms.before_feed_forward, layer.norms.after_feed_forward)
    if isinstance(spec, MlpSpec):
        return Mlp(spec, weights / "mlp", norms)
    if isinstance(spec, ParallelMoeSpec):
        return ParallelMoe(spec, weights, norms)
    assert layer.norms.before_feed_forward and not layer.norms.after_feed_forward, "a MoE has only an input norm"
    return Moe(spec, weights / "mlp", weights.norm(layer.norms.before_feed_forward))


def _load_norms(weights: WeightScope, pre: str | None, post: str | None) -> BranchNorms:
    return BranchNorms(weights.norm(pre) if pre else None, weights.norm(post) if post else None)
