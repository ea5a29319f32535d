"""The multi-token prediction (MTP) head of DeepSeek-V3, GLM and Qwen3.5, which proposes draft tokens.

It predicts what follows a token before the model has run that token. Its inputs are the token's embedding and the
model's normed hidden state at the token before:

    x      = eh_proj @ [enorm(embedding); hnorm(previous hidden state)]
    hidden = norm(decoder_layer(x))

The model's LM head turns `hidden` into logits. `hidden` can also stand in for the model's own, to go one token further.
"""

from torch import Tensor

from latentserve.kernels.batch import Batch
from latentserve.kernels.ops import Ops
from latentserve.model.layers.kv_cache import AttentionCache
from latentserve.model.layers.layer import DecoderLayer
from latentserve.model.layers.residual import HiddenStates
from latentserve.model.layers.rope import RopeTables
from latentserve.model.spec import ModelSpec
from latentserve.model.weights.scope import WeightScope


class MtpHead:
    """The head's own weights. It shares the model's embedding and LM head, which its caller applies."""

    def __init__(self, spec: ModelSpec, weights: WeightScope, ropes: RopeTables) -> None:
        """`spec` comes from `ModelSpec.with_mtp_layer`, so its last layer is the head's."""
        index = spec.layer_indices[-1]
        own = weights / f"layers.{index}"
        self.spec = spec
        self.embedding_norm = own.norm("enorm")
        self.hidden_norm = own.norm("hnorm")
        self.projection = own.linear("eh_proj", spec.hidden_size, 2 * spec.hidden_size, precision="8 bits")
        self.layer = DecoderLayer(spec, index, weights, ropes)
        self.output_norm = own.norm("shared_head.norm")

    def forward(self, ops: Ops, embeddings: Tensor, previous: Tensor, batch: Batch, cache: AttentionCache) -> Tensor:
        """Compute the head's normed hidden states. embeddings [T, C], previous [T, C] -> [T, C]."""
        hidden = self.layer.forward(ops, self._project(ops, embeddings, previous), batch, cache)
        return ops.norm(hidden.x, self.output_norm)

    def write_kv(self, ops: Ops, embeddings: Tensor, previous: Tensor, batch: Batch, cache: AttentionCache) -> None:
        """Write the tokens' keys and values alone. The head has one layer, so they need no attention and no MLP."""
        self.layer.write_kv(ops, self._project(ops, embeddings, previous), batch, cache)

    def _project(self, ops: Ops, embeddings: Tensor, previous: Tensor) -> HiddenStates:
        num_tokens, hidden_size = embeddings.shape
        joined = ops.empty(num_tokens, 2 * hidden_size)
        ops.norm(embeddings, self.embedding_norm, out=joined[:, :hidden_size])
        ops.norm(previous, self.hidden_norm, out=joined[:, hidden_size:])
        return HiddenStates(ops.linear(joined, self.projection))
