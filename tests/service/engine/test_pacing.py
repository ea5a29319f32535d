"""Chunked prefill beside running streams, on a made-up machine: 10 ms a step, and 0.5 ms for each unit of work."""

import pytest

from latentserve.model.families.registry import read_model_spec
from latentserve.service.engine.kv_cache.groups import FullAttentionGroup
from latentserve.service.engine.kv_cache.manager import KVCacheManager
from latentserve.service.engine.pacing import PrefillPacer
from latentserve.service.engine.request import Request, Token
from latentserve.service.engine.scheduler import Scheduler
from latentserve.service.engine.sequence import Sequence

DECODE_MS = 10.5  # of a step with one token


class Machine:
    def __init__(self, spec):
        self.scheduler = Scheduler(KVCacheManager(FullAttentionGroup(1000, 16)), 512, 64)
        self.pacer = PrefillPacer(spec, chunk_unit=6)
        self.pacer.work_per_key = 1 / 1000
        self.scheduled = {}  # in the last step

    def add(self, length):
        """Queue a prompt that shares no prefix with the others."""
        sequence = Sequence(Request([len(self.scheduler.waiting) + length] * length))
        self.scheduler.add(sequence)
        return sequence

    def step(self, hiccup_ms=0):
        """Return the step's time in milliseconds. The pacer sees it lengthened by `hiccup_ms`."""
        scheduled = self.scheduled = self.scheduler.schedule(self.pacer.prefill_limit)
        work = sum(count * (1 + sequence.num_computed_tokens / 1000) for sequence, count in scheduled.items())
        milliseconds = 10 + 0.5 * work
        self.pacer.observe(scheduled, (milliseconds + hiccup_ms) / 1000)
        sampling = [sequence for sequence, count in scheduled.items() if count == sequence.num_uncomputed_tokens]
        self.scheduler.update(scheduled, {sequence: [Token(0, 0)] for sequence in sampling})
        return milliseconds

    def steps(self, count):
        return [self.step() for _ in range(count)]


@pytest.fixture
def machine(checkpoint):
    return Machine(read_model_spec(checkpoint("dense")))


def test_a_prompt_alone_takes_the_whole_budget(machine):
    long = machine.add(1500)
    machine.step()
    assert machine.scheduled == {long: 512}


@pytest.mark.parametrize(("num_streams", "usual_ms"), [(1, 10.5), (20, 20.5)])
def test_streams_wait_a_few_times_their_usual_gap_at_any_depth(machine, num_streams, usual_ms):
    for _ in range(num_streams):
        machine.add(4)
    machine.steps(5)
    long = machine.add(3000)
    gaps = []
    while long.num_uncomputed_tokens > 1:
        gaps.append(machine.step(hiccup_ms=200 if len(gaps) % 10 == 9 else 0))
    assert min(gaps[10:-1]) > 1.5 * usual_ms
    assert max(gaps) < 2.5 * usual_ms


def test_several_prompts_get_longer_steps_than_one(machine):
    machine.add(4)
    machine.steps(5)
    machine.add(900)
    machine.add(1000)
    assert all(2.5 * DECODE_MS < gap < 3.5 * DECODE_MS for gap in machine.steps(15)[5:])


def test_a_new_server_learns_its_pace_in_a_burst(machine):
    for length in (4, 2000, 2000):
        machine.add(length)
    assert 2.5 * DECODE_MS < machine.steps(12)[-1] < 3.5 * DECODE_MS


def test_the_flag_stays_the_ceiling(machine):
    machine.scheduler.max_num_batched_tokens = 10
    stream = machine.add(4)
    machine.steps(2)
    long = machine.add(1500)
    machine.steps(9)
    assert machine.scheduled == {stream: 1, long: 9}
