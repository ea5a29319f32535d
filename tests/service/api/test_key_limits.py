"""A key's limits, on a clock that the test moves."""

from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from latentserve.service.api.http.errors import ApiError
from latentserve.service.api.http.key_limits import KeyLimits
from latentserve.service.api.http.keys import Caller
from latentserve.service.api.http.usage import TokenCounts, TokenMeter
from latentserve.service.engine.request import Request, Sampling


class FakeJob:
    """What the limits read of a `Job`, which needs an event loop."""

    def __init__(self, caller):
        self.caller = caller
        self.owner = caller.owner
        self.tokens = TokenMeter()
        self.on_end = ExitStack()


@pytest.fixture
def key():
    clock = SimpleNamespace(now=1000.0)
    limits = KeyLimits(lambda: clock.now)

    def start(prompt_tokens, max_tokens, n=1, limit=600, owner="ada"):
        job = FakeJob(Caller(owner, tokens_per_minute=limit))
        requests = [Request([5] * prompt_tokens, max_tokens, Sampling(choice=choice)) for choice in range(n)]
        limits.reserve_sequences(job, requests)
        return job

    def refusal(*arguments, **options):
        with pytest.raises(ApiError) as raised:
            start(*arguments, **options)
        return raised.value.status, raised.value.headers.get("Retry-After")

    return SimpleNamespace(limits=limits, clock=clock, start=start, refusal=refusal)


def finish(job, prompt_tokens, completion_tokens):
    job.tokens.add(TokenCounts(prompt_tokens, completion_tokens))
    job.on_end.close()


def test_a_debt_is_paid_off_in_the_time_that_retry_after_says(key):
    finish(key.start(100, 800), 100, 800)  # 300 over, at 10 a second
    assert key.refusal(1, 1) == (429, "31")
    key.start(1, 1, owner="bob")
    key.clock.now += 29.5
    assert key.refusal(1, 1) == (429, "1")
    key.clock.now += 1
    key.start(1, 1)


def test_a_quiet_hour_saves_up_only_a_minutes_tokens(key):
    finish(key.start(1, 1), 1, 1)
    key.clock.now += 3600
    finish(key.start(300, 300), 300, 300)
    assert key.refusal(1, 1) == (429, "1")


def test_requests_sent_at_once_reserve_what_they_may_use_and_give_back_the_rest(key):
    jobs = [key.start(50, 150) for _ in range(3)]
    assert key.refusal(50, 150) == (429, "1")
    jobs[0].tokens.add(TokenCounts(50, 10))
    assert key.refusal(50, 150) == (429, "1")
    jobs[0].on_end.close()
    key.start(50, 150)
    assert key.refusal(50, 150) == (429, "1")


def test_used_tokens_leave_the_reservation(key):
    key.start(200, 200).tokens.add(TokenCounts(200, 190))
    key.start(100, 100)
    assert key.refusal(1, 1) == (429, "1")


def test_choices_share_their_prompt_and_cannot_pass_the_limit_together(key):
    assert key.refusal(101, 100, n=5) == (400, None)
    key.start(100, 100, n=5)
    assert key.refusal(1, 1) == (429, "1")


def test_chats_that_may_fill_a_long_context_run_side_by_side(key):
    for _ in range(5):
        key.start(4, 131_072, limit=20_000)
    assert key.refusal(4, 131_072, limit=20_000) == (429, "1")


def test_a_revoked_keys_use_is_forgotten_and_no_others(key):
    for owner in ("ada", "bob"):
        finish(key.start(1, 1, owner=owner), 600, 0)
    key.limits.keep_only({"bob"})
    key.start(1, 1, owner="ada")
    assert key.refusal(1, 1, owner="bob") == (429, "1")


def test_a_new_max_concurrent_counts_the_requests_that_are_open_already(key):
    older = FakeJob(Caller("ada"))
    key.limits.admit(older)
    newer = FakeJob(Caller("ada", max_concurrent=1))
    with pytest.raises(ApiError, match="max_concurrent is 1"):
        key.limits.admit(newer)
    older.on_end.close()
    key.limits.admit(newer)
