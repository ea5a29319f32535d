"""Chunked prefill, preemption and fair shares, with pages of 4 tokens and no model."""

from types import SimpleNamespace

from latentserve.kernels import masks
from latentserve.service.engine.scheduler import MAX_OVERTAKEN
from tests.service.engine.scheduling import add, new_scheduler, step


def test_a_long_prompt_is_spread_over_steps():
    scheduler = new_scheduler(budget=6)
    long = add(scheduler, [7] * 10)
    assert [step(scheduler) for _ in range(3)] == [{long: 6}, {long: 4}, {long: 1}]


def test_decodes_go_before_prompts():
    scheduler = new_scheduler()
    first = add(scheduler, [1, 2])
    step(scheduler)
    second = add(scheduler, [3] * 20)
    assert step(scheduler) == {first: 1, second: 7}


def test_a_short_prompt_passes_a_long_one_which_still_advances():
    scheduler = new_scheduler()
    long = add(scheduler, [1] * 200)
    short = add(scheduler, [2] * 3)
    middling = add(scheduler, [3] * 30)
    assert step(scheduler) == {short: 3, middling: 3, long: 2}


def test_equal_prompts_run_in_order():
    scheduler = new_scheduler()
    first = add(scheduler, [1] * 6)
    second = add(scheduler, [2] * 6)
    assert step(scheduler) == {first: 6, second: 2}


def test_a_bidirectional_span_is_never_chunked_even_past_the_budget():
    scheduler = new_scheduler(budget=4)
    spanned = add(scheduler, [1] * 14, mask=masks.bidirectional(14, [[2, 11]]))
    assert [step(scheduler)[spanned] for _ in range(3)] == [2, 9, 3]


def test_a_span_past_the_budget_is_prefilled_layerwise_and_others_go_on():
    scheduler = new_scheduler(budget=4)
    stream = add(scheduler, [1])
    long, middling, short = (add(scheduler, [n] * n, mask=masks.bidirectional(n, [[0, n]])) for n in (20, 11, 10))
    assert scheduler.schedule() == {stream: 1}
    assert scheduler.layerwise_prefills == {long: 20, short: 10}
    scheduler.remove(long)
    scheduler.remove(short)
    assert scheduler.schedule() == {stream: 1}
    assert scheduler.layerwise_prefills == {middling: 11}


def test_a_second_choice_waits_for_the_first_ones_pages():
    scheduler = new_scheduler()
    first = add(scheduler, list(range(14)))
    second = add(scheduler, list(range(14)))
    assert [step(scheduler) for _ in range(3)] == [{first: 8}, {first: 6}, {first: 1, second: 2}]
    assert second.kv.pages[:3] == first.kv.pages[:3]


def test_the_youngest_is_preempted_and_comes_back():
    scheduler = new_scheduler(pages=4)
    old = add(scheduler, [1] * 4)
    young = add(scheduler, [2] * 4)
    assert [len(step(scheduler)) for _ in range(6)] == [2, 2, 2, 2, 2, 1]
    assert list(scheduler.waiting) == [young]
    assert scheduler.stats.preemptions == 1
    scheduler.remove(old)
    assert step(scheduler) == {young: 5}  # its first page was still cached


def test_small_requests_pass_one_that_lacks_pages_but_not_for_ever():
    scheduler = new_scheduler(pages=100)
    add(scheduler, [1])
    step(scheduler)
    add(scheduler, [2] * 400)
    num_passed = 0
    while (small := add(scheduler, [3])) in step(scheduler):
        scheduler.remove(small)
        num_passed += 1
    assert num_passed == MAX_OVERTAKEN


def test_a_request_takes_a_row_from_a_larger_group_which_gets_it_back():
    scheduler = new_scheduler(max_num_seqs=3)
    first, second, third, _ = (add(scheduler, [token], group="many") for token in range(4))
    assert set(step(scheduler)) == {first, second, third}
    short = add(scheduler, [9])
    assert set(step(scheduler)) == {first, second, short}
    scheduler.remove(short)
    assert step(scheduler) == {first: 1, second: 1, third: 2}
    assert scheduler.stats.preemptions == 1


def test_two_groups_settle_on_even_shares():
    scheduler = new_scheduler(max_num_seqs=5)
    for group in "ab":
        for _ in range(6):
            add(scheduler, [1], group=group)
        steps = [step(scheduler) for _ in range(3)]
    assert [sequence.request.group for sequence in scheduler.running] == list("aaabb")
    assert steps[0] == steps[1] == steps[2]


def test_a_request_takes_pages_from_a_larger_group_only_if_that_is_enough():
    scheduler = new_scheduler(pages=12, budget=40)
    many = [add(scheduler, [token] * 9, group="many") for token in range(3)]
    step(scheduler)
    too_long = add(scheduler, [7] * 36)
    assert list(step(scheduler)) == many
    scheduler.remove(too_long)
    short = add(scheduler, [8] * 8)
    assert step(scheduler) == {many[0]: 1, many[1]: 1, short: 8}


def test_a_groups_many_short_prompts_do_not_keep_a_longer_one_waiting():
    scheduler = new_scheduler(budget=12)
    for token in range(7):
        add(scheduler, [token] * 2, group="many")
    other = add(scheduler, [9] * 5)
    assert step(scheduler)[other] == 5


def test_several_groups_of_short_prompts_do_not_keep_a_longer_one_waiting_from_step_to_step():
    def step_and_finish():
        scheduled = step(scheduler)
        for sequence in scheduled:
            if len(sequence.token_ids) > sequence.num_prompt_tokens:
                scheduler.remove(sequence)
        return scheduled

    scheduler = new_scheduler(budget=8)
    for token in range(60):
        add(scheduler, [token] * 4, group=token % 3, max_tokens=1)
    for _ in range(3):
        step_and_finish()
    other = add(scheduler, [99] * 5)
    assert step_and_finish().get(other) == 5


def test_costly_grammars_take_turns_while_the_rest_run_in_every_step():
    scheduler = new_scheduler()
    plain = add(scheduler, [1])
    cheap = add(scheduler, [1], grammar=SimpleNamespace(matcher=object, token_seconds=0.001))
    a, b, c, d = (add(scheduler, [1], grammar=SimpleNamespace(matcher=object, token_seconds=0.015)) for _ in range(4))
    assert [set(step(scheduler)) - {a, b, c, d} for _ in range(2)] == [{plain, cheap}] * 2
    assert [set(step(scheduler)) - {plain, cheap} for _ in range(3)] == [{a, b}, {c, d}, {a, b}]
