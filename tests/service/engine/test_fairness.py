"""Max-min fairness between owners, and `priority` within one. Time is counted in steps."""

import itertools
import random
import threading
from collections import Counter
from statistics import median
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from latentserve.kernels import masks
from latentserve.service.engine.engines import EngineThread
from latentserve.service.engine.fairness import FairQueue
from latentserve.service.engine.preemption import MAX_PREEMPTIONS
from latentserve.service.engine.request import Completion, RequestError, Sampling
from tests.service.engine.scheduling import add, new_scheduler, step
from tests.service.requests import alone, bits, request

first_tokens = itertools.count(1)


def unique(length):
    """Return a prompt that shares no prefix with any other."""
    return [next(first_tokens)] * length


def slots(scheduler):
    return Counter(sequence.owner for sequence in scheduler.running)


def max_min_shares(demands, capacity):
    """Deal units out one at a time, to each owner that still wants one."""
    shares = dict.fromkeys(demands, 0)
    for _ in range(min(capacity, sum(demands.values()))):
        shares[min((owner for owner in demands if shares[owner] < demands[owner]), key=shares.get)] += 1
    return shares


# For each owner: its number of request groups, the choices in each, its prompts' length, and its priority.
OWNERS = st.lists(
    st.tuples(st.integers(1, 8), st.integers(1, 4), st.integers(2, 24), st.integers(-2, 2)), min_size=2, max_size=5
)


def arrive(scheduler, owner, num_groups, num_choices, length, priority):
    for group in range(num_groups):
        for _ in range(num_choices):
            add(scheduler, unique(length), owner=owner, group=group, priority=priority)


def owners_in_order(scheduler):
    """Run steps of one sequence, ending each, until none is left. Returns their owners, joined."""
    order = ""
    while scheduler.sequences:
        (sequence,) = step(scheduler)
        order += sequence.owner
        scheduler.remove(sequence)
    return order


@settings(max_examples=30)
@given(OWNERS, st.integers(5, 16))
def test_owners_get_even_shares_of_the_slots_whoever_came_first(owners, max_num_seqs):
    scheduler = new_scheduler(pages=400, budget=64, max_num_seqs=max_num_seqs)
    demands = {}
    for owner, sizes in zip("abcde", owners, strict=False):
        arrive(scheduler, owner, *sizes)
        demands[owner] = sizes[0] * sizes[1]
        step(scheduler)
        assert sorted(slots(scheduler).values()) == sorted(max_min_shares(demands, max_num_seqs).values())
    step(scheduler)
    num_preemptions = scheduler.stats.preemptions
    for _ in range(3):
        scheduler.remove(add(scheduler, [0]))  # so that the queue is looked at again
        step(scheduler)
    assert scheduler.stats.preemptions == num_preemptions


@settings(max_examples=30)
@given(OWNERS)
def test_owners_get_even_shares_of_the_pages_to_within_their_sequences_sizes(owners):
    scheduler = new_scheduler(pages=120, budget=200, max_num_seqs=200)
    for owner, (_, num_choices, length, priority) in zip("abcde", owners, strict=False):
        arrive(scheduler, owner, 40, num_choices, length + 8, priority)
        scheduler.schedule()
    pages = Counter()
    for sequence in scheduler.running:
        pages[sequence.owner] += len(sequence.kv.pages)
    largest = max(len(sequence.kv.pages) for sequence in scheduler.running)
    assert len(pages) == len(owners)
    assert max(pages.values()) - min(pages.values()) <= 2 * largest


@settings(max_examples=30)
@given(OWNERS, st.integers(16, 40))
def test_owners_get_even_shares_of_the_prompt_tokens(owners, budget):
    scheduler = new_scheduler(pages=6000, budget=budget, max_num_seqs=16)
    scheduler.audit = lambda: None  # it takes most of the time, with so many pages
    for owner, (num_groups, _, length, priority) in zip("abcde", owners, strict=False):
        arrive(scheduler, owner, num_groups, 1, 900 + length, priority)
    tokens = Counter()
    for _ in range(20):
        scheduled = step(scheduler)
        assert sum(scheduled.values()) == budget
        for sequence, num_tokens in scheduled.items():
            tokens[sequence.owner] += num_tokens
    assert len(tokens) == len(owners)
    assert max(tokens.values()) - min(tokens.values()) <= budget


@settings(max_examples=40)
@given(st.integers(0, 999))
def test_every_request_ends_whatever_the_owners_sizes_and_priorities(seed):
    rng = random.Random(seed)
    scheduler = new_scheduler(pages=30, budget=rng.randint(4, 40), max_num_seqs=rng.randint(1, 8))
    for index in range(2000):
        if index < 40:
            fields = {"owner": rng.choice("abc"), "priority": rng.randrange(3), "group": rng.randrange(4)}
            add(scheduler, unique(rng.choice([1, 3, 10, 50, 110])), max_tokens=rng.randint(1, 9), **fields)
        for sequence in step(scheduler):
            if not sequence.num_remaining_tokens:
                scheduler.remove(sequence)
        if index >= 40 and not scheduler.sequences:
            break
    assert not scheduler.sequences


@pytest.mark.parametrize(
    ("lengths", "kv_cache_tokens", "is_full"),
    [
        ([4, 9], 4096, lambda scheduler: len(scheduler.running) == 8),
        ([5, 20, 150], 320, lambda scheduler: scheduler.kv_cache.num_free_pages <= len(scheduler.running)),
        ([310], 320, lambda scheduler: scheduler.kv_cache.usage == 1),
    ],
    ids=["slots", "pages", "one prompt has every page"],
)
def test_a_flood_of_500_requests_delays_no_first_token_and_changes_no_bit(
    new_engine, lengths, kv_cache_tokens, is_full
):
    def asked(length, seed, **fields):
        return request(length, seed, max_tokens=8, sampling=Sampling(1.0, seed=seed), **fields)

    engine = new_engine(max_num_seqs=8, max_num_batched_tokens=48, kv_cache_tokens=kv_cache_tokens)
    engine.pacer.prefill_limit = lambda *_: 24
    flood = [asked(lengths[seed % len(lengths)], seed, owner="flood", priority=-9) for seed in range(500)]
    completions = {queued: Completion(queued) for queued in flood}
    for queued in flood:
        engine.add(queued)

    def steps_until(condition):
        for count in range(200):
            if condition():
                return count
            for event in engine.step():
                completions[event.request].add(event)
        raise AssertionError("gave up waiting")

    waits = []
    for seed in range(500, 507):
        steps_until(lambda: is_full(engine.scheduler))
        short = asked(20, seed, owner="other")
        answer = completions[short] = Completion(short)
        engine.add(short)
        waits.append(steps_until(lambda answer=answer: answer.tokens))
        steps_until(lambda answer=answer: answer.finish_reason)
    steps_until(lambda: any(completions[queued].finish_reason for queued in flood))
    engine.scheduler.audit()
    assert len(engine.scheduler.waiting) > 300 and engine.scheduler.stats.preemptions
    assert median(waits) == 1  # which leaves a step for the one that is under way, and one for HTTP
    finished = [completion for completion in completions.values() if completion.finish_reason]
    assert list(map(bits, finished)) == alone(new_engine(), [completion.request for completion in finished])


def test_a_step_does_not_look_at_a_queue_that_cannot_move():
    scheduler = new_scheduler(pages=20, budget=64)
    for _ in range(500):
        add(scheduler, unique(41))
    step(scheduler)
    step(scheduler)
    scheduler.kv_cache.longest_hit = Mock(side_effect=AssertionError)
    assert [len(step(scheduler)) for _ in range(5)] == [1] * 5


def test_a_free_slot_is_filled_without_looking_through_the_queue():
    scheduler = new_scheduler(max_num_seqs=2)
    first, *_ = [add(scheduler, unique(2)) for _ in range(500)]
    step(scheduler)
    scheduler.remove(first)
    scheduler.kv_cache.should_wait = Mock(return_value=False)
    assert len(step(scheduler)) == 2
    assert scheduler.kv_cache.should_wait.call_count == 1


def test_owners_take_turns_at_a_single_slot():
    scheduler = new_scheduler(max_num_seqs=1)
    for _ in range(4):
        add(scheduler, [1], owner="a")
    step(scheduler)
    for owner in "bbc":
        add(scheduler, [1], owner=owner)
    assert owners_in_order(scheduler) == "abcabaa"


def test_a_prompt_that_needs_every_page_makes_way_for_short_ones_but_not_for_ever():
    scheduler = new_scheduler(pages=20)
    long = add(scheduler, unique(80), owner="a")
    num_passed = 0
    while scheduler.schedule() and (short := add(scheduler, unique(2), owner="b")) in step(scheduler):
        scheduler.remove(short)
        num_passed += 1
    assert num_passed == MAX_PREEMPTIONS and scheduler.running == [long]


def test_when_pages_run_out_the_owner_with_most_is_preempted():
    scheduler = new_scheduler(pages=9, budget=40, max_num_seqs=40)
    _, young = (add(scheduler, unique(11), owner="a") for _ in range(2))
    step(scheduler)
    add(scheduler, unique(1), owner="b")
    while not scheduler.stats.preemptions:
        step(scheduler)
    assert list(scheduler.waiting) == [young]


def test_priority_orders_an_owners_queue_slots_and_tokens():
    scheduler = new_scheduler(max_num_seqs=2)
    old, young = (add(scheduler, unique(20), priority=1) for _ in range(2))
    step(scheduler)
    later = add(scheduler, unique(2))
    urgent = add(scheduler, unique(9), priority=-1)
    assert [step(scheduler) for _ in range(2)] == [{urgent: 8}, {urgent: 1, later: 2}]
    scheduler.remove(urgent)
    step(scheduler)
    assert (scheduler.running, list(scheduler.waiting)) == ([later, old], [young])


def test_a_priority_must_be_an_integer(new_engine):
    with pytest.raises(RequestError, match="priority"):
        new_engine().check(request(3, priority="high"))


def test_owners_take_turns_at_layerwise_prefill():
    scheduler = new_scheduler(budget=4)
    for owner in "aaab":
        add(scheduler, unique(9), mask=masks.bidirectional(9, [[0, 9]]), owner=owner)
    assert owners_in_order(scheduler) == "abaa"


def test_owners_get_even_shares_of_the_time_for_costly_grammars():
    scheduler = new_scheduler()
    for owner in "aaaaab":
        add(scheduler, [1], grammar=SimpleNamespace(matcher=object, token_seconds=0.03), owner=owner)
    assert Counter(sequence.owner for _ in range(10) for sequence in step(scheduler)) == {"a": 5, "b": 5}


def test_a_newcomer_is_owed_only_the_burst():
    queue = FairQueue(burst=2)
    for _ in range(100):
        queue.charge("a", 1, backlogged="a")
    order = ""
    for _ in range(8):
        order += queue.least_served("ab")
        queue.charge(order[-1], 1, backlogged="ab")
    assert order == "bbababab"


def test_a_stream_of_newcomers_starves_nobody():
    queue = FairQueue(burst=2)
    turns = Counter()
    for newcomer in range(90):
        key = queue.least_served([newcomer, "a"])
        queue.charge(key, 1, backlogged=["a"])
        turns[key] += 1
    assert turns["a"] > 20


def test_owners_get_even_shares_of_the_time_whatever_their_models(monkeypatch):
    """Owner a has work for three models, and b for one of them. Their steps take 1, 2 and 4 seconds."""
    seconds = Counter()
    done = threading.Event()
    monkeypatch.setattr("latentserve.service.engine.engines.time", SimpleNamespace(monotonic=seconds.total))
    monkeypatch.setattr("latentserve.service.engine.machine.limit_torch_threads", lambda _: None)

    class Model:
        def __init__(self, owners, step_seconds):
            self.scheduler = SimpleNamespace(owners=owners)
            self.step_seconds = step_seconds

        @property
        def busy(self):
            return not done.is_set()

        def step(self):
            seconds[self] += self.step_seconds
            if seconds.total() >= 600:
                done.set()

    models = [Model(["a", "b"], 1), Model(["a"], 2), Model(["a"], 4)]
    thread = EngineThread(publish=print, on_failure=lambda _: done.set())
    thread.attach("all", SimpleNamespace(all=models, backend=None))
    done.wait()
    thread.stop(timeout=60)
    assert [seconds[model] for model in models] == pytest.approx([300 + 100, 100, 100], abs=5)
