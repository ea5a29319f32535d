"""Requests that arrive and hang up at random, each of which must get the answer that it gets alone."""

from dataclasses import replace

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

from latentserve.service.engine.request import Completion, Sampling
from tests.service.requests import MASKS, RECURRENT_MASKS, alone, bits, request
from tests.service.test_speculation import eager, guess_from


def check_random_traffic(solitary, new_engine, monkeypatch, examples=30):
    texts = []
    guess_from(monkeypatch, texts, wrong=0.3)

    class Traffic(RuleBasedStateMachine):
        @initialize(budget=st.integers(1, 70), pages=st.integers(6, 20), sequences=st.integers(1, 6))
        def start(self, budget, pages, sequences):
            self.engine, self.open, self.expected = eager(new_engine(budget, pages, sequences)), {}, {}

        @rule(
            length=st.sampled_from([1, 15, 16, 17, 32, 33, 48, 60]),
            seed=st.integers(0, 1),
            mask=st.sampled_from(RECURRENT_MASKS if solitary.planner.recurrent else list(MASKS)),
            max_tokens=st.sampled_from([0, 1, 18, 35]),
            sampling=st.sampled_from([Sampling(), Sampling(1.0, seed=1)]),
            prompt_logprobs=st.sampled_from([None, 1, 6]),
            copies=st.integers(1, 3),
        )
        def arrive(self, copies, **fields):
            (expected,) = alone(solitary, [asked := request(**fields)])
            texts[:] = [*texts[-20:], [*asked.prompt, *(token.id for token in expected[0])]]
            for copy in map(replace, [asked] * copies):
                self.expected[copy] = expected
                self.engine.add(copy)
                self.open[copy] = Completion(copy)

        @rule(which=st.integers(0, 9))
        def hang_up(self, which):
            for gone in list(self.open)[which : which + 1]:
                self.engine.remove(gone)
                del self.open[gone]

        @rule(count=st.integers(1, 20))
        def step(self, count):
            for _ in range(count):
                for event in self.engine.step() if self.open else []:
                    self.open[event.request].add(event)
                    if event.finish_reason:
                        assert bits(self.open.pop(event.request)) == self.expected[event.request]

        @invariant()
        def pages_add_up(self):
            self.engine.scheduler.audit()

        def teardown(self):
            if hasattr(self, "engine"):
                self.step(5000)
                assert (self.open, self.engine.scheduler.kv_cache.usage) == ({}, 0)

    run_state_machine_as_test(Traffic, settings=settings(max_examples=examples, stateful_step_count=14))
