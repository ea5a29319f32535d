"""Driving a scheduler with pages of 4 tokens and no model."""

from latentserve.service.engine.kv_cache.groups import FullAttentionGroup
from latentserve.service.engine.kv_cache.manager import KVCacheManager
from latentserve.service.engine.request import Request, Token
from latentserve.service.engine.scheduler import Scheduler
from latentserve.service.engine.sequence import Sequence


def new_scheduler(pages=100, budget=8, max_num_seqs=8):
    return Scheduler(KVCacheManager(FullAttentionGroup(pages, page_size=4)), budget, max_num_seqs)


def add(scheduler, prompt, **fields):
    sequence = Sequence(Request(prompt, **fields))
    scheduler.add(sequence)
    return sequence


def step(scheduler):
    """Compute whatever is scheduled, sampling token 0 each time. Returns each sequence's number of tokens."""
    scheduled = scheduler.schedule() | scheduler.layerwise_prefills
    sampling = [sequence for sequence, count in scheduled.items() if count == sequence.num_uncomputed_tokens]
    scheduler.update(scheduled, {sequence: [Token(0, 0.0)] for sequence in sampling})
    scheduler.audit()
    return scheduled
