"""Layers with a window give back the pages that a sequence has passed."""

import pytest

from latentserve.service.engine.engine import Engine
from latentserve.service.engine.request import Request
from tests.model.checkpoints import oracle_logprobs, write_checkpoint
from tests.service.requests import alone, bits, request, run, tokens

WINDOW = 48


@pytest.fixture(scope="module")
def five_in_six(tmp_path_factory):
    layers = {"num_hidden_layers": 6, "layer_types": 5 * ["sliding_attention"] + ["full_attention"]}
    folder = write_checkpoint(tmp_path_factory.mktemp("windows"), "gemma3_text", sliding_window=WINDOW, **layers)
    settings = {"dtype": "float32", "max_num_seqs": 2, "max_num_batched_tokens": 64, "kv_cache_tokens": 16_384}
    return folder, lambda **options: Engine.load(str(folder), **settings | options)


def held(pool):
    return pool.num_pages - pool.num_free


def test_at_sixteen_windows_a_sequence_holds_under_a_third_of_the_cache(five_in_six):
    engine = five_in_six[1]()
    engine.add(request(16 * WINDOW - 4))
    while not engine.step():
        pass
    full, windowed = held(engine.scheduler.kv_cache.full.pool), held(engine.scheduler.kv_cache.others[0].pool) - 1
    assert full == WINDOW and full + 5 * windowed < 6 * full / 3
    assert (
        sum(layer.rows.nbytes for layer in engine.executor.runner.cache)
        < 6 * engine.executor.runner.cache[-1].rows.nbytes / 3
    )


@pytest.mark.parametrize("dropped", [0, 25], ids=["whole answer", "template drops the answer's start"])
def test_a_second_turn_hits_the_prefix_cache_and_is_right(five_in_six, dropped):
    folder, load = five_in_six
    engine, first = load(), request(16 * WINDOW, max_tokens=100)
    (answer,) = run(engine, [first])
    second = Request([*first.prompt, *[one.id for one in answer.tokens][dropped:], *tokens(9, 1)], 3, ignore_eos=True)
    (again,) = run(engine, [second])
    assert again.cached_tokens == (16 * WINDOW if dropped else 16 * WINDOW + 96)
    assert [bits(again)] == alone(load(enable_prefix_caching=False), [second])
    expected = oracle_logprobs(folder, second.prompt)[-1, again.tokens[0].id]
    assert again.tokens[0].logprob == pytest.approx(expected.item(), abs=1e-3)


def test_a_prefix_whose_window_was_given_back_is_read_again_and_then_kept(five_in_six):
    engine = five_in_six[1]()
    chats = [Request([*tokens(400), *tokens(300, seed)], 2, ignore_eos=True) for seed in (1, 2, 3)]
    completions = [run(engine, [one])[0] for one in chats]
    assert [one.cached_tokens for one in completions] == [0, 0, 400]
    assert list(map(bits, completions)) == alone(five_in_six[1](enable_prefix_caching=False), chats)
