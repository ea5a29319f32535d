"""How each of llama.cpp's architectures differs: in the config that it stands for, and in its tensors."""

from collections.abc import Callable
from dataclasses import dataclass, field

from latentserve.model.families.rope import FULL, SLIDING
from latentserve.model.gguf import hybrids
from latentserve.model.gguf.metadata import ConfigDict, GgufModel, check_understood

SOFTMAX, SIGMOID = 1, 2  # as values of expert_gating_func
THETA, WINDOW = "rope.freq_base", "attention.sliding_window"
OLLAMAS_GEMMA3_KEYS = ("rope.global.freq_base", "mm.tokens_per_image", "tokenizer.ggml.add_padding_token")


@dataclass(frozen=True)
class Architecture:
    model_type: str
    differences: Callable[[GgufModel], ConfigDict] = lambda _: {}
    names: dict[str, str] = field(default_factory=dict)  # of a layer's tensors, where they are not the usual ones
    paired_rope: bool = False  # the converter moves the rows of q and k
    norm_offset: float = 0.0  # which the converter adds
    required: tuple[str, ...] = ()  # keys for which llama.cpp has no default, or not the family's
    has_usual_epsilon: bool = False  # so a file may leave it out


def _llama(model: GgufModel) -> ConfigDict:
    model.own.choice("expert_count", 0)
    return {}


def _granite(model: GgufModel) -> ConfigDict:
    model.own.choice("rope.scaling.finetuned", True)  # here false would mean that there is no rope
    return {"attention_multiplier": model.own.number("attention.scale", model.head_width**-0.5)}


def _dense_granite(model: GgufModel) -> ConfigDict:
    return _llama(model) | _granite(model)


def _smollm3(model: GgufModel) -> ConfigDict:
    return {"no_rope_layers": model.own.get("attention.rope_pattern")}


def _mistral3(model: GgufModel) -> ConfigDict:
    scales = {"mscale": 1.0, "mscale_all_dim": model.own.get("rope.scaling.yarn_log_multiplier")}
    return {"rope_parameters": model.rope(**scales, llama_4_scaling_beta=model.own.get("attention.temperature_scale"))}


def _qwen3_moe(model: GgufModel) -> ConfigDict:
    dense = [layer for layer, is_dense in enumerate(model.having("ffn_up.weight")) if is_dense]
    return {"norm_topk_prob": True, "mlp_only_layers": dense}


def _qwen3_vl(model: GgufModel) -> ConfigDict:
    return {"rope_parameters": model.rope(mrope_section=model.own.integers("rope.dimension_sections")[:3])}


def _qwen3_vl_moe(model: GgufModel) -> ConfigDict:
    return _qwen3_vl(model) | _qwen3_moe(model)


def _partial_rope(model: GgufModel) -> ConfigDict:
    turned = model.own.integer("rope.dimension_count", model.head_width)
    return {"partial_rotary_factor": min(1, (turned + 0.5) / model.head_width)}


def _phi3(model: GgufModel) -> ConfigDict:
    trained = model.own.get("rope.scaling.original_context_length", model.own.get("context_length"))
    return _partial_rope(model) | {"original_max_position_embeddings": trained}


def _deepseeks_experts(model: GgufModel) -> ConfigDict:
    own, count = model.own, model.own.get("expert_count") or None
    return {
        "n_routed_experts": count,
        "first_k_dense_replace": sum(model.having("ffn_up.weight")),
        "n_shared_experts": own.get("expert_shared_count", 0),
        "n_group": own.get("expert_group_count") or 1,
        "topk_group": own.get("expert_group_used_count") or 1,
        "routed_scaling_factor": own.get("expert_weights_scale") or 1.0,
        "norm_topk_prob": own.flag("expert_weights_norm"),
    }


def _glm4_moe(model: GgufModel) -> ConfigDict:
    model.own.choice("expert_gating_func", SIGMOID)
    return _deepseeks_experts(model) | _partial_rope(model) | {"use_qk_norm": any(model.having("attn_q_norm.weight"))}


def _latent(model: GgufModel) -> ConfigDict:
    own, turned = model.own, model.own.integer("rope.dimension_count")
    key_width = own.integer("attention.key_length_mla", model.head_width)
    if not (value_width := own.get("attention.value_length_mla")):
        value_width = model.rows("blk.0.attn_kv_b.weight") // own.integer("attention.head_count") - key_width + turned
    return {"qk_rope_head_dim": turned, "qk_nope_head_dim": key_width - turned, "v_head_dim": value_width}


def _deepseek(model: GgufModel) -> ConfigDict:
    """DeepSeek-V2 and V3, Mistral 4 and their kin, which differ in their routers."""
    own, config = model.own, _latent(model) | _deepseeks_experts(model)
    weight = (
        round(10 * own.number("rope.scaling.yarn_log_multiplier"), 6)
        if own.get("rope.scaling.yarn_log_multiplier")
        else None
    )
    rope = {"mscale": weight, "mscale_all_dim": weight}
    if model.architecture == "mistral4" or "attention.temperature_scale" in own:
        own.choice("expert_gating_func", SOFTMAX)
        own.choice("attention.temperature_length", own.get("rope.scaling.original_context_length"))
        # The converter leaves Mistral Small 4's rate out.
        rope["llama_4_scaling_beta"] = own.get("attention.temperature_scale", 0.1)
        config["model_type"] = "mistral4"
    elif model.architecture == "deepseek2" and model.having("ffn_gate_inp.weight") != model.having("exp_probs_b.bias"):
        own.choice("expert_weights_norm", False)
        own.choice("expert_gating_func", SOFTMAX)
        config |= {"model_type": "deepseek_v2", "topk_method": "group_limited_greedy"}
    elif model.architecture == "deepseek2" and own.get("tokenizer.ggml.pre") in ("glm4", "glm5"):
        own.choice("expert_gating_func", SIGMOID)
        kinds = ["dense" if dense else "sparse" for dense in model.having("ffn_up.weight")]
        config |= {"model_type": "glm4_moe_lite", "mlp_layer_types": kinds}
    elif any(model.having("ffn_gate_inp.weight")):
        own.choice("expert_gating_func", SIGMOID)  # if the key is missing, the router's bias says so
    return config | {"rope_parameters": model.rope(**rope)}


def _glm_dsa(model: GgufModel) -> ConfigDict:
    full = model.own.get("attention.indexer.types") or model.having("indexer.proj.weight")
    if "attention.indexer.types" not in model.own and model.own.integer("context_length") >= 1 << 20:
        # GLM-5.2's first files copy each indexer into the layers that share it, and do not say which those are.
        full = [layer < 2 or layer % 4 == 2 for layer in range(model.layers)]
    return _deepseek(model) | {"indexer_types": ["full" if own else "shared" for own in full][: model.layers]}


def _gemma3(model: GgufModel) -> ConfigDict:
    own, local = model.own, {"rope_theta": model.own.number("rope.freq_base_swa", 10_000)}
    as_27b = own.integer("embedding_length") // own.integer("attention.head_count")  # which no key says
    config: ConfigDict = {
        "rope_parameters": {FULL: model.rope(rope_theta=own.number("rope.freq_base", 1e6)), SLIDING: local},
        "query_pre_attn_scalar": as_27b if model.layers == 62 else model.head_width,
        "layer_types": model.layer_types(6) if own.get("attention.sliding_window") else [FULL] * model.layers,
    }
    if not any(key in own for key in OLLAMAS_GEMMA3_KEYS):
        return config
    # Ollama's first files are wrong in two ways, which its own engine puts right by the number of layers.
    if model.layers == 26:
        config["final_logit_softcapping"] = None
    if model.layers in (34, 48, 62) and "rope.scaling.factor" not in own:
        config["rope_parameters"][FULL] |= {"rope_type": "linear", "factor": 8.0}
    return config


def _gemma4(model: GgufModel) -> ConfigDict:
    own, kinds = model.own, model.layer_types()
    model.rows("rope_freqs.weight")  # it alone says which frequencies turn
    slowdowns = model.numbers("rope_freqs") or [1.0]
    own.choice("rope.scaling.factor", 1)
    own.choice("rope.dimension_count_swa", own.integer("attention.key_length_swa"))
    groups, widths = own.integers("attention.head_count_kv") or [0], own.integers("feed_forward_length") or [0]
    sizes = {FULL: model.head_width, SLIDING: own.integer("attention.key_length_swa")}
    turning = {"partial_rotary_factor": (slowdowns.count(1.0) + 0.5) / len(slowdowns), "rope_type": "proportional"}
    return {
        "layer_types": kinds,
        "num_key_value_heads": groups[0],
        "per_layer_config": {
            str(layer): {"head_dim": sizes[kind], "num_key_value_heads": groups[layer % len(groups)]}
            for layer, kind in enumerate(kinds)
        },
        "attention_k_eq_v": model.having("attn_k.weight") != model.having("attn_v.weight"),
        "num_kv_shared_layers": own.get("attention.shared_kv_layers", 0),
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "hidden_size_per_layer_input": own.get("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": model.rows("token_embd.weight"),
        "enable_moe_block": bool(own.get("expert_count")),
        "num_experts": own.get("expert_count"),
        "top_k_experts": own.get("expert_used_count"),
        "rope_parameters": {
            FULL: {"rope_theta": own.number("rope.freq_base")} | turning,
            SLIDING: {"rope_theta": own.number("rope.freq_base_swa", 10_000)},
        },
    }


def _olmo(model: GgufModel) -> ConfigDict:
    if not model.own.get("attention.sliding_window"):
        return {}
    model.require("rope.freq_base")
    local = {"rope_theta": model.own.number("rope.freq_base_swa", model.own.number("rope.freq_base"))}
    ropes = {FULL: model.rope(), SLIDING: local}
    return {"model_type": "olmo3", "layer_types": model.layer_types(4), "rope_parameters": ropes}


def _gpt_oss(model: GgufModel) -> ConfigDict:
    model.own.choice("rope.freq_base_swa", model.own.number("rope.freq_base"))
    return {"layer_types": model.layer_types(2), "rope_parameters": model.rope(truncate=False)}


def _lfm2(model: GgufModel) -> ConfigDict:
    model.own.choice("expert_gating_func", SIGMOID)
    model.own.choice(WINDOW, 0)
    return hybrids.lfm2_config(model)


def _kimi_linear(model: GgufModel) -> ConfigDict:
    model.own.choice("expert_gating_func", SIGMOID)
    return _latent(model) | _deepseeks_experts(model) | hybrids.kimi_config(model) | {"num_local_experts": None}


GEMMA_NAMES = {"ffn_norm": "pre_feedforward_layernorm"}
GEMMA4_NAMES = GEMMA_NAMES | {
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    "ffn_gate_inp": "router.proj",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    "ffn_gate_inp.per_expert_scale": "router.per_expert_scale",  # Ollama's
    "ffn_gate_up_exps.weight": "experts.gate_up_proj",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    "layer_output_scale.weight": "layer_scalar",
}
ARCHITECTURES = {
    "llama": Architecture("llama", _llama, paired_rope=True),
    "deepseek2": Architecture("deepseek_v3", _deepseek),
    "deepseek32": Architecture("deepseek_v32", _deepseek),
    "gemma3": Architecture("gemma3_text", _gemma3, GEMMA_NAMES, norm_offset=1.0, has_usual_epsilon=True),
    "gemma4": Architecture("gemma4_text", _gemma4, GEMMA4_NAMES, required=(WINDOW, f"{WINDOW}_pattern")),
    "glm-dsa": Architecture("glm_moe_dsa", _glm_dsa),
    "glm4moe": Architecture("glm4_moe", _glm4_moe),
    "gpt-oss": Architecture("gpt_oss", _gpt_oss, required=(WINDOW,)),
    "granite": Architecture("granite", _dense_granite, paired_rope=True, required=("logit_scale",)),
    "granitemoe": Architecture("granitemoe", _granite, paired_rope=True, required=("logit_scale",)),
    "kimi-linear": Architecture("kimi_linear", _kimi_linear, hybrids.KIMI_NAMES),
    "lfm2": Architecture("lfm2", _lfm2, hybrids.LFM2_NAMES, required=(THETA,)),
    "lfm2moe": Architecture("lfm2_moe", _lfm2, hybrids.LFM2_NAMES, required=(THETA,)),
    "minicpm3": Architecture("minicpm3", _latent),
    "mistral3": Architecture("ministral3", _mistral3, paired_rope=True, required=(THETA,)),
    "mistral4": Architecture("mistral4", _deepseek),
    "olmo2": Architecture("olmo2", _olmo),
    "phi3": Architecture("phi3", _phi3, {"ffn_up": "mlp.gate_up_proj"}),
    "qwen2": Architecture("qwen2"),
    "qwen3": Architecture("qwen3"),
    "qwen3moe": Architecture("qwen3_moe", _qwen3_moe),
    "qwen35": Architecture("qwen3_5_text", hybrids.qwen_config, hybrids.QWEN_NAMES, norm_offset=1.0),
    "qwen35moe": Architecture("qwen3_5_moe_text", hybrids.qwen_config, hybrids.QWEN_NAMES, norm_offset=1.0),
    "qwen3next": Architecture("qwen3_next", hybrids.qwen_config, hybrids.QWEN_NAMES, norm_offset=1.0),
    "qwen3vl": Architecture("qwen3_vl_text", _qwen3_vl, required=(THETA,)),
    "qwen3vlmoe": Architecture("qwen3_vl_moe_text", _qwen3_vl_moe, required=(THETA,)),
    "smollm3": Architecture("smollm3", _smollm3, paired_rope=True, required=(THETA,)),
}


def architecture_of(model: GgufModel) -> Architecture:
    if model.architecture not in ARCHITECTURES:
        raise model.header.metadata.refusal(
            "general.architecture", f"latentserve reads only {', '.join(ARCHITECTURES)}"
        )
    return ARCHITECTURES[model.architecture]


def config_of(model: GgufModel) -> ConfigDict:
    architecture = architecture_of(model)
    model.header.metadata.choice("prism.hadamard.version", None)  # such a file's matrices expect turned inputs
    check_understood(model.own)
    model.require("context_length", *architecture.required)
    if not architecture.has_usual_epsilon:
        model.require("attention.layer_norm_rms_epsilon")
    config = model.common() | {"model_type": architecture.model_type} | architecture.differences(model)
    if not {"qk_rope_head_dim", "partial_rotary_factor"} & {*config, *config["rope_parameters"]}:
        model.own.choice("rope.dimension_count", model.head_width)  # the family turns a whole key
    return config
