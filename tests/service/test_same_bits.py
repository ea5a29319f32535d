from functools import cache, partial, partialmethod
from itertools import cycle

import pytest

from latentserve.kernels import masks
from latentserve.model.gguf.types import FORMS
from latentserve.service.engine.engine import Engine
from latentserve.service.engine.request import Completion, Request, Sampling
from tests.model.checkpoints import write_checkpoint
from tests.model.gguf_files import Type, write_gguf
from tests.model.kinds import FAMILIES, HYBRIDS
from tests.model.test_gguf import WIDE
from tests.service.requests import MASKS, RECURRENT_MASKS, alone, bits, mixed_requests, request, run, tokens
from tests.service.test_speculation import eager, guess_from
from tests.service.traffic import check_random_traffic

NEWER = ["gemma4_text", "gpt_oss", "olmo3", "mistral4", "glm_moe_dsa"]


@pytest.mark.parametrize("kind", ["dense", "experts", "v32", "window", "qwen2", "qwen3_moe", *NEWER])
def test_alone_together_warm_and_preempted(new_engine, kind):
    requests = mixed_requests(32)
    expected = alone(new_engine(kind, enable_prefix_caching=False), requests)
    engine, cramped = new_engine(kind), new_engine(kind, kv_cache_tokens=256)
    cramped.pacer.prefill_limit = None  # so that whether it runs out of pages does not depend on the clock
    together, warm = run(engine, requests), run(engine, requests)
    assert all(completion.cached_tokens for completion in warm[::4])
    for completions in (together, warm, run(cramped, requests)):
        assert list(map(bits, completions)) == expected
    assert cramped.scheduler.stats.preemptions


@pytest.mark.parametrize(
    "options",
    [{"max_num_batched_tokens": 1}, {"max_num_batched_tokens": 37}, {"threads": 2}, {"threads": 5}, {"clamp": False}],
    ids=str,
)
@pytest.mark.parametrize("kind", ["dense", "llama"])
def test_any_budget_thread_count_and_clamp(new_engine, kind, options):
    requests = [request(900, prompt_logprobs=0), request(800, 1, "window"), *mixed_requests(6)]
    assert list(map(bits, run(new_engine(kind, **options), requests))) == alone(new_engine(kind), requests)


@pytest.mark.parametrize("kind", ["dense", "v32", "llama"])
@pytest.mark.parametrize("dtype", ["auto", "float32", "bfloat16"])
def test_generated_logprobs_equal_scored_ones(new_engine, kind, dtype):
    asked = request(760, max_tokens=30, sampling=Sampling(1.0), top_logprobs=2)
    (answer,) = run(new_engine(kind, dtype=dtype, threads=2), [asked])
    ids = [*asked.prompt, *(token.id for token in answer.tokens)]
    (scored,) = run(new_engine(kind, dtype=dtype), [Request(ids, max_tokens=0, prompt_logprobs=2)])
    assert scored.prompt_scores[-30:] == answer.tokens


@pytest.mark.parametrize("kind", ["v32", "qwen3_moe"])
@pytest.mark.parametrize(("quantization", "cache"), [("int8", "auto"), ("int4", "int8"), (None, "int8")])
def test_every_format_alone_together_warm_preempted_and_scored(new_engine, kind, quantization, cache):
    new = partial(new_engine, kind, quantization=quantization, kv_cache_dtype=cache)
    requests = [request(760, max_tokens=20, sampling=Sampling(1.0, seed=3), top_logprobs=2), *mixed_requests(12)]
    expected, engine = alone(new(enable_prefix_caching=False), requests), new(threads=5, max_num_batched_tokens=37)
    cramped = new(kv_cache_tokens=800)
    cramped.pacer.prefill_limit = None
    for completions in (run(engine, requests), run(engine, requests), run(cramped, requests)):
        assert list(map(bits, completions)) == expected
    ids = [*requests[0].prompt, *(token.id for token in completions[0].tokens)]
    (scored,) = run(new(), [Request(ids, max_tokens=0, prompt_logprobs=2)])
    assert scored.prompt_scores[-20:] == completions[0].tokens


def test_a_file_with_every_type_has_one_set_of_bits(tmp_path, monkeypatch):
    monkeypatch.setattr("latentserve.model.loader.gguf_folder.cache_folder", lambda: tmp_path)
    kinds, settings = cycle(FORMS), WIDE | {"num_hidden_layers": 2, "rope_parameters": {"rope_theta": 500.0}}
    kind_of = cache(lambda name: Type[next(kinds)])  # a gate's is its up-projection's
    source = write_checkpoint(tmp_path / "source", "llama", **settings)
    file, held = write_gguf(source, tmp_path / "all.gguf", lambda name: kind_of(name.replace("_up", "_gate")))
    assert {kind.name for _, kind in held.values()} >= set(FORMS)
    new, requests = partial(Engine.load, str(file), kv_cache_tokens=1024), mixed_requests(8)
    expected = alone(new(threads=1, enable_prefix_caching=False), requests)
    assert list(map(bits, run(new(threads=3, max_num_batched_tokens=37), requests))) == expected


@pytest.mark.parametrize("kind", [*FAMILIES, *HYBRIDS])
def test_every_family_quantised_alone_and_together_with_guesses(new_engine, monkeypatch, kind):
    new = partial(new_engine, kind, quantization="int4")
    requests = mixed_requests(12, RECURRENT_MASKS if kind in HYBRIDS else tuple(MASKS))
    expected = alone(new(enable_prefix_caching=False, speculative_tokens=0), requests)
    texts = [[*one.prompt, *(token.id for token in own[0])] for one, own in zip(requests, expected, strict=True)]
    guess_from(monkeypatch, texts, wrong=0.3)
    engine = eager(new(threads=2, max_num_batched_tokens=37))
    assert list(map(bits, run(engine, requests))) == expected
    assert 0 < engine.speculator.num_accepted_tokens < engine.speculator.num_draft_tokens


@pytest.mark.parametrize("kind", ["experts", "gemma3_text", "qwen3_next"])
def test_random_arrivals_and_hang_ups(new_engine, monkeypatch, kind):
    def new(budget, pages, sequences):
        limits = {"max_num_batched_tokens": budget, "kv_cache_tokens": 16 * pages, "max_num_seqs": sequences}
        return new_engine(kind, snapshot_gb=pages % 7 * 1e-5, **limits)

    check_random_traffic(new_engine(kind, enable_prefix_caching=False, speculative_tokens=0), new, monkeypatch)


@pytest.mark.parametrize("kind", ["dense", "v32", "window", "qwen3_moe", "gemma4_text", "glm_moe_dsa"])
def test_a_long_span_yields_to_a_stream_and_keeps_the_bits_of_one_step(new_engine, monkeypatch, kind):
    tied = Request(tokens(1000), 3, mask=masks.bidirectional(1000, [[0, 1000]]), prompt_logprobs=1)
    expected = alone(new_engine(kind, max_num_batched_tokens=1000), [tied])
    engine, stream, answer = new_engine(kind), request(5, max_tokens=1000), Completion(tied)
    engine.pacer.prefill_limit = lambda *_: 8
    layer, rows = type(engine.decoder.layers[0]), []
    monkeypatch.setattr(layer, "forward", partialmethod(counting, layer.forward, rows))
    engine.add(stream)
    engine.step()
    engine.add(tied)
    while not answer.finish_reason:
        rows.append(0)
        events = engine.step()
        assert stream in [event.request for event in events]
        for event in (event for event in events if event.request is tied):
            answer.add(event)
    assert [bits(answer)] == expected
    assert sum(rows) >= 2000 and max(rows) <= 300  # rows through one layer, between two of the stream's tokens


def counting(layer, forward, rows, backend, flow, *others):
    rows[-1:] = [sum(rows[-1:]) + len(flow.x)]
    return forward(layer, backend, flow, *others)
