from types import SimpleNamespace

from latentserve.kernels import masks
from latentserve.service.engine.kv_cache.groups import FullAttentionGroup
from latentserve.service.engine.kv_cache.manager import KVCacheManager
from latentserve.service.engine.kv_cache.page_pool import PagePool
from latentserve.service.engine.request import Request, Token
from latentserve.service.engine.scheduler import MAX_OVERTAKEN, Scheduler
from latentserve.service.engine.sequence import Sequence


def scheduler_of(*prompts, pages=100, budget=8, max_sequences=8):
    scheduler = Scheduler(KVCacheManager(FullAttentionGroup(pages, page_size=4)), budget, max_sequences)
    return scheduler, *(add(scheduler, prompt) for prompt in prompts)


def add(scheduler, prompt, **fields):
    scheduler.add(Sequence(Request(prompt, **fields)))
    return scheduler.waiting[-1]


def step(scheduler):
    plan = scheduler.schedule() | scheduler.layerwise_prefills
    scheduler.update(
        plan, {sequence: [Token(0, 0.0)] for sequence, rows in plan.items() if rows == sequence.num_uncomputed_tokens}
    )
    scheduler.audit()
    return plan


def test_a_long_prompt_is_spread_over_steps():
    scheduler, long = scheduler_of([7] * 10, budget=6)
    assert [step(scheduler) for _ in range(3)] == [{long: 6}, {long: 4}, {long: 1}]


def test_new_tokens_go_before_prompts():
    scheduler, first = scheduler_of([1, 2])
    step(scheduler)
    second = add(scheduler, [3] * 20)
    assert step(scheduler) == {first: 1, second: 7}


def test_a_short_prompt_passes_a_long_one_which_still_advances():
    scheduler, long, short, middling = scheduler_of([1] * 200, [2] * 3, [3] * 30)
    assert step(scheduler) == {short: 3, middling: 3, long: 2}


def test_equal_prompts_run_in_order():
    scheduler, first, second = scheduler_of([1] * 6, [2] * 6)
    assert step(scheduler) == {first: 6, second: 2}


def test_a_chunk_ends_at_a_cut_even_past_the_budget():
    scheduler, *_ = scheduler_of(budget=4)
    spanned = add(scheduler, [1] * 14, mask=masks.bidirectional(14, [[2, 11]]))
    assert [step(scheduler)[spanned] for _ in range(3)] == [2, 9, 3]


def test_a_second_choice_waits_for_the_first_ones_pages():
    scheduler, first, second = scheduler_of(list(range(14)), list(range(14)))
    assert [step(scheduler) for _ in range(3)] == [{first: 8}, {first: 6}, {first: 1, second: 2}]
    assert second.kv.pages[:3] == first.kv.pages[:3]


def test_the_youngest_is_preempted_and_comes_back():
    scheduler, old, young = scheduler_of([1] * 4, [2] * 4, pages=4)
    assert [len(step(scheduler)) for _ in range(6)] == [2, 2, 2, 2, 2, 1]
    assert (scheduler.waiting, scheduler.stats.preemptions) == ([young], 1)
    scheduler.remove(old)
    assert step(scheduler) == {young: 5}  # its first page was still cached


def test_small_requests_pass_one_that_lacks_pages_but_not_for_ever():
    scheduler, _ = scheduler_of([1], pages=100)
    step(scheduler)
    add(scheduler, [2] * 400)
    passed = 0
    while (small := add(scheduler, [3])) in step(scheduler):
        scheduler.remove(small)
        passed += 1
    assert passed == MAX_OVERTAKEN


def test_a_request_takes_a_slot_from_a_larger_group_which_gets_it_back():
    scheduler, *_ = scheduler_of(max_sequences=3)
    first, second, third, _ = (add(scheduler, [token], group="many") for token in range(4))
    assert set(step(scheduler)) == {first, second, third}
    short = add(scheduler, [9])
    assert set(step(scheduler)) == {first, second, short}
    scheduler.remove(short)
    assert step(scheduler) == {first: 1, second: 1, third: 2}


def test_two_groups_settle_on_even_shares():
    scheduler, *_ = scheduler_of(max_sequences=5)
    for group in "ab":
        for _ in range(6):
            add(scheduler, [1], group=group)
        plans = [step(scheduler) for _ in range(3)]
    assert [sequence.group for sequence in scheduler.running] == list("aaabb")
    assert plans[0] == plans[1] == plans[2]


def test_a_request_takes_pages_from_a_larger_group_only_if_that_is_enough():
    scheduler, *_ = scheduler_of(pages=12, budget=40)
    many = [add(scheduler, [token] * 9, group="many") for token in range(3)]
    step(scheduler)
    too_long = add(scheduler, [7] * 36)
    assert list(step(scheduler)) == many
    scheduler.remove(too_long)
    short = add(scheduler, [8] * 8)
    assert step(scheduler) == {many[0]: 1, many[1]: 1, short: 8}


def test_a_groups_many_short_prompts_do_not_keep_a_longer_one_waiting():
    scheduler, *_ = scheduler_of(budget=12)
    for token in range(7):
        add(scheduler, [token] * 2, group="many")
    other = add(scheduler, [9] * 5)
    assert step(scheduler)[other] == 5


def test_several_groups_of_short_prompts_do_not_keep_a_longer_one_waiting_from_step_to_step():
    scheduler, *_ = scheduler_of(budget=8)
    for token in range(60):
        add(scheduler, [token] * 4, group=token % 3, max_tokens=1)

    def step_and_finish():
        for sequence in (plan := step(scheduler)):
            if len(sequence.token_ids) > len(sequence.request.prompt):
                scheduler.remove(sequence)
        return plan

    for _ in range(3):
        step_and_finish()
    other = add(scheduler, [99] * 5)
    assert step_and_finish().get(other) == 5


def test_costly_grammars_take_turns_while_the_rest_run_in_every_step():
    scheduler, plain = scheduler_of([1])
    cheap = add(scheduler, [1], grammar=SimpleNamespace(matcher=object, token_seconds=0.001))
    a, b, c, d = (add(scheduler, [1], grammar=SimpleNamespace(matcher=object, token_seconds=0.015)) for _ in range(4))
    assert [set(step(scheduler)) - {a, b, c, d} for _ in range(2)] == [{plain, cheap}] * 2
    assert [set(step(scheduler)) - {plain, cheap} for _ in range(3)] == [{a, b}, {c, d}, {a, b}]


def test_the_least_recently_used_page_is_evicted_first():
    pool = PagePool(num_pages=3)
    pages = [pool.allocate() for _ in range(3)]
    for key, page in zip((b"a", b"b", b"c"), pages, strict=True):
        pool.cache(key, page)
        pool.free([page])
    pool.free([pool.share(b"a")])
    assert pool.allocate() == pages[1]
    assert set(pool.cached) == {b"a", b"c"}


def test_a_span_past_the_budget_is_set_aside_and_others_go_on():
    scheduler, stream = scheduler_of([1], budget=4)
    long, middling, short = (add(scheduler, [n] * n, mask=masks.bidirectional(n, [[0, n]])) for n in (20, 11, 10))
    assert (scheduler.schedule(), scheduler.layerwise_prefills) == ({stream: 1}, {long: 20, short: 10})
    scheduler.remove(long)
    scheduler.remove(short)
    assert (scheduler.schedule(), scheduler.layerwise_prefills) == ({stream: 1}, {middling: 11})
