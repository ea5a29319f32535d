"""The decoder's logprobs against transformers and float64, for every family, mask and form of attention."""

import re
from itertools import pairwise

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from latentserve.kernels import masks
from latentserve.kernels.batch import Batch, Chunk
from latentserve.kernels.ops import KERNELS
from latentserve.kernels.reference.backend import ReferenceBackend
from latentserve.model.layers.kv_cache import token_bytes
from latentserve.model.loader.checkpoint import Checkpoint
from tests.conftest import shared_backend
from tests.model.checkpoints import oracle_logprobs, write_checkpoint
from tests.model.float64 import float64_logprobs
from tests.model.kinds import FAMILIES, FEW_EXPERTS, HYBRIDS, KINDS, MULTIMODAL, YARN
from tests.model.steps import assert_near, load_decoder, random_tokens, run_steps

SEQUENCES = [random_tokens(37, seed=1), random_tokens(18, seed=2), random_tokens(5, seed=3)]
# Prompts; single tokens; then a mix, with a chunk over a cached prefix, in either order, and a sequence that rests.
STEPS = [(20, 9, 2), (1, 1, 1), (15, 1, 0), (1, 7, 2)]
SHORT = [random_tokens(11), random_tokens(1)]
SHORT_STEPS = [(8, 0), (3, 1)]
LONGROPE = {"rope_type": "longrope", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 256}
FACTORS = [1.0, 1.5, 2.0, 3.0, 5.0, 8.0]
MORE_KERNELS = ["gemma4_text", "gemma4_experts", "gpt_oss", "mistral4", "olmo3", "lfm2", "qwen3_next", "kimi_linear"]
VARIANTS = {
    "no_nope_width": ("dense", {"qk_nope_head_dim": 0}),
    "bias_without_low_rank": ("dense", {"attention_bias": True}),
    "yarn_without_mscale": ("yarn", {"rope_parameters": YARN | {"truncate": False, "beta_fast": 4.0}}),
    "longrope": ("dense", {"rope_parameters": LONGROPE | {"short_factor": FACTORS, "long_factor": FACTORS}}),
    "window_on_every_layer": ("dense", {"sliding_window": 5}),
    "unnormalised_experts": ("experts", {"norm_topk_prob": False, "n_group": 1, "topk_group": 1}),
    "v2_greedy_with_yarn": ("v2", KINDS["yarn"] | {"topk_method": "greedy", "q_lora_rank": 20}),
    "v32_layer_types_with_yarn": ("v32", KINDS["yarn"] | {"mlp_layer_types": ["sparse", "dense"]}),
    "null_rope_interleave": ("dense", {"rope_interleave": None}),
    "glm_layer_types": ("glm4_moe_lite", {"mlp_layer_types": ["sparse", "dense"]}),
    "minicpm3_with_null_scales": ("minicpm3", {"scale_depth": None, "dim_model_base": None, "v_head_dim": None}),
    "llama_with_one_group": ("llama", {"num_key_value_heads": 1, "mlp_bias": True, "head_dim": None}),
    "mistral_with_no_window": ("mistral", {"sliding_window": None}),
    "smollm3_with_a_window": ("smollm3", {"use_sliding_window": True, "sliding_window": 7}),
    "phi3_with_a_window": ("phi3", {"sliding_window": 7, "partial_rotary_factor": 1.0}),
    "granite4_with_experts_and_no_rope": ("granitemoehybrid", FEW_EXPERTS | {"position_embedding_type": "nope"}),
    "olmo3_with_yarn": ("olmo3", {"rope_scaling": YARN}),
    "lfm2_with_listed_layers": (
        "lfm2",
        {"layer_types": None, "full_attn_idxs": [0], "block_auto_adjust_ff_dim": False},
    ),
    "lfm2_unsteered": ("lfm2_moe", {"use_expert_bias": False, "norm_topk_prob": False, "conv_L_cache": 4}),
    "qwen3_moe_every_other_layer": (
        "qwen3_moe",
        {"decoder_sparse_step": 2, "mlp_only_layers": [], "norm_topk_prob": False},
    ),
}


@pytest.fixture
def reference():
    return shared_backend("reference")


@pytest.fixture
def native(backend):
    if backend.interpreted:
        pytest.skip("too slow in Triton's interpreter")
    return backend


def assert_matches_transformers(folder, backend, **options):
    sequences, steps = (SHORT, SHORT_STEPS) if backend.interpreted else (SEQUENCES, STEPS)
    results = run_steps(load_decoder(folder, backend, **options), sequences, steps)
    for tokens, logprobs in zip(sequences, results, strict=True):
        assert_near(logprobs, oracle_logprobs(folder, tokens))


@pytest.mark.parametrize("kind", [*KINDS, *FAMILIES, *HYBRIDS])
def test_prompt_decode_and_mixed_batches_match_transformers(checkpoint, backend, kind):
    assert_matches_transformers(checkpoint(kind), backend)


@pytest.mark.parametrize("kind", MULTIMODAL)
def test_a_multimodal_checkpoint_serves_its_text_model_and_reads_no_other_tower(checkpoint, monkeypatch, kind):
    read = set()
    tensor = Checkpoint.tensor
    monkeypatch.setattr(Checkpoint, "tensor", lambda *given, **more: read.add(given[1]) or tensor(*given, **more))
    assert_matches_transformers(checkpoint(kind), shared_backend("cpu"))
    assert any("vis" in name for name in load_file(checkpoint(kind) / "model.safetensors"))
    assert all(re.match(r"lm_head|model\.(layers|embed_tokens|norm|per_layer)", name) for name in read)


@pytest.mark.parametrize("kind", [kind for kind in FAMILIES if kind != "glm_moe_dsa"])
def test_a_document_mask_matches_transformers(checkpoint, native, kind):
    mask = masks.documents(37, [9, 22])
    tokens = SEQUENCES[0]
    [logprobs] = run_steps(load_decoder(checkpoint(kind), native), [tokens], [(20,), (1,), (16,)], mask)
    assert_near(logprobs, oracle_logprobs(checkpoint(kind), tokens, mask.visible(0, 37)))


@pytest.mark.parametrize("kind", HYBRIDS)
def test_a_hybrids_packed_documents_match_transformers_on_each_alone(checkpoint, native, kind):
    tokens = SEQUENCES[0]
    edges = [0, 9, 20, 21, 37]
    steps = [(20,), (1,), (16,)]
    mask = masks.documents(37, edges[:-1])
    [logprobs] = run_steps(load_decoder(checkpoint(kind), native), [tokens], steps, mask)
    alone = [oracle_logprobs(checkpoint(kind), tokens[a:b], positions=range(a, b)) for a, b in pairwise(edges)]
    assert_near(logprobs, torch.cat(alone))


@pytest.mark.parametrize("variant", VARIANTS)
def test_config_variants_match_transformers(tmp_path, native, variant):
    kind, overrides = VARIANTS[variant]
    assert_matches_transformers(write_checkpoint(tmp_path, kind, **overrides), native)


@pytest.mark.parametrize("kind", ["low_rank", "window", "llama"])
def test_expanded_prefill_and_spliced_write_match_transformers(checkpoint, backend, kind):
    assert_matches_transformers(checkpoint(kind), backend, prefill_form="expanded", cache_write="spliced")


@pytest.mark.parametrize(
    ("kind", "step", "expanded", "absorbed"),
    [("dense", (3, 2), 2, 0), ("dense", (1, 1), 0, 2), ("dense", (1, 4), 2, 2), ("window", (3, 2), 1, 1)],
)
def test_only_prompt_chunks_on_layers_without_a_window_are_expanded(checkpoint, kind, step, expanded, absorbed):
    backend = ReferenceBackend("float32")
    run_steps(load_decoder(checkpoint(kind), backend, prefill_form="expanded"), SEQUENCES[:2], [step])
    assert (backend.calls["attend_expanded"], backend.calls["attend"]) == (expanded, absorbed)


@pytest.mark.parametrize("prefill_form", ["absorbed", "expanded"])
@pytest.mark.parametrize("kind", ["dense", "window"])
def test_masks_for_each_head_and_custom_positions_match_transformers(checkpoint, native, kind, prefill_form):
    random = np.random.default_rng(0)
    tokens = SEQUENCES[0]
    visible = (random.random((3, 37, 37)) < 0.4) | np.eye(37, dtype=bool)
    positions = random.integers(1024, size=37)
    decoder = load_decoder(checkpoint(kind), native, prefill_form=prefill_form)
    [logprobs] = run_steps(decoder, [tokens], mask=masks.dense(visible), positions=positions)
    assert_near(logprobs, oracle_logprobs(checkpoint(kind), tokens, visible, positions))


@pytest.mark.parametrize("cache_write", ["fused", "spliced"])
@pytest.mark.parametrize(("interleaved", "axes"), [(False, [0, 0, 0, 1, 1, 2]), (True, [0, 1, 2, 0, 1, 0])])
def test_three_dimensional_positions_match_float64(tmp_path, native, cache_write, interleaved, axes):
    rope = KINDS["mrope"]["rope_parameters"] | {"mrope_interleaved": interleaved}
    folder = write_checkpoint(tmp_path, "mrope", rope_parameters=rope)
    tokens = SEQUENCES[1]
    positions = np.random.default_rng(0).integers(50, size=(18, 3))
    decoder = load_decoder(folder, native, cache_write=cache_write)
    [logprobs] = run_steps(decoder, [tokens], [(16,), (1,), (1,)], positions=positions)
    causal = torch.ones(18, 18, dtype=torch.bool).tril()
    assert_near(logprobs, float64_logprobs(folder, tokens, causal, torch.tensor(positions[:, axes])))


@pytest.mark.parametrize(
    "mask",
    [
        masks.documents(37, [15]),
        masks.dense((np.random.default_rng(0).random((37, 37)) < 0.5) | np.eye(37, dtype=bool)),
    ],
    ids=["two_vectors", "bias"],
)
def test_masked_sparse_attention_matches_float64(tmp_path, native, mask):
    folder = write_checkpoint(tmp_path, "v32", first_k_dense_replace=2)
    tokens = SEQUENCES[0]
    [logprobs] = run_steps(load_decoder(folder, native), [tokens], mask=mask)
    visible = torch.from_numpy(mask.visible(0, 37)[0])
    assert_near(logprobs, float64_logprobs(folder, tokens, visible, torch.arange(37)[:, None]))


@pytest.mark.parametrize("kind", ["dense", "v2", "v32", "window", "qwen3"])
def test_logprobs_are_the_same_bits_alone_and_in_chunks_among_others(checkpoint, tuned, kind):
    if tuned.interpreted and kind not in ("v32", "qwen3"):
        pytest.skip("in Triton's interpreter, only the kinds that use the most kernels")
    sequences, steps = (SHORT, SHORT_STEPS) if tuned.interpreted else (SEQUENCES, STEPS)
    decoder = load_decoder(checkpoint(kind), tuned)
    assert torch.equal(run_steps(decoder, sequences[:1])[0], run_steps(decoder, sequences, steps)[0])


@pytest.mark.parametrize("cache_write", ["fused", "spliced"])
@pytest.mark.parametrize("kind", ["window", "v32", "qwen3", *MORE_KERNELS])
def test_replayed_steps_match_transformers(checkpoint, native, kind, cache_write):
    decoder = load_decoder(checkpoint(kind), native, cache_write=cache_write)
    tokens = SEQUENCES[1]
    cache = decoder.new_cache(2, 16)
    expected = oracle_logprobs(checkpoint(kind), tokens)

    def forward(token_ids, batch):
        return native.log_softmax(decoder.logits(decoder.forward(token_ids, batch, cache).x)).values

    for place, token in enumerate(tokens):
        batch = Batch.build(native, [Chunk(1, place + 1, [1, 0])], 16, decoder.spec.windows)
        token_ids = torch.tensor([token], dtype=torch.int32, device=native.device)
        assert_near(native.step(forward, token_ids, batch)[0].cpu(), expected[place])


def test_a_dense_layer_takes_nine_kernel_calls(checkpoint):
    backend = ReferenceBackend("float32")
    run_steps(load_decoder(checkpoint("dense"), backend), SEQUENCES)
    assert backend.calls.total() - backend.calls["attend"] == 1 + 2 * 9 + 2  # attend only calls attend_grouped


@pytest.mark.parametrize("kind", ["dense", "v32", "qwen3", "minicpm3", *MORE_KERNELS])
def test_a_pass_does_nothing_between_kernels_but_take_views(checkpoint, kind):
    class OnlyViews(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            assert operation.is_view, f"{operation} could not be replayed"
            return operation(*args, **kwargs or {})

    def unwatched(kernel):
        def call(*args, **kwargs):
            with _disable_current_modes():
                result = kernel(*args, **kwargs)
                return result.contiguous() if torch.is_tensor(result) and "out" not in kwargs else result

        return call

    backend = ReferenceBackend("float32")
    for name in (*KERNELS, "empty"):
        setattr(backend, name, unwatched(getattr(backend, name)))
    decoder = load_decoder(checkpoint(kind), backend, cache_write="spliced")
    token_ids = torch.tensor([5, 6, 7], dtype=torch.int32)
    cache = decoder.new_cache(1, 16)
    batch = Batch.build(backend, [Chunk(3, 3, [0])], 16, decoder.spec.windows)
    with OnlyViews():
        decoder.logits(decoder.forward(token_ids, batch, cache).x)


@pytest.mark.parametrize(("kind", "size"), [("dense", 288), ("v32", 416), ("llama", 320), ("gemma4_text", 416)])
def test_cache_size_is_as_reported(checkpoint, reference, kind, size):
    decoder = load_decoder(checkpoint(kind), reference)
    assert sum(token_bytes(decoder.spec, decoder.backend, int8=False)) == size
    parts = {part for layer in decoder.new_cache(3, 16) for part in layer if part is not None}
    assert sum(part.nbytes for part in parts) == 48 * size
