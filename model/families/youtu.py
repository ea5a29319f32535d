"""Youtu-LLM."""

from latentserve.model.config import Config
from latentserve.model.families.common import latent
from latentserve.model.spec import ModelSpec


def youtu(config: Config) -> ModelSpec:
    return latent(config.assuming(rope_interleave=True, tie_word_embeddings=True).fixing(mlp_bias=False))
