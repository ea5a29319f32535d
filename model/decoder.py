"""The decoder: token ids to hidden states, and hidden states to logits.

Expanded prefill aside, a pass only calls kernels and takes views, so that `Backend.step` can record and replay it.
"""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from latentserve.kernels.batch import Batch
from latentserve.kernels.contract import Backend, Weight
from latentserve.kernels.operands import Norm
from latentserve.kernels.progress import doing, tracked
from latentserve.model.cache import Cache, bytes_per_token, new_layer_cache
from latentserve.model.calibration.layers import PASSAGE_TOKENS, calibrated_layers, passages
from latentserve.model.checkpoint import Checkpoint, DummyWeights, Weights
from latentserve.model.config import ModelConfig
from latentserve.model.fields import ModelError
from latentserve.model.layer import Blueprint, Layer
from latentserve.model.rope import RopeTable
from latentserve.model.tokenizer import Tokenizer

DWARFING = 2.0**30  # a norm whose eps is the square of this ignores its input's size, and so only multiplies


@dataclass(frozen=True, eq=False)
class Decoder:
    config: ModelConfig
    backend: Backend
    embedding: Weight
    embedding_gain: Norm | None
    rope: RopeTable
    layers: tuple[Layer, ...]
    final_norm: Norm
    head: Weight
    expands_prompts: bool
    int8_cache: bool
    weights_digest: str

    @classmethod
    def load(
        cls,
        folder: Path | str,
        backend: Backend,
        *,
        prefill_form: str = "absorbed",
        cache_write: str = "fused",
        kv_cache_dtype: str = "auto",
        dummy: bool = False,
        context: int | None = None,
        tokenizer: Tokenizer | None = None,
        weights: Weights | None = None,
        kept_as: Path | None = None,
    ) -> "Decoder":
        """Read and pack a checkpoint. With `dummy`, the weights are random and only config.json is read.

        `rope` is made to cover `context` positions, by default all. int4 is calibrated with `tokenizer`, by default the
        folder's, and kept in the place of the folder `kept_as`, by default its own.
        """
        config = ModelConfig.read(folder)
        check_forms(config, prefill_form)
        hidden, device = config.hidden_size, backend.device
        weights = weights or (DummyWeights() if dummy else Checkpoint(Path(folder)))
        table = RopeTable(config.rope, config.max_positions, device)
        table.cover(config.max_positions if context is None else max(context, PASSAGE_TOKENS))
        expanded = config.family.attention == "latent" and prefill_form == "expanded"
        blueprint = Blueprint(config, table.rope, expanded, spliced=cache_write == "spliced")

        # The largest matrices go first, while there is room for their unpacked copies.
        with doing("Loading the vocabulary"):
            embedding, head = _pack_vocabulary(backend, weights, config)
        gain = Norm(torch.full((hidden,), config.embedding_scale * DWARFING, device=device), DWARFING**2)
        final_norm = weights.norm("model.norm", hidden, config.rms_norm_eps, device)
        final_norm = replace(final_norm, weight=final_norm.weight * config.logits_scale)
        embedding_gain = None if config.embedding_scale == 1 else gain
        ends = cls(
            config,
            backend,
            embedding,
            embedding_gain,
            table,
            (),
            final_norm,
            head,
            expanded,
            kv_cache_dtype == "int8",
            weights.digest,
        )
        if backend.calibrator and isinstance(weights, Checkpoint):
            text = passages(tokenizer or Tokenizer.load(folder), config)
            embed = partial(ends.embed, backend)
            return replace(
                ends, layers=calibrated_layers(backend, weights, blueprint, text, embed, kept_as or Path(folder))
            )
        layers = tuple(
            blueprint.build(backend, weights, number)
            for number in tracked(range(config.num_layers), "Loading the layers")
        )
        if isinstance(weights, Checkpoint):
            weights.finish()
        return replace(ends, layers=layers)

    @property
    def cache_bytes_per_token(self) -> int:
        return bytes_per_token(self.backend, self.config, self.int8_cache)

    def new_cache(self, pages: int, page_size: int) -> Cache:
        return tuple(new_layer_cache(self.backend, self.config, pages, page_size, self.int8_cache) for _ in self.layers)

    def embed(self, backend: Backend, token_ids: Tensor) -> Tensor:
        """token_ids [T] int32 -> [T, C] fp32. `backend` is the decoder's own, or a wrapper around it."""
        x = backend.embed(token_ids, self.embedding)
        return backend.norm(x, self.embedding_gain) if self.embedding_gain else x

    def forward(self, token_ids: Tensor, batch: Batch, cache: Cache) -> Tensor:
        """token_ids [T] int32 -> [T, C] fp32, before the final norm. `rope` must cover the positions."""
        x = self.embed(self.backend, token_ids)
        for layer, layer_cache in zip(self.layers, cache, strict=True):
            x = layer.forward(self.backend, x, batch, layer_cache)
        return x

    def logits(self, hidden: Tensor, out: Tensor | None = None) -> Tensor:
        """hidden [n, C] -> [n, vocabulary]."""
        return self.backend.linear(hidden, self.head, norm=self.final_norm, out=out)


def check_forms(config: ModelConfig, prefill_form: str) -> None:
    if config.sparse and prefill_form == "expanded":
        raise ModelError("A model with sparse attention has no expanded prefill. Use --prefill-form absorbed.")


def _pack_vocabulary(backend: Backend, weights: Weights, config: ModelConfig) -> tuple[Weight, Weight]:
    """The embedding and the head. As in transformers, a stored head that differs is used even if it is called tied."""
    shape = config.vocab_size, config.hidden_size
    table = weights.matrix("model.embed_tokens", *shape)
    tied = config.tied_head and (
        "lm_head.weight" not in weights or torch.equal(weights.matrix("lm_head", *shape).values, table.values)
    )
    embedding = backend.pack_sensitive(table)
    del table
    return embedding, embedding if tied else backend.pack_sensitive(weights.matrix("lm_head", *shape))
