"""The configs of the tiny checkpoints, as transformers takes them. Tests ask for one by its *kind*, a key here.

`KINDS` are variants of DeepSeek's architecture. The other tables have a kind for each family, by its attention.
"""

END_TOKEN_ID = 2
COMMON = {
    "vocab_size": 320,  # more than the tokenizer has, as in published models
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "max_position_embeddings": 1024,
    "rms_norm_eps": 1e-5,
    "bos_token_id": None,
    "pad_token_id": None,
    "eos_token_id": END_TOKEN_ID,
}
DENSE = {
    "model_type": "deepseek_v3",
    "q_lora_rank": None,
    "kv_lora_rank": 24,
    "qk_nope_head_dim": 10,
    "qk_rope_head_dim": 12,
    "v_head_dim": 14,
    "first_k_dense_replace": 2,
}
EXPERTS = {
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 20,
    "n_routed_experts": 12,
    "n_shared_experts": 2,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 1.5,
}
YARN = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 64, "rope_theta": 1000.0}
KINDS = {
    "dense": {"tie_word_embeddings": True},
    "low_rank": {"q_lora_rank": 20, "attention_bias": True, "rope_interleave": False},
    "experts": EXPERTS,
    "yarn": {"rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 1.0}},
    "v2": EXPERTS | {"model_type": "deepseek_v2", "topk_method": "group_limited_greedy", "mlp_bias": True},
    "v32": EXPERTS
    | {"model_type": "deepseek_v32", "q_lora_rank": 20, "index_n_heads": 24, "index_head_dim": 16, "index_topk": 8},
    "window": {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]},
    "mrope": {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [3, 2, 1]}},
}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 500.0}
GROWING = YARN | {"original_max_position_embeddings": 8, "factor": 128.0, "llama_4_scaling_beta": 0.3}
GROWING |= {"mscale": 1.0, "mscale_all_dim": 1.0}
MLA_FAMILIES = {
    "youtu": {"model_type": "youtu", "q_lora_rank": 20},
    "glm4_moe_lite": EXPERTS | {"model_type": "glm4_moe_lite", "first_k_dense_replace": 2},  # which it ignores
    "minicpm3": {"model_type": "minicpm3", "q_lora_rank": 20, "scale_emb": 3, "scale_depth": 0.9, "dim_model_base": 32},
    "kimi_k2": EXPERTS,  # transformers runs it as deepseek_v3
    "mistral4": EXPERTS
    | {"model_type": "mistral4", "q_lora_rank": 20, "n_group": 1, "topk_group": 1, "rope_parameters": GROWING},
    "glm_moe_dsa": KINDS["v32"] | {"model_type": "glm_moe_dsa", "indexer_types": ["full", "shared"]},
}
GQA_HEADS = {"num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 10}
WINDOWS = {"sliding_window": 7, "layer_types": ["sliding_attention", "full_attention"]}
GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.4, "attention_multiplier": 0.2, "logits_scaling": 0.6}
GRANITE4 = {"layer_types": ["attention"] * 2, "position_embedding_type": "rope", "mamba_n_heads": 2}
GRANITE4 |= {"num_local_experts": 0, "num_experts_per_tok": 0, "shared_intermediate_size": 56}
FEW_EXPERTS = {"num_local_experts": 6, "num_experts_per_tok": 2, "intermediate_size": 20}
GEMMA3_ROPES = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1000.0},
}
GEMMA4 = {
    "num_hidden_layers": 4,
    "layer_types": 2 * WINDOWS["layer_types"],
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "global_head_dim": 16,
    "hidden_size_per_layer_input": 12,
    "vocab_size_per_layer_input": COMMON["vocab_size"],
    "final_logit_softcapping": 3.0,
}
GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 20}
GEMMA4_EXPERTS |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0}
GQA_FAMILIES = {
    "llama": {"attention_bias": True, "rope_parameters": LLAMA3 | {"original_max_position_embeddings": 64}},
    "mistral": {"sliding_window": 7, "num_key_value_heads": 6},
    "qwen2": {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1, "tie_word_embeddings": True},
    "qwen3": {"rope_parameters": YARN},
    "qwen3_moe": {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 20, "norm_topk_prob": True}
    | {"mlp_only_layers": [0]},
    "smollm3": {"no_rope_layer_interval": 2},
    "granite": GRANITE,
    "granitemoe": GRANITE | FEW_EXPERTS | {"tie_word_embeddings": True},
    "granitemoehybrid": GRANITE | GRANITE4,
    "phi3": {"partial_rotary_factor": 0.75, "head_dim": 8},
    "ministral3": {"rope_parameters": GROWING},
    "glm4_moe": EXPERTS | {"head_dim": 12, "attention_bias": True, "use_qk_norm": True},
    "gemma3_text": WINDOWS
    | {"rope_parameters": GEMMA3_ROPES, "query_pre_attn_scalar": 40, "final_logit_softcapping": 3.0},
    "gemma4_text": WINDOWS | GEMMA4,
    "gemma4_experts": WINDOWS | GEMMA4_EXPERTS | {"model_type": "gemma4_text", "global_head_dim": 16},
    "olmo2": {},
    "olmo3": WINDOWS,
    "gpt_oss": WINDOWS | FEW_EXPERTS | {"rope_parameters": YARN | {"truncate": False}, "swiglu_limit": 7.0},
}
FAMILIES = [*MLA_FAMILIES, *GQA_FAMILIES]
GQA_FAMILIES["qwen3_vl_text"] = {"rope_parameters": KINDS["mrope"]["rope_parameters"], "head_dim": 12}
LINEAR = {"layer_types": ["linear_attention", "full_attention"]}
QWEN_DELTA = LINEAR | {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "head_dim": 24}
QWEN_DELTA |= {"linear_key_head_dim": 10, "linear_value_head_dim": 18}
QWEN_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 20}
QWEN3_5 = QWEN_DELTA | {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [1, 1, 1]}}
GQA_FAMILIES["qwen3_vl_moe_text"] = GQA_FAMILIES["qwen3_vl_text"] | QWEN_EXPERTS
GQA_FAMILIES["gemma4_unified_text"] = WINDOWS | {"global_head_dim": 16, "final_logit_softcapping": 3.0}
GQA_FAMILIES["gemma4_unified_text"] |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
SHARED = {"shared_expert_intermediate_size": 28}
LFM2 = {"layer_types": ["conv", "full_attention"], "head_dim": 8}
HYBRIDS = {
    "lfm2": LFM2 | {"block_multiple_of": 8, "conv_bias": True},
    "lfm2_moe": LFM2 | QWEN_EXPERTS | {"num_dense_layers": 1},
    "qwen3_5_text": QWEN3_5,
    "qwen3_5_moe_text": QWEN3_5 | QWEN_EXPERTS | SHARED,
    "qwen3_next": QWEN_DELTA | QWEN_EXPERTS | SHARED | {"mlp_only_layers": [1], "linear_conv_kernel_dim": 3},
    "kimi_linear": DENSE
    | LINEAR
    | QWEN_EXPERTS
    | {"model_type": "kimi_linear", "num_key_value_heads": 6, "first_k_dense_replace": 1, "num_shared_experts": 1}
    | {"linear_attn_config": {"head_dim": 18, "num_heads": 6, "full_attn_layers": [2], "kda_layers": [1]}},
}
GQA_FAMILIES |= HYBRIDS
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
QWEN_VISION = VISION | {"depth": 1, "num_heads": 2, "out_hidden_size": 48, "deepstack_visual_indexes": [0]}
MULTIMODAL = {  # its text model, and its other towers
    "gemma3": (
        "gemma3_text",
        {"vision_config": VISION | {"image_size": 28, "patch_size": 14}, "mm_tokens_per_image": 4},
    ),
    "gemma4": ("gemma4_text", {"vision_config": VISION | {"num_key_value_heads": 2, "position_embedding_size": 4}}),
    "gemma4_unified": (
        "gemma4_unified_text",
        {"vision_config": {"patch_size": 2, "mm_embed_dim": 16, "mm_posemb_size": 4, "output_proj_dims": 16}},
    ),
    "idefics3": ("llama", {"vision_config": VISION | {"image_size": 8, "patch_size": 4}, "pad_token_id": 0}),
    "kimi_k25": ("kimi_k2", {"vision_config": VISION, "projection_hidden_size": 16}),
    "mistral3": ("ministral3", {"vision_config": VISION | {"model_type": "pixtral", "head_dim": 8}}),
    "qwen3_5": ("qwen3_5_text", {"vision_config": QWEN_VISION | {"num_position_embeddings": 4}}),
    "qwen3_5_moe": ("qwen3_5_moe_text", {"vision_config": QWEN_VISION | {"num_position_embeddings": 4}}),
    "qwen3_vl": ("qwen3_vl_text", {"vision_config": QWEN_VISION | {"num_position_embeddings": 4}}),
    "qwen3_vl_moe": ("qwen3_vl_moe_text", {"vision_config": QWEN_VISION | {"num_position_embeddings": 4}}),
}
AS_PUBLISHED_INSIDE = {  # transformers' wrappers run their text models only so
    "gemma3": {"final_logit_softcapping": None},
    "gemma4": {"pad_token_id": 0},
    "gemma4_unified": {"pad_token_id": 0},
    "kimi_k25": {"q_lora_rank": 20},
}
