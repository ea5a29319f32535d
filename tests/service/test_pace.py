"""Prompt chunks beside running streams, on a made-up machine: 10 ms a step, and 0.5 ms for each unit of work."""

import pytest

from latentserve.model.families.registry import read_model_spec
from latentserve.service.engine.kv_cache.groups import FullAttentionGroup
from latentserve.service.engine.kv_cache.manager import KVCacheManager
from latentserve.service.engine.pacing import PrefillPacer
from latentserve.service.engine.request import Request, Token
from latentserve.service.engine.scheduler import Scheduler
from latentserve.service.engine.sequence import Sequence


@pytest.fixture
def machine(checkpoint):
    class Machine:
        def __init__(self):
            self.scheduler, self.pace = (
                Scheduler(KVCacheManager(FullAttentionGroup(1000, 16)), 512, 64),
                PrefillPacer(read_model_spec(checkpoint("dense")), 6),
            )
            self.pace.work_per_key = 1 / 1000

        def add(self, length):
            self.scheduler.add(sequence := Sequence(Request([len(self.scheduler.waiting) + length] * length)))
            return sequence

        def step(self, hiccup=0):
            plan = self.scheduler.schedule(self.pace.prefill_limit)
            ms = 10 + 0.5 * sum(count * (1 + one.num_computed_tokens / 1000) for one, count in plan.items())
            self.pace.observe(plan, (ms + hiccup) / 1000)
            self.scheduler.update(
                plan, {one: [Token(0, 0)] for one, count in plan.items() if count == one.num_uncomputed_tokens}
            )
            return plan, ms

    return Machine()


def test_a_prompt_alone_takes_the_whole_budget(machine):
    long = machine.add(1500)
    assert machine.step()[0] == {long: 512}


@pytest.mark.parametrize(("streams", "usual"), [(1, 10.5), (20, 20.5)])
def test_streams_wait_a_few_times_their_usual_gap_at_any_depth(machine, streams, usual):
    for _ in range(streams):
        machine.add(4)
    for _ in range(5):
        machine.step()
    long, gaps = machine.add(3000), []
    while long.num_uncomputed_tokens > 1:
        gaps.append(machine.step(hiccup=200 * (len(gaps) % 10 == 9))[1])
    assert 1.5 * usual < min(gaps[10:-1]) and max(gaps) < 2.5 * usual


def test_several_prompts_get_longer_steps_than_one(machine):
    machine.add(4)
    for _ in range(5):
        machine.step()
    machine.add(900), machine.add(1000)
    gaps = [machine.step()[1] for _ in range(15)][5:]
    assert min(gaps) > 2.5 * 10.5 and max(gaps) < 3.5 * 10.5


def test_a_new_server_learns_its_pace_in_a_burst(machine):
    machine.add(4), machine.add(2000), machine.add(2000)
    assert 2.5 * 10.5 < [machine.step()[1] for _ in range(12)][-1] < 3.5 * 10.5


def test_the_flag_stays_the_ceiling(machine):
    machine.scheduler.max_num_batched_tokens = 10
    stream = machine.add(4)
    machine.step(), machine.step()
    long = machine.add(1500)
    assert [machine.step()[0] for _ in range(9)][-1] == {stream: 1, long: 9}
