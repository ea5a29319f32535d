"""transformers' models under `attn_implementation="latentserve"`, against the same models under `"eager"`."""

import copy
import functools
import re

import pytest
import torch
import transformers
from transformers import masking_utils

from latentserve.kernels import huggingface, mask_mod
from tests.end_to_end.repository import ROOT
from tests.model.checkpoints import load_oracle
from tests.model.kinds import COMMON, GQA_HEADS, WINDOWS

huggingface.register()

ONE_EXPERT = {"num_local_experts": 1, "intermediate_size_mlp": 20}
CONFIGS = {  # of the families that the server does not run
    "gemma2": COMMON | GQA_HEADS | WINDOWS | {"attn_logit_softcapping": 0.7, "query_pre_attn_scalar": 4},
    "llama4_text": COMMON | GQA_HEADS | ONE_EXPERT | {"attention_chunk_size": 5, "no_rope_layers": [1, 0]},
    "bert": COMMON,
    "modernbert": COMMON | {"local_attention": 6, "global_attn_every_n_layers": 2, "pad_token_id": 0},
    "t5": {"vocab_size": 320, "d_model": 24, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 3},
    "bloom": {"vocab_size": 320, "hidden_size": 16, "n_layer": 1, "n_head": 2},
}
AUTO_CLASSES = {
    "bert": transformers.AutoModelForMaskedLM,
    "modernbert": transformers.AutoModelForMaskedLM,
    "t5": transformers.AutoModelForSeq2SeqLM,
}
DECODERS = ["llama", "dense", "gemma3_text", "gemma4_text", "gpt_oss", "gemma2", "llama4_text"]

TOKENS = torch.randint(3, 290, (3, 19), generator=torch.Generator().manual_seed(0))
LEFT_PADDED = (torch.arange(19) >= torch.tensor([0, 3, 15])[:, None]).long()


@pytest.fixture(autouse=True)
def small_blocks_and_no_gradients(monkeypatch):
    monkeypatch.setattr(mask_mod, "BLOCK_PAIRS", 400)
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def models(checkpoint):
    """A function that gives a kind of model twice: on our attention, and on transformers' eager one."""

    def build(kind, implementation):
        if kind not in CONFIGS:
            model = copy.deepcopy(load_oracle(checkpoint(kind)))
            model.set_attn_implementation(implementation)
            model.set_experts_implementation("eager")  # torch's grouped GEMM refuses these odd widths in bf16
            return model
        config = transformers.AutoConfig.for_model(kind, **CONFIGS[kind], initializer_range=0.2)
        auto_class = AUTO_CLASSES.get(kind, transformers.AutoModelForCausalLM)
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            return auto_class.from_config(config, attn_implementation=implementation).eval()

    return functools.cache(lambda kind: (build(kind, "latentserve"), build(kind, "eager")))


@pytest.fixture
def given_masks(monkeypatch):
    """The masks that our attention is called with."""
    given = []
    attention = huggingface.functional.attention

    def recording(query, key, value, mask, **options):
        given.append(mask)
        return attention(query, key, value, mask, **options)

    monkeypatch.setattr(huggingface.functional, "attention", recording)
    return given


def are_two_vectors(given_masks):
    return given_masks and all(entry.form == "2-vec" for mask in given_masks for entry in mask)


def check_logits(pair, rows=..., input_ids=TOKENS, **inputs):
    ours, eager = (model(input_ids=input_ids, **inputs).logits[rows] for model in pair)
    torch.testing.assert_close(ours, eager, atol=2e-4, rtol=1e-4)


def generated_logits(model, **options):
    options = {"max_new_tokens": 5, "do_sample": False, "eos_token_id": None, "pad_token_id": 0} | options
    return torch.stack(model.generate(**options, output_logits=True, return_dict_in_generate=True).logits)


def check_generation(pair, **options):
    torch.testing.assert_close(*(generated_logits(model, **options) for model in pair), atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("kind", DECODERS)
def test_generation_gives_eagers_logits(models, given_masks, kind, cache):
    check_generation(models(kind), input_ids=TOKENS, attention_mask=LEFT_PADDED, cache_implementation=cache)
    check_generation(models(kind), input_ids=TOKENS[:1, :4], cache_implementation=cache)  # it grows past each window
    assert are_two_vectors(given_masks)


def test_a_model_runs_under_autocast(models):
    with torch.autocast("cpu", torch.float16):
        ours, eager = (model(input_ids=TOKENS, use_cache=False).logits for model in models("llama"))
    torch.testing.assert_close(ours, eager, atol=0.05, rtol=0.02)


@pytest.mark.parametrize("kind", DECODERS)
def test_right_padding_packing_and_a_chunk_after_a_cache(models, given_masks, kind):
    right_padded = LEFT_PADDED.flip(1)
    check_logits(models(kind), right_padded.bool(), attention_mask=right_padded)
    positions = torch.tensor([[*range(11), *range(8)], [*range(19)], [0, *range(2), *range(16)]])
    check_logits(models(kind), position_ids=positions, use_cache=False)
    ours, eager = models(kind)
    cache = transformers.DynamicCache(config=ours.config)
    chunks = [ours(chunk, cache=cache, use_cache=True).logits for chunk in TOKENS.split(10, dim=1)]
    torch.testing.assert_close(torch.cat(chunks, dim=1), eager(TOKENS).logits, atol=2e-4, rtol=1e-4)
    assert are_two_vectors(given_masks)


@pytest.mark.parametrize("kind", ["dense", "gemma3_text", "gpt_oss", "gemma2"])
def test_bf16_is_as_near_to_fp32_as_eagers_bf16(models, kind):
    exact = models(kind)[1](TOKENS).logits
    ours, eager = (copy.deepcopy(model).bfloat16() for model in models(kind))
    our_error, eager_error = ((model(TOKENS).logits - exact).abs().median() for model in (ours, eager))
    assert our_error < 1.5 * eager_error
    assert generated_logits(ours, input_ids=TOKENS, attention_mask=LEFT_PADDED).isfinite().all()


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_gemma_3_sees_all_of_each_image(models, given_masks, cache):
    image_token = 299
    for model in models("gemma3"):
        model.config.image_token_id = image_token
    is_image = torch.zeros_like(TOKENS[:2])
    is_image[0, 2:6] = is_image[0, 12:16] = is_image[1, 9:13] = 1
    inputs = {
        "input_ids": TOKENS[:2].masked_fill(is_image.bool(), image_token),
        "attention_mask": LEFT_PADDED[:2],
        "token_type_ids": is_image,
        "pixel_values": torch.randn(3, 3, 28, 28, generator=torch.Generator().manual_seed(0)),
    }
    check_generation(models("gemma3"), **inputs, cache_implementation=cache)
    assert any(mask and mask[0].visible(0, 19)[0, 2, 5] for mask in given_masks)


@pytest.mark.parametrize("kind", ["bert", "modernbert"])
def test_encoders_see_both_ways(models, kind):
    check_logits(models(kind))
    check_logits(models(kind), LEFT_PADDED.bool(), attention_mask=LEFT_PADDED)


@pytest.mark.parametrize("source_tokens", [6, 19])
def test_cross_attention_and_a_position_bias(models, source_tokens):
    source = {"input_ids": TOKENS[:, -source_tokens:], "attention_mask": LEFT_PADDED[:, -source_tokens:]}
    check_logits(models("t5"), **source, decoder_input_ids=TOKENS[:, :9])
    check_generation(models("t5"), **source, decoder_start_token_id=0)


@pytest.mark.parametrize("heads", [1, 6])
def test_a_users_own_mask(models, heads):
    visible = (torch.rand(3, heads, 19, 19, generator=torch.Generator().manual_seed(0)) < 0.5) | torch.eye(19).bool()
    additive = torch.where(visible, 0, torch.finfo(torch.float32).min)
    ours, _ = models("llama")
    check_logits(models("llama"), attention_mask=additive)
    torch.testing.assert_close(*(ours(TOKENS, attention_mask=mask).logits for mask in (visible, additive)))


def test_a_mask_function_that_two_vectors_cannot_say(models):
    def alternate_keys(b, h, query, key):
        return (query - key) % (b + 1) == 0

    embeddings = torch.empty(3, 19, 0)
    logits = []
    for model in models("llama"):
        mask = masking_utils.create_causal_mask(
            model.config, embeddings, LEFT_PADDED, None, and_mask_function=alternate_keys
        )
        logits.append(model(TOKENS, attention_mask=mask).logits[LEFT_PADDED.bool()])
    torch.testing.assert_close(*logits, atol=2e-4, rtol=1e-4)


def test_a_long_window_is_built_in_linear_memory(monkeypatch):
    monkeypatch.setattr(mask_mod, "BLOCK_PAIRS", 2**18)
    window = masking_utils.sliding_window_causal_mask_function(100)
    with torch.profiler.profile(profile_memory=True) as profile:
        (mask,) = huggingface.build_mask(1, 4096, 4096, mask_function=window).mask
    assert (mask.start[7], mask.end[7]) == (7, 107)
    assert 0 < max(event.self_cpu_memory_usage for event in profile.events()) < 4096**2 / 4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"output_attentions": True}, "never forms the attention weights"),
        ({"head_mask": torch.ones(2, 6)}, "given head_mask"),
        ({"cu_seq_lens_q": torch.tensor([0, 19])}, "by position_ids"),
    ],
)
def test_an_argument_that_cannot_be_honoured_is_refused(models, arguments, message):
    with pytest.raises(ValueError, match=message):
        models("llama")[0](TOKENS, **arguments)


def test_training_is_refused(models):
    ours, _ = models("bert")
    with torch.enable_grad(), pytest.raises(ValueError, match="requires a gradient"):
        ours(TOKENS)
    with pytest.raises(ValueError, match=r"dropout is 0\.1"):
        copy.deepcopy(ours).train()(TOKENS)


def test_a_model_with_its_own_attention_is_refused(models):
    with pytest.raises((ValueError, AttributeError), match="computes with its attention mask by itself"):
        models("bloom")[0](TOKENS)


def test_the_docs_example(checkpoint, capsys):
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "transformers.md").read_text(), re.DOTALL)
    exec(example.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(checkpoint("llama"))), names := {})
    assert names["model"].config._attn_implementation == "latentserve"
    assert capsys.readouterr().out.startswith("The capital of France is")
