"""A file of each of llama.cpp's architectures gives the logprobs that transformers gives for its source."""

import pytest

from latentserve.model.families.registry import GGUF_ARCHITECTURES
from latentserve.model.gguf.header import read_header
from latentserve.model.loader.prepare import prepare
from tests.model.checkpoints import oracle_logprobs, write_checkpoint
from tests.model.gguf_files import PLAIN_ROPE, write_gguf
from tests.model.kinds import YARN
from tests.model.steps import assert_near, random_tokens, reference_logprobs

TOKENS = random_tokens(20)
GEMMA3 = {"num_hidden_layers": 6, "layer_types": None, "rope_parameters": None, "query_pre_attn_scalar": 10}
# Each architecture, a kind of tiny checkpoint, and the settings that it needs because llama.cpp has no key for them.
CASES = [
    ("deepseek2", "experts", {"q_lora_rank": 20}),
    ("deepseek2", "v2", {"mlp_bias": False, "rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 0.7}}),
    ("deepseek32", "v32", {}),
    ("gemma3", "gemma3_text", GEMMA3),
    ("gemma4", "gemma4_text", {}),
    ("gemma4", "gemma4_experts", {}),
    ("glm-dsa", "glm_moe_dsa", {}),
    ("glm4moe", "glm4_moe", {}),
    ("gpt-oss", "gpt_oss", {}),
    ("granite", "granite", {}),
    ("granitemoe", "granitemoe", {}),
    ("kimi-linear", "kimi_linear", {}),
    ("lfm2", "lfm2", {"block_auto_adjust_ff_dim": False}),
    ("lfm2moe", "lfm2_moe", {}),
    ("llama", "llama", PLAIN_ROPE),
    ("minicpm3", "minicpm3", {"scale_emb": 12, "scale_depth": 1.4, "dim_model_base": 256}),
    ("mistral3", "ministral3", {}),
    ("mistral4", "mistral4", {}),
    ("olmo2", "olmo2", {}),
    ("olmo2", "olmo3", {}),
    ("phi3", "phi3", {}),
    ("qwen2", "qwen2", {"use_sliding_window": False}),
    ("qwen3", "qwen3", {}),
    ("qwen35", "qwen3_5_text", {}),
    ("qwen35moe", "qwen3_5_moe_text", {}),
    ("qwen3moe", "qwen3_moe", {"mlp_only_layers": []}),
    ("qwen3next", "qwen3_next", {"mlp_only_layers": []}),
    ("qwen3vl", "qwen3_vl", {}),
    ("qwen3vlmoe", "qwen3_vl_moe", {}),
    ("smollm3", "smollm3", {"num_hidden_layers": 4, "no_rope_layer_interval": 4}),
]


@pytest.mark.parametrize(("architecture", "kind", "settings"), CASES, ids=[kind for _, kind, _ in CASES])
def test_a_file_gives_its_sources_logprobs(tmp_path, architecture, kind, settings):
    source = write_checkpoint(tmp_path / "source", kind, **settings)
    file, _ = write_gguf(source, tmp_path / "tiny.gguf")
    assert read_header(file).metadata.get("general.architecture") == architecture
    assert_near(reference_logprobs(prepare(str(file)), TOKENS), oracle_logprobs(source, TOKENS))


def test_every_architecture_has_a_case():
    assert {architecture for architecture, _, _ in CASES} == GGUF_ARCHITECTURES.keys()
