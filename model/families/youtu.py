"""Youtu-LLM."""

from latentserve.model.families.common import latent
from latentserve.model.fields import Fields
from latentserve.model.spec import ModelSpec


def youtu(config: Fields) -> ModelSpec:
    return latent(config.assuming(rope_interleave=True, tie_word_embeddings=True).fixing(mlp_bias=False))
