"""Requests that arrive and hang up at random, each of which must get the answer that it gets alone."""

from dataclasses import replace

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from latentserve.service.engine.request import Completion, Sampling
from tests.service.engine.speculation import always_speculating, propose_from
from tests.service.requests import MASKS, RECURRENT_MASKS, alone, bits, image_request, request, whole_texts


def check_random_traffic(plain_engine, new_engine, monkeypatch, examples=30):
    """`new_engine(token budget, pages, sequences)` makes the engine under test, and `plain_engine` is the oracle."""
    texts = []
    propose_from(monkeypatch, texts, error_rate=0.3)

    class Traffic(RuleBasedStateMachine):
        @initialize(budget=st.integers(1, 70), pages=st.integers(6, 20), sequences=st.integers(1, 6))
        def start(self, budget, pages, sequences):
            self.engine = always_speculating(new_engine(budget, pages, sequences))
            self.unfinished = {}
            self.expected = {}

        @rule(
            length=st.sampled_from([1, 15, 16, 17, 32, 33, 48, 60]),
            seed=st.integers(0, 1),
            mask=st.sampled_from(RECURRENT_MASKS if plain_engine.decoder.spec.recurrent else list(MASKS)),
            max_tokens=st.sampled_from([0, 1, 18, 35]),
            sampling=st.sampled_from([Sampling(), Sampling(1.0, seed=1)]),
            prompt_logprobs=st.sampled_from([None, 1, 6]),
            return_hidden_states=st.sampled_from([False, False, True]),
            copies=st.integers(1, 3),
        )
        def arrive(self, copies, **fields):
            self.add(request(**fields), copies)

        @precondition(lambda _: plain_engine.tower)
        @rule(
            parts=st.lists(st.sampled_from([0, 1, "the", "the city"]), min_size=1, max_size=3),
            max_tokens=st.sampled_from([0, 1, 18]),
            sampling=st.sampled_from([Sampling(), Sampling(1.0, seed=1)]),
            prompt_logprobs=st.sampled_from([None, 1]),
            return_hidden_states=st.sampled_from([False, False, True]),
            copies=st.integers(1, 3),
        )
        def arrive_with_images(self, parts, copies, **fields):
            self.add(image_request(plain_engine, *parts, **fields), copies)

        def add(self, asked, copies):
            (expected,) = alone(plain_engine, [asked])
            texts[:] = texts[-20:] + whole_texts([asked], [expected])
            for copy in map(replace, [asked] * copies):
                self.expected[copy] = expected
                self.unfinished[copy] = Completion(copy)
                self.engine.add(copy)

        @rule(index=st.integers(0, 9))
        def hang_up(self, index):
            if index < len(self.unfinished):
                aborted = list(self.unfinished)[index]
                self.engine.remove(aborted)
                del self.unfinished[aborted]

        @rule()
        def reset_prefix_cache(self):
            self.engine.reset_prefix_cache()

        @rule(count=st.integers(1, 20))
        def step(self, count):
            for _ in range(count):
                if not self.unfinished:
                    return
                for event in self.engine.step():
                    self.unfinished[event.request].add(event)
                    if event.finish_reason:
                        assert bits(self.unfinished.pop(event.request)) == self.expected[event.request]

        @invariant()
        def pages_add_up(self):
            self.engine.scheduler.audit()

        def teardown(self):
            if hasattr(self, "engine"):
                self.step(5000)
                assert not self.unfinished
                assert self.engine.scheduler.kv_cache.usage == 0

    run_state_machine_as_test(Traffic, settings=settings(max_examples=examples, stateful_step_count=14))
