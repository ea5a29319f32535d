"""Batch invariance: an answer has the same bits alone, in any batch, from the prefix cache and after preemption."""

from functools import cache, partial
from itertools import cycle

import pytest

from latentserve.kernels import masks
from latentserve.model.gguf.types import STRUCTS
from latentserve.service.engine.engine import Engine
from latentserve.service.engine.options import EngineOptions
from latentserve.service.engine.request import Completion, Request, Sampling
from tests.model.checkpoints import write_checkpoint
from tests.model.gguf_files import WIDE, Type, write_gguf
from tests.model.kinds import FAMILIES, HYBRIDS
from tests.service.engine.speculation import always_speculating, propose_from, without_pacing
from tests.service.engine.traffic import check_random_traffic
from tests.service.requests import (
    MASKS,
    RECURRENT_MASKS,
    alone,
    bits,
    load_engine,
    mixed_requests,
    request,
    run,
    together,
    tokens,
    whole_texts,
)

KINDS = ["dense", "experts", "v32", "window", "qwen2", "qwen3_moe"]
KINDS += ["gemma4_text", "gpt_oss", "olmo3", "mistral4", "glm_moe_dsa"]


def scored_again(engine, asked, answer):
    """Score a prompt with its answer, and return the scores of the answer's tokens."""
    (text,) = whole_texts([asked], [answer])
    (scored,) = run(engine, [Request(text, max_tokens=0, prompt_logprobs=asked.top_logprobs)])
    return scored.prompt_scores[-asked.max_tokens :]


@pytest.mark.parametrize("kind", KINDS)
def test_alone_together_cached_and_preempted(new_engine, kind):
    requests = mixed_requests(32)
    expected = alone(new_engine(kind, enable_prefix_caching=False), requests)
    engine = new_engine(kind)
    assert together(engine, requests) == expected
    again = run(engine, requests)
    assert all(completion.cached_tokens for completion in again[::4])
    assert list(map(bits, again)) == expected
    cramped = without_pacing(new_engine(kind, kv_cache_tokens=256))
    assert together(cramped, requests) == expected
    assert cramped.scheduler.stats.preemptions


@pytest.mark.parametrize(
    "options",
    [{"max_num_batched_tokens": 1}, {"max_num_batched_tokens": 37}, {"threads": 2}, {"threads": 5}, {"clamp": False}],
    ids=str,
)
@pytest.mark.parametrize("kind", ["dense", "llama"])
def test_any_budget_thread_count_and_clamp(new_engine, kind, options):
    requests = [request(900, prompt_logprobs=0), request(800, 1, "window"), *mixed_requests(6)]
    assert together(new_engine(kind, **options), requests) == alone(new_engine(kind), requests)


@pytest.mark.parametrize("kind", ["dense", "v32", "llama"])
@pytest.mark.parametrize("dtype", ["auto", "float32", "bfloat16"])
def test_generated_logprobs_equal_scored_ones(new_engine, kind, dtype):
    asked = request(760, max_tokens=30, sampling=Sampling(1.0), top_logprobs=2)
    (answer,) = run(new_engine(kind, dtype=dtype, threads=2), [asked])
    assert scored_again(new_engine(kind, dtype=dtype), asked, answer) == answer.tokens


@pytest.mark.parametrize("kind", ["v32", "qwen3_moe"])
@pytest.mark.parametrize(("quantization", "kv_cache_dtype"), [("int8", "auto"), ("int4", "int8"), (None, "int8")])
def test_every_format_alone_together_cached_preempted_and_scored(new_engine, kind, quantization, kv_cache_dtype):
    new = partial(new_engine, kind, quantization=quantization, kv_cache_dtype=kv_cache_dtype)
    requests = [request(760, max_tokens=20, sampling=Sampling(1.0, seed=3), top_logprobs=2), *mixed_requests(12)]
    expected = alone(new(enable_prefix_caching=False), requests)
    roomy = new(threads=5, max_num_batched_tokens=37)
    for engine in (roomy, roomy, without_pacing(new(kv_cache_tokens=800))):
        assert together(engine, requests) == expected
    assert scored_again(new(), requests[0], expected[0]) == expected[0].tokens


def test_a_gguf_file_with_every_type_has_one_set_of_bits(tmp_path, monkeypatch):
    monkeypatch.setattr("latentserve.model.loader.gguf.cache_folder", lambda: tmp_path)
    settings = WIDE | {"num_hidden_layers": 2, "rope_parameters": {"rope_theta": 500.0}}
    source = write_checkpoint(tmp_path / "source", "llama", **settings)
    type_names = cycle(STRUCTS)
    next_type_for = cache(lambda name: Type[next(type_names)])
    # A gate has its up-projection's type.
    file, written = write_gguf(source, tmp_path / "all.gguf", lambda name: next_type_for(name.replace("_up", "_gate")))
    assert {tensor_type.name for _, tensor_type in written.values()} >= set(STRUCTS)
    new = partial(Engine.load, str(file), kv_cache_tokens=1024)
    requests = mixed_requests(8)
    expected = alone(new(threads=1, enable_prefix_caching=False), requests)
    assert together(new(threads=3, max_num_batched_tokens=37), requests) == expected


@pytest.mark.parametrize("kind", [*FAMILIES, *HYBRIDS])
def test_every_family_quantised_alone_and_together_with_draft_tokens(new_engine, monkeypatch, kind):
    new = partial(new_engine, kind, quantization="int4")
    requests = mixed_requests(12, RECURRENT_MASKS if kind in HYBRIDS else tuple(MASKS))
    expected = alone(new(enable_prefix_caching=False, speculative_tokens=0), requests)
    propose_from(monkeypatch, whole_texts(requests, expected), error_rate=0.3)
    engine = always_speculating(new(threads=2, max_num_batched_tokens=37))
    assert together(engine, requests) == expected
    assert 0 < engine.speculator.num_accepted_tokens < engine.speculator.num_draft_tokens


@pytest.mark.parametrize("kind", ["experts", "gemma3_text", "qwen3_next"])
def test_random_arrivals_and_hang_ups(new_engine, monkeypatch, kind):
    def new(budget, pages, sequences):
        limits = {"max_num_batched_tokens": budget, "kv_cache_tokens": 16 * pages, "max_num_seqs": sequences}
        return new_engine(kind, snapshot_gb=pages % 7 * 1e-5, **limits)

    check_random_traffic(new_engine(kind, enable_prefix_caching=False, speculative_tokens=0), new, monkeypatch)


@pytest.mark.parametrize("kind", ["qwen3_5", "gemma3"])
def test_random_arrivals_and_hang_ups_with_images(vision_checkpoint, monkeypatch, kind):
    plain = load_engine(vision_checkpoint(kind), enable_prefix_caching=False, speculative_tokens=0)
    monkeypatch.setattr(
        "latentserve.service.engine.engine.LONE_TOWER_SECONDS", 0
    )  # so a hang-up can cut an image short

    def new(budget, pages, sequences):
        limits = {"max_num_batched_tokens": budget, "kv_cache_tokens": 16 * pages, "max_num_seqs": sequences}
        options = EngineOptions(snapshot_gb=pages % 7 * 1e-5, **limits)
        return Engine(plain.decoder, plain.tokenizer, options, registry=plain.weights.registry)

    check_random_traffic(plain, new, monkeypatch, examples=12)


@pytest.mark.parametrize("kind", ["dense", "v32", "window", "qwen3_moe", "gemma4_text", "glm_moe_dsa"])
def test_layerwise_prefill_yields_to_a_stream_and_keeps_the_bits_of_one_step(new_engine, monkeypatch, kind):
    spanned = Request(tokens(1000), 3, mask=masks.bidirectional(1000, [[0, 1000]]), prompt_logprobs=1)
    expected = alone(new_engine(kind, max_num_batched_tokens=1000), [spanned])
    engine = new_engine(kind)
    engine.pacer.prefill_limit = lambda *_: 8
    layer_class = type(engine.decoder.layers[0])
    forward = layer_class.forward
    rows_by_step = [0]  # that went through one layer, between two of the stream's tokens

    def count_rows(layer, ops, hidden_states, *arguments):
        rows_by_step[-1] += len(hidden_states.x)
        return forward(layer, ops, hidden_states, *arguments)

    monkeypatch.setattr(layer_class, "forward", count_rows)
    stream = request(5, max_tokens=1000)
    engine.add(stream)
    engine.step()
    engine.add(spanned)
    answer = Completion(spanned)
    while not answer.finish_reason:
        rows_by_step.append(0)
        events = engine.step()
        assert stream in [event.request for event in events]
        for event in events:
            if event.request is spanned:
                answer.add(event)
    assert [bits(answer)] == expected
    assert sum(rows_by_step) >= 2000
    assert max(rows_by_step) <= 300
