"""A decoder in float64, for what transformers cannot check. It has dense layers, default rope and no bias."""

import json

import torch
from safetensors.torch import load_file
from torch.nn import functional


def float64_logprobs(folder, token_ids, visible, positions):
    """visible [T, T] bool; positions [T, E / 2], the position that each frequency reads -> [T, vocabulary]."""
    config = json.loads((folder / "config.json").read_text())
    weights = {name: tensor.double() for name, tensor in load_file(folder / "model.safetensors").items()}
    heads = config["num_attention_heads"]
    rank = config["kv_lora_rank"]
    eps = config["rms_norm_eps"]
    nope = config["qk_nope_head_dim"]
    rope = config["qk_rope_head_dim"]
    angles = positions * config["rope_parameters"]["rope_theta"] ** (-torch.arange(0, rope, 2).double() / rope)
    turns = torch.polar(torch.ones_like(angles), angles)[:, None]

    def linear(x, name):
        return x @ weights[f"{name}.weight"].T

    def norm(x, name, eps):
        return functional.rms_norm(x, x.shape[-1:], weights[f"{name}.weight"], eps)

    def turn(first, second):
        return torch.view_as_real(torch.complex(first, second) * turns).flatten(2)

    def chosen_keys(x, q_latent, at):
        width = config["index_head_dim"]
        q = linear(q_latent, f"{at}.wq_b").unflatten(1, (-1, width))
        k = linear(x, f"{at}.wk")[:, None]
        k = functional.layer_norm(k, (width,), weights[f"{at}.k_norm.weight"], weights[f"{at}.k_norm.bias"], 1e-6)
        q, k = (torch.cat([turn(*side[..., :rope].chunk(2, dim=2)), side[..., rope:]], dim=2) for side in (q, k))
        scores = torch.einsum("th,thk->tk", linear(x, f"{at}.weights_proj"), (q @ k[:, 0].T).relu())
        best = scores.masked_fill(~visible, -torch.inf).topk(config["index_topk"]).indices
        return visible & torch.zeros_like(visible).scatter(1, best, True)

    def attention(x, at):
        if config["q_lora_rank"]:
            q_latent = norm(linear(x, f"{at}.q_a_proj"), f"{at}.q_a_layernorm", 1e-6)
            q = linear(q_latent, f"{at}.q_b_proj")
        else:
            q = linear(x, f"{at}.q_proj")
        q_nope, q_rope = q.unflatten(1, (heads, -1)).split([nope, rope], dim=2)
        latent, k_rope = linear(x, f"{at}.kv_a_proj_with_mqa")[:, None].split([rank, rope], dim=2)
        kv = linear(norm(latent[:, 0], f"{at}.kv_a_layernorm", 1e-6), f"{at}.kv_b_proj").unflatten(1, (heads, -1))
        q_rope, k_rope = (turn(side[..., 0::2], side[..., 1::2]) for side in (q_rope, k_rope))
        scores = torch.einsum("thd,khd->htk", q_nope, kv[..., :nope]) + torch.einsum("the,khe->htk", q_rope, k_rope)
        seen = chosen_keys(x, q_latent, f"{at}.indexer") if "index_topk" in config else visible
        shares = (scores * (nope + rope) ** -0.5).masked_fill(~seen, -torch.inf).softmax(dim=2)
        return linear(torch.einsum("htk,khv->thv", shares, kv[..., nope:]).flatten(1), f"{at}.o_proj")

    def mlp(x, at):
        return linear(functional.silu(linear(x, f"{at}.gate_proj")) * linear(x, f"{at}.up_proj"), f"{at}.down_proj")

    x = weights["model.embed_tokens.weight"][token_ids]
    for at in (f"model.layers.{layer}" for layer in range(config["num_hidden_layers"])):
        x = x + attention(norm(x, f"{at}.input_layernorm", eps), f"{at}.self_attn")
        x = x + mlp(norm(x, f"{at}.post_attention_layernorm", eps), f"{at}.mlp")
    return linear(norm(x, "model.norm", eps), "lm_head").log_softmax(dim=1)
