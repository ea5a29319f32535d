"""Prefix caching, eviction, and the pages of sliding-window layers."""

from dataclasses import replace

import numpy as np
import pytest

from latentserve.kernels import masks
from latentserve.service.engine.engine import Engine
from latentserve.service.engine.kv_cache.page_pool import PagePool
from latentserve.service.engine.request import Request
from tests.model.checkpoints import oracle_logprobs, write_checkpoint
from tests.service.requests import alone, bits, output_ids, request, run, tokens

WINDOW = 48


def hit_after(new_engine, first, second):
    """Return how many tokens of the second request are cached after the first. Its answer must not change."""
    engine = new_engine()
    run(engine, [first])
    (completion,) = run(engine, [second])
    assert [bits(completion)] == alone(new_engine(), [second])
    return completion.cached_tokens


def test_the_least_recently_used_page_is_evicted_first():
    pool = PagePool(num_pages=3)
    pages = [pool.allocate() for _ in range(3)]
    for key, page in zip((b"a", b"b", b"c"), pages, strict=True):
        pool.cache(key, page)
        pool.free([page])
    pool.free([pool.share(b"a")])
    assert pool.allocate() == pages[1]
    assert set(pool.cached) == {b"a", b"c"}


def test_a_prompt_cached_to_its_last_token_computes_that_token_again(new_engine):
    assert hit_after(new_engine, request(48), request(48)) == 47


def test_a_second_turn_reuses_the_first_answer(new_engine):
    first = request(20, max_tokens=30)
    (answer,) = run(new_engine(), [first])
    assert hit_after(new_engine, first, Request([*first.prompt, *output_ids(answer), 5, 6], 4)) == 48


@pytest.mark.parametrize(
    ("change", "hit"),
    [
        ({"mask": masks.documents(60, [0, 40])}, 32),
        ({"mask": masks.window(20)}, 16),
        ({"mask": masks.bidirectional(60, [[30, 40]])}, 16),
        ({"positions": np.arange(60) * 2}, 0),
    ],
)
def test_another_mask_or_other_positions_hit_only_what_they_leave_alone(new_engine, change, hit):
    assert hit_after(new_engine, request(60), replace(request(60), **change)) == hit


def test_there_is_no_hit_inside_a_span_whose_last_token_changed(new_engine):
    first = replace(request(60), mask=masks.bidirectional(60, [[20, 50]]))
    assert hit_after(new_engine, first, replace(first, prompt=[*tokens(49), 1, *tokens(60)[50:]])) == 16


@pytest.mark.parametrize(("first", "second", "hit"), [(0, 5, 47), (None, 0, 0), (0, 6, 0), (0, None, 48)])
def test_a_scoring_hit_ends_where_the_cached_scores_do(new_engine, first, second, hit):
    assert hit_after(new_engine, request(50, prompt_logprobs=first), request(60, prompt_logprobs=second)) == hit


def test_continuations_sent_together_score_their_context_once(new_engine):
    requests = [Request([*tokens(64), end, end], 0, prompt_logprobs=1) for end in range(4)]
    assert [completion.cached_tokens for completion in run(new_engine(), requests)] == [0, 63, 63, 63]


@pytest.fixture(scope="module")
def windowed_model(tmp_path_factory):
    """A checkpoint in which five layers of six have a sliding window."""
    layers = {"num_hidden_layers": 6, "layer_types": 5 * ["sliding_attention"] + ["full_attention"]}
    return write_checkpoint(tmp_path_factory.mktemp("windows"), "gemma3_text", sliding_window=WINDOW, **layers)


def load_windowed(folder, **options):
    limits = {"max_num_seqs": 2, "max_num_batched_tokens": 64, "kv_cache_tokens": 16_384}
    return Engine.load(str(folder), dtype="float32", **limits, **options)


def test_at_sixteen_windows_a_sequence_holds_under_a_third_of_the_cache(windowed_model):
    engine = load_windowed(windowed_model)
    engine.add(request(16 * WINDOW - 4))
    while not engine.step():
        pass
    full, windowed = (
        group.num_pages - group.num_reserved_pages - group.pool.num_free for group in engine.scheduler.kv_cache.groups
    )
    assert full == WINDOW
    assert full + 5 * windowed < 6 * full / 3
    layer_bytes = [layer.rows.nbytes for layer in engine.executor.runner.cache]
    assert sum(layer_bytes) < 6 * layer_bytes[-1] / 3


@pytest.mark.parametrize("dropped", [0, 25], ids=["whole answer", "template drops the answer's start"])
def test_a_second_turn_hits_through_sliding_windows_and_is_right(windowed_model, dropped):
    engine = load_windowed(windowed_model)
    first = request(16 * WINDOW, max_tokens=100)
    (first_answer,) = run(engine, [first])
    second = Request([*first.prompt, *output_ids(first_answer)[dropped:], *tokens(9, 1)], 3, ignore_eos=True)
    (answer,) = run(engine, [second])
    assert answer.cached_tokens == (16 * WINDOW if dropped else 16 * WINDOW + 96)
    assert [bits(answer)] == alone(load_windowed(windowed_model, enable_prefix_caching=False), [second])
    expected = oracle_logprobs(windowed_model, second.prompt)[-1, answer.tokens[0].id]
    assert answer.tokens[0].logprob == pytest.approx(expected.item(), abs=1e-3)


def test_a_prefix_whose_window_was_freed_is_computed_again_and_then_kept(windowed_model):
    engine = load_windowed(windowed_model)
    chats = [Request([*tokens(400), *tokens(300, seed)], 2, ignore_eos=True) for seed in (1, 2, 3)]
    completions = [run(engine, [chat])[0] for chat in chats]
    assert [completion.cached_tokens for completion in completions] == [0, 0, 400]
    assert list(map(bits, completions)) == alone(load_windowed(windowed_model, enable_prefix_caching=False), chats)
