"""All that an answer's bits depend on, and a short name for it."""

from collections.abc import Mapping
from dataclasses import astuple, dataclass, replace
from functools import cached_property
from typing import Any

import torch

from latentserve.kernels.contract import Backend
from latentserve.model.chat.tokenizer import Tokenizer
from latentserve.model.decoder import Decoder
from latentserve.model.digest import digest_of
from latentserve.model.release import RELEASE
from latentserve.model.spec import ModelSpec, Naming, StoredBits
from latentserve.service.engine.options import EngineOptions


@dataclass(frozen=True)
class Fingerprint:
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
        tokenizer: Tokenizer | None,
        options: EngineOptions,
        defaults: Mapping[str, Any],
        end_tokens: frozenset[int],
    ) -> "Fingerprint":
        settings = {
            "kv_cache_dtype": "int8" if decoder.int8_cache else "auto",
            "prefill_form": "expanded" if decoder.expands_prompts else "absorbed",
            "tool_call_parser": options.tool_call_parser,
            "reasoning_parser": options.reasoning_parser,
            "sampling_defaults": dict(sorted(defaults.items())),
            "end_tokens": sorted(end_tokens),  # the engine's, which new weights do not change
        }
        return cls.of_model(decoder.weights_digest, decoder.spec, tokenizer, decoder.backend, settings)

    @classmethod
    def of_model(
        cls, weights: str, spec: ModelSpec, tokenizer: Tokenizer | None, backend: Backend, settings: dict[str, Any]
    ) -> "Fingerprint":
        name, kind = backend.name, type(backend)
        if kind.__module__ != "latentserve.kernels.cpu.backend":  # only that one's bits are the same on all hardware
            on_gpu = backend.device.type == "cuda"
            hardware = torch.cuda.get_device_name(backend.device) if on_gpu else torch.backends.cpu.get_cpu_capability()
            name = f"{name} ({kind.__module__}:{kind.__qualname__}, torch {torch.__version__}, {hardware})"
        config = digest_of([replace(spec, eos_token_ids=frozenset(), naming=Naming(), stored_bits=StoredBits())])
        settings = {"dtype": str(backend.dtype).removeprefix("torch."), "quantization": backend.quantization} | settings
        return cls(RELEASE, weights[:16], config[:16], tokenizer.digest[:16] if tokenizer else None, name, settings)

    def with_adapter(self, digest: str) -> "Fingerprint":
        return replace(self, weights=digest_of([self.weights, digest])[:16])

    @cached_property
    def name(self) -> str:
        return f"fp_{digest_of(astuple(self))[:16]}"
