"""All that an answer's bits depend on, and a short name for it."""

from collections.abc import Mapping
from dataclasses import astuple, dataclass, replace
from functools import cached_property
from typing import Any

import torch

from latentserve.model.chat.tokenizer import Tokenizer
from latentserve.model.decoder import Decoder
from latentserve.model.digest import digest_of
from latentserve.model.release import RELEASE
from latentserve.model.spec import Naming, StoredBits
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
        backend, kind = decoder.backend, type(decoder.backend)
        name = backend.name
        if kind.__module__ != "latentserve.kernels.cpu.backend":  # only that one's bits are the same on all hardware
            on_gpu = backend.device.type == "cuda"
            hardware = torch.cuda.get_device_name(backend.device) if on_gpu else torch.backends.cpu.get_cpu_capability()
            name = f"{name} ({kind.__module__}:{kind.__qualname__}, torch {torch.__version__}, {hardware})"
        settings = {
            "dtype": str(backend.dtype).removeprefix("torch."),
            "quantization": backend.quantization,
            "kv_cache_dtype": "int8" if decoder.int8_cache else "auto",
            "prefill_form": "expanded" if decoder.expands_prompts else "absorbed",
            "tool_call_parser": options.tool_call_parser,
            "reasoning_parser": options.reasoning_parser,
            "sampling_defaults": dict(sorted(defaults.items())),
            "end_tokens": sorted(end_tokens),  # the engine's, which new weights do not change
        }
        weights = decoder.weights_digest[:16]
        config = digest_of(
            [replace(decoder.spec, eos_token_ids=frozenset(), naming=Naming(), stored_bits=StoredBits())]
        )[:16]
        return cls(RELEASE, weights, config, tokenizer.digest[:16] if tokenizer else None, name, settings)

    @cached_property
    def name(self) -> str:
        return f"fp_{digest_of(astuple(self))[:16]}"
