"""A key's limits: `max_concurrent` and `tokens_per_minute`."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Sequence

from latentserve.service.api.http.errors import ApiError
from latentserve.service.api.http.jobs import Job
from latentserve.service.api.http.keys import Caller
from latentserve.service.api.http.usage import TokenCounts
from latentserve.service.engine.request import Request

# The most tokens that are reserved for one answer. A chat's `max_tokens` is often the whole context, and reserving that
# would let a key run only one chat at a time.
MAX_RESERVED_ANSWER = 4096


class TokenBucket:
    """One key's use of tokens, as a leaky bucket that drains by the limit in a minute. It may overflow, as a debt."""

    def __init__(self) -> None:
        self.used = 0.0
        self.reserved: dict[Job, int] = {}  # what each open request may still use
        self._drained_at = 0.0

    def drain(self, tokens_per_minute: int, now: float) -> None:
        self.used = max(0.0, self.used - (now - self._drained_at) * tokens_per_minute / 60)
        self._drained_at = now


class KeyLimits:
    """Holds each key to its limits. Use is tracked by owner, so it outlasts a reload and a change of name."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._num_open = Counter[str]()
        self._buckets = defaultdict[str, TokenBucket](TokenBucket)

    def admit(self, job: Job) -> None:
        """Count a request against its key's `max_concurrent` until it ends, or raise a 429."""
        limit = job.caller.max_concurrent
        if limit is not None and self._num_open[job.owner] >= limit:
            message = f"This key's max_concurrent is {limit}, and that many requests are open. Wait for one to end."
            raise ApiError(429, message, code="too_many_open_requests")
        self._num_open[job.owner] += 1  # even with no limit, as a reload may set one
        job.on_end.callback(self._release, job.owner)

    def _release(self, owner: str) -> None:
        self._num_open[owner] -= 1
        if not self._num_open[owner]:
            del self._num_open[owner]

    def keep_only(self, owners: Container[str]) -> None:
        """Forget the tokens that all other owners have used, as their keys have been revoked."""
        for owner in list(self._buckets):
            if owner not in owners:
                del self._buckets[owner]

    def check_tokens_left(self, caller: Caller) -> None:
        """Raise a 429 if a key has used or reserved all its tokens."""
        limit = caller.tokens_per_minute
        if limit is None:
            return
        bucket = self._buckets[caller.owner]
        bucket.drain(limit, self._clock())
        if bucket.used + sum(bucket.reserved.values()) >= limit:
            raise _tokens_error(limit, bucket)

    def reserve_sequences(self, job: Job, requests: Sequence[Request]) -> None:
        """Reserve the tokens of a request's prompts and answers. As in `usage`, a prompt's choices share its tokens."""
        prompt_tokens = sum(len(request.prompt) for request in requests if request.sampling.choice == 0)
        answer_tokens = sum(min(request.max_tokens, MAX_RESERVED_ANSWER) for request in requests)
        self.reserve(job, prompt_tokens + answer_tokens, can_be_split=len(requests) > 1)

    def reserve(self, job: Job, num_tokens: int, *, can_be_split: bool) -> None:
        """Let a request start if its key has tokens left, and count what it then uses. Otherwise raise a 429.

        Its `num_tokens` count until it has used them or ended, so requests that are sent at once cannot all start.
        """
        limit = job.caller.tokens_per_minute
        if limit is None:
            return
        if can_be_split and num_tokens > limit:
            problem = f"The request may take {num_tokens} tokens, and this key's tokens_per_minute is {limit}."
            advice = "Send fewer inputs or choices in one request, or lower max_tokens."
            raise ApiError(400, f"{problem} {advice}", code="request_over_token_limit")
        self.check_tokens_left(job.caller)
        bucket = self._buckets[job.owner]

        def count(counts: TokenCounts) -> None:
            used = counts.prompt_tokens + counts.completion_tokens
            bucket.drain(limit, self._clock())
            bucket.used += used
            bucket.reserved[job] = max(0, bucket.reserved[job] - used)

        bucket.reserved[job] = num_tokens
        job.tokens.listeners.append(count)
        job.on_end.callback(bucket.reserved.pop, job)


def _tokens_error(limit: int, bucket: TokenBucket) -> ApiError:
    """Return a 429 that says when the debt will have drained. Reservations add no wait, as they may end any time."""
    seconds = math.floor(max(0.0, bucket.used - limit) * 60 / limit) + 1
    cause = "it has used them" if bucket.used >= limit else "its open requests may use what is left"
    message = f"This key's tokens_per_minute is {limit}, and {cause}. Try again in {seconds} s."
    error = ApiError(429, message, code="tokens_per_minute")
    error.headers["Retry-After"] = str(seconds)
    return error
