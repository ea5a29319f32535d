"""The `system_fingerprint`: a short name for everything that the bits of an answer depend on.

The engine is batch-invariant, so the batch, the thread count, the cache's size and speculative decoding are not part
of it.
"""

from collections.abc import Mapping
from dataclasses import astuple, dataclass, replace
from functools import cached_property
from typing import Any

import torch

from latentserve import kernels
from latentserve.kernels.backend import Backend
from latentserve.model.chat.tokenizer import Tokenizer
from latentserve.model.decoder import Decoder
from latentserve.model.digest import digest_of
from latentserve.model.release import RELEASE
from latentserve.model.spec import ModelSpec
from latentserve.model.vision.tower import VisionTower
from latentserve.service.engine.options import EngineOptions

DIGITS = 16  # the hex digits that are kept of each digest


@dataclass(frozen=True)
class Fingerprint:
    """The parts of a fingerprint, which `/v1/models` shows."""

    release: str
    weights: str
    config: str
    tokenizer: str | None  # with its chat templates
    backend: str
    settings: dict[str, Any]

    @classmethod
    def of(
        cls,
        decoder: Decoder,
        tower: VisionTower | None,
        tokenizer: Tokenizer | None,
        options: EngineOptions,
        sampling_defaults: Mapping[str, Any],
        end_tokens: frozenset[int],
    ) -> "Fingerprint":
        """Return the fingerprint of a model that generates text."""
        settings = {
            "kv_cache_dtype": "int8" if decoder.int8_cache else "auto",
            "prefill_form": "expanded" if decoder.expands_prompts else "absorbed",
            "tool_call_parser": options.tool_call_parser,
            "reasoning_parser": options.reasoning_parser,
            "sampling_defaults": dict(sorted(sampling_defaults.items())),
            "end_tokens": sorted(end_tokens),  # the engine's, which new weights do not change
        }
        if tower:
            settings["vision_tower"] = tower.digest[:DIGITS]
        return cls.of_model(decoder.weights_digest, decoder.spec, tokenizer, decoder.backend, settings)

    @classmethod
    def of_model(
        cls, weights: str, spec: ModelSpec, tokenizer: Tokenizer | None, backend: Backend, settings: dict[str, Any]
    ) -> "Fingerprint":
        """Return the fingerprint of any model, given the digest of its weights and the settings that it depends on."""
        precision = {"dtype": str(backend.dtype).removeprefix("torch."), "quantization": backend.quantization}
        return cls(
            release=RELEASE,
            weights=weights[:DIGITS],
            config=_config_digest(spec)[:DIGITS],
            tokenizer=tokenizer.digest[:DIGITS] if tokenizer else None,
            backend=_describe_backend(backend),
            settings=precision | settings,
        )

    def with_adapter(self, digest: str) -> "Fingerprint":
        """Return the fingerprint of these weights under the LoRA adapter that has this digest."""
        return replace(self, weights=digest_of([self.weights, digest])[:DIGITS])

    def without_tower(self) -> "Fingerprint":
        """Return the fingerprint that the same model has under --language-model-only."""
        return replace(self, settings={name: value for name, value in self.settings.items() if name != "vision_tower"})

    @cached_property
    def name(self) -> str:
        return f"fp_{digest_of(astuple(self))[:DIGITS]}"


def _config_digest(spec: ModelSpec) -> str:
    """Digest the spec, without its end tokens and without how the checkpoint names and stores its tensors."""
    left_out: dict[str, Any] = {"eos_token_ids": None, "naming": None, "stored_bits": None}
    return digest_of([replace(spec, **left_out)])


def _describe_backend(backend: Backend) -> str:
    """Name a backend and, unless it gives the same bits on all hardware, what it runs on."""
    backend_class = type(backend)
    is_built_in = backend_class.__module__.startswith(f"{kernels.__name__}.")
    if is_built_in and backend.name == "cpu":
        return backend.name
    if backend.device.type == "cuda":
        hardware = torch.cuda.get_device_name(backend.device)
    else:
        hardware = torch.backends.cpu.get_cpu_capability()
    platform = f"torch {torch.__version__}, {hardware}"
    if is_built_in:
        return f"{backend.name} ({platform})"
    return f"{backend.name} ({backend_class.__module__}:{backend_class.__qualname__}, {platform})"
