"""The decoder: token ids to hidden states, and hidden states to logits.

Expanded prefill aside, a pass only calls kernels and takes views, so that `Backend.step` can record and replay it.
"""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from latentserve.kernels.backend import Backend, Weight
from latentserve.kernels.batch import Batch
from latentserve.kernels.operands import Norm
from latentserve.model.adapter import Adapter
from latentserve.model.cache import Cache, bytes_per_token, new_layer_cache
from latentserve.model.calibration.layers import PASSAGE_TOKENS, calibrated_layers, passages
from latentserve.model.checkpoint import Checkpoint, DummyWeights, Weights
from latentserve.model.config import ModelConfig, ModelError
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
        adapter: Adapter | None = None,
        weights: Weights | None = None,
        kept_as: Path | None = None,
    ) -> "Decoder":
        """Read and pack a checkpoint. With `dummy`, the weights are random and only config.json is read.

        `rope` is made to cover `context` positions, by default all. int4 is calibrated with `tokenizer`, by default the
        folder's, and kept in the place of the folder `kept_as`, by default its own.
        """
        config = ModelConfig.read(folder)
        check_forms(config, prefill_form, cache_write)
        int8_cache = wants_int8_cache(backend, kv_cache_dtype)
        hidden, device = config.hidden_size, backend.device
        home, folder = kept_as or Path(folder), Path(folder)
        if not weights:
            weights = DummyWeights() if dummy else Checkpoint(folder, config.fp8_block, adapter, passing=folder != home)
        table = RopeTable(config.rope, config.max_positions, device)
        table.cover(config.max_positions if context is None else max(context, PASSAGE_TOKENS))
        expanded = config.family.attention == "latent" and prefill_form == "expanded"
        blueprint = Blueprint(config, table.rope, expanded, spliced=cache_write == "spliced")

        # The largest matrices go first, while there is room for their unpacked copies.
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
            int8_cache,
            weights.digest,
        )
        if backend.calibrator and isinstance(weights, Checkpoint):
            text = passages(tokenizer or Tokenizer.load(folder), config)
            embed = partial(ends.embed, backend)
            return replace(ends, layers=calibrated_layers(backend, weights, blueprint, text, embed, home))
        layers = tuple(blueprint.build(backend, weights, number) for number in blueprint.numbers("Loading"))
        if isinstance(weights, Checkpoint):
            weights.refuse_unread(config.num_layers)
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


def check_forms(config: ModelConfig, prefill_form: str, cache_write: str) -> None:
    if prefill_form not in ("absorbed", "expanded"):
        raise ModelError(f"Unknown prefill form {prefill_form!r}. Choose absorbed or expanded.")
    if cache_write not in ("fused", "spliced"):
        raise ModelError(f"Unknown cache write {cache_write!r}. Choose fused or spliced.")
    if config.sparse and prefill_form == "expanded":
        raise ModelError("A model with sparse attention has no expanded prefill. Use --prefill-form absorbed.")


def wants_int8_cache(backend: Backend, kv_cache_dtype: str) -> bool:
    if kv_cache_dtype not in ("auto", "int8"):
        raise ModelError(f"Unknown cache type {kv_cache_dtype!r}. Choose auto or int8.")
    if kv_cache_dtype == "int8" and not backend.int8_cache:
        raise ModelError(f"The {backend.name} backend has no int8 cache. Use --kv-cache-dtype auto.")
    return kv_cache_dtype == "int8"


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
