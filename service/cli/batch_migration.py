"""Resuming a `run-batch` output that release 0.3.0 began.

Each of its answers carries that release's fingerprint, which hashed the `repr` of the model's spec. This module works
out the fingerprint that 0.3.0 would have given the loaded models, so that other weights or flags are refused.
"""

from dataclasses import fields, is_dataclass, replace

from latentserve.kernels.operands import Gate, Shape
from latentserve.model import spec as specs
from latentserve.model.digest import digest_of
from latentserve.model.encoders.spec import BertSpec, EncoderSpec
from latentserve.service.engine.engines import Engines
from latentserve.service.engine.fingerprint import DIGITS, Fingerprint

RELEASE = "0.3.0+bda33e69"

# What 0.3.0 called each class, and then each of its fields. A dash stands for a field that it did not have.
_ATTENTION = "shape scale window query_growth input_bias output_bias rope"
STORED_NAMES = {
    Shape: "Shape heads rank nope_width rope_width value_width groups",
    Gate: "Gate slope cubic limit shift",
    BertSpec: "BertSpec token_types padding",
    specs.RopeSpec: "RopeSpec frequencies attention_factor axes interleaved",
    specs.QueryScalingSpec: "QueryGrowth rate period",
    specs.IndexerSpec: "IndexerSpec heads width top_k rope",
    specs.MlaSpec: f"LatentSpec {_ATTENTION} q_lora_rank - sparse indexer",
    specs.GqaSpec: f"GroupedSpec {_ATTENTION} qk_norm value_norm keys_as_values sink_logits fused borrows output_gate",
    specs.ShortConvSpec: "ConvolutionSpec taps bias",
    specs.DeltaNetSpec: "DeltaSpec taps heads groups key_width value_width layout",
    specs.MlpSpec: "MlpSpec width bias gate fused",
    specs.MoeSpec: "ExpertsSpec count top_k each scoring groups top_groups normalize scale shared shared_gate steered "
    "transposed",
    specs.ParallelMoeSpec: "SideBySideSpec mlp experts",
    specs.NormNames: "NormNames before_mixer after_mixer before_feed_forward after_feed_forward",
    specs.LayerSpec: "LayerSpec mixer feed_forward norms scaled",
    specs.PerLayerEmbeddingSpec: "LayerInputsSpec width gate",
    specs.TensorNaming: "Naming renames skipped predicting -",
    specs.StoredBits: "StoredBits experts layers vocabulary - -",
    specs.ModelSpec: "ModelSpec model_type vocab_size hidden_size max_positions eos_token_ids layers norm_eps "
    "tied_head naming norm_offset embedding_scale logits_scale logits_cap layer_inputs stored_bits",
}


class _StoredRepr:
    """Stands for a spec, or a part of one, with the `repr` that it had in 0.3.0."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __repr__(self) -> str:
        value = self.value
        if type(value) is tuple:
            return repr(tuple(map(_StoredRepr, value)))
        if is_dataclass(value):
            parts = [getattr(value, field.name) for field in fields(value)]
        elif isinstance(value, tuple):
            parts = list(value)
        else:
            return repr(value)
        class_name, *names = STORED_NAMES[type(value)].split()
        # A field that 0.3.0 lacked changes the answers if it is set. It is then shown, so that no fingerprint matches.
        shown = [f"{name}={_StoredRepr(part)}" for name, part in zip(names, parts, strict=True) if name != "-" or part]
        return f"{class_name}({', '.join(shown)})"


def _stored_name(fingerprint: Fingerprint, spec: specs.ModelSpec | EncoderSpec) -> str:
    """Return the `system_fingerprint` that 0.3.0 gave one model."""
    fingerprint = fingerprint.without_tower()
    if isinstance(spec, EncoderSpec):
        encoding = digest_of(_StoredRepr(getattr(spec, field.name)) for field in fields(spec) if field.name != "model")
        fingerprint = replace(fingerprint, settings=fingerprint.settings | {"encoding": encoding[:DIGITS]})
        spec = spec.model
    spec = replace(spec, eos_token_ids=frozenset(), naming=specs.TensorNaming(), stored_bits=specs.StoredBits())
    backend = fingerprint.backend
    for name in ("reference", "triton"):  # 0.3.0 named the class of every backend but `cpu`
        class_path = f"latentserve.kernels.{name}.backend:{name.title()}Backend"
        backend = backend.replace(f"{name} (torch ", f"{name} ({class_path}, torch ")
    return replace(fingerprint, release=RELEASE, config=digest_of([_StoredRepr(spec)])[:DIGITS], backend=backend).name


def fingerprint_in_0_3(engines: Engines) -> str:
    """Return what `Engines.fingerprint` was in release 0.3.0, for the same weights and flags."""
    return engines.combine_fingerprints(_stored_name)
