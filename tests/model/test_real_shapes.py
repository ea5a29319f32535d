"""The compiled Triton kernels in models of published shapes, with random weights and two layers.

On a GPU every width is the real one. The emulator keeps the real attention heads, and has narrow layers around them.
"""

import pytest
import torch
import transformers

from tests.conftest import shared_backend
from tests.emulator import is_emulated
from tests.model.checkpoints import oracle_logprobs, write_checkpoint
from tests.model.steps import load_decoder, random_tokens, run_steps

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a GPU, or the PTX emulator")

MLA = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
# Each model's kind, its attention, and its other widths. DeepSeek-V3 has 256 experts, which would take 22 GB.
MODELS = {
    "deepseek-v2-lite": (
        "v2",
        MLA | {"num_attention_heads": 16},
        {"hidden_size": 2048, "intermediate_size": 10_944, "moe_intermediate_size": 1408},
    ),
    "deepseek-v3": (
        "experts",
        MLA | {"num_attention_heads": 128, "q_lora_rank": 96},
        {"hidden_size": 7168, "intermediate_size": 18_432, "moe_intermediate_size": 2048, "q_lora_rank": 1536},
    ),
    "llama-3-8b": (
        "llama",
        {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128},
        {"hidden_size": 4096, "intermediate_size": 14_336},
    ),
}
NARROW = {"hidden_size": 128, "moe_intermediate_size": 32}
# The tokens of three sequences in each step. On a GPU the first sequence has more than one split of keys.
GPU_STEPS = [(700, 90, 2), (1, 1, 1), (400, 1, 0), (1, 7, 2)]
EMULATED_STEPS = [(3, 1, 0), (1, 1, 1)]


@pytest.fixture(scope="module", params=MODELS)
def model(request, tmp_path_factory):
    """A checkpoint's folder, its decoder, three sequences, and their logprobs from mixed batches."""
    kind, attention, widths = MODELS[request.param]
    settings = attention | (NARROW if is_emulated() else widths) | {"max_position_embeddings": 2048}
    if kind != "llama":  # every token takes every expert, so that no rounding can change the routing
        settings |= {"n_routed_experts": 4, "num_experts_per_tok": 4, "n_group": 1, "topk_group": 1}
    folder = write_checkpoint(tmp_path_factory.mktemp(request.param), kind, **settings)
    steps = EMULATED_STEPS if is_emulated() else GPU_STEPS
    sequences = [random_tokens(sum(counts), seed) for seed, counts in enumerate(zip(*steps, strict=True))]
    decoder = load_decoder(folder, shared_backend("triton", "bfloat16"))
    return folder, decoder, sequences, run_steps(decoder, sequences, steps)


def test_triton_is_as_near_to_fp32_as_transformers_bf16_is(model):
    folder, _, sequences, results = model
    in_bf16 = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    in_bf16.to("cpu" if is_emulated() else "cuda")
    with torch.no_grad():
        logits = [in_bf16(torch.tensor([tokens], device=in_bf16.device)).logits[0] for tokens in sequences]
    theirs = torch.cat(logits).float().log_softmax(dim=-1).cpu()
    exact = torch.cat([oracle_logprobs(folder, tokens) for tokens in sequences])
    our_error = (torch.cat(results) - exact).abs()
    their_error = (theirs - exact).abs()
    assert our_error.mean() <= their_error.mean()
    assert our_error.max() <= 2 * their_error.max()


def test_triton_gives_the_same_bits_alone_as_in_mixed_batches(model):
    _, decoder, sequences, results = model
    for tokens, in_batches in zip(sequences[:2], results, strict=False):
        assert torch.equal(run_steps(decoder, [tokens])[0], in_batches)
