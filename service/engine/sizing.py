"""How large a step can be, and how much memory that leaves for the cache."""

from latentserve.kernels.triton.policy import SCRATCH_BYTES
from latentserve.model.config import ModelConfig
from latentserve.model.decoder import Decoder
from latentserve.model.fields import ModelError
from latentserve.service.engine.machine import free_memory
from latentserve.service.engine.options import EngineOptions
from latentserve.service.engine.step_inputs import Limits, StepInputs
from latentserve.service.engine.updating import update_bytes
from latentserve.service.engine.validation import MAX_CUT_DISTANCE

PAGE_SIZE = 16
CPU_CACHE_TOKENS = 65_536
GPU_SHARE = 0.8
LEAST_ROWS = 64


def step_limits(decoder: Decoder, options: EngineOptions, context: int) -> Limits:
    sequences, bucket = min(options.max_num_seqs, options.max_num_batched_tokens), decoder.backend.bucket
    rows = bucket(max(LEAST_ROWS, sequences))
    # Tokens that a mask ties together are sampled from together, whatever the budget.
    tokens = max(rows, options.max_num_batched_tokens + min(MAX_CUT_DISTANCE, context))
    return Limits(sequences, tokens, context, rows, PAGE_SIZE)


def step_bytes(config: ModelConfig, limits: Limits) -> int:
    """A bound on the buffers of the largest step on a GPU, all taken as fp32."""
    heads, rank, nope_width, rope_width, value_width, _ = config.shape
    attention = heads * (3 * rank + nope_width + 2 * rope_width + value_width) + 2 * config.shape.row_width
    feed_forward = config.intermediate_size
    if experts := config.experts:
        mixture = experts.top_k * (experts.width + config.hidden_size) + experts.shared * experts.width
        feed_forward = max(feed_forward, mixture)
    per_token = 5 * config.hidden_size + max(attention, feed_forward)
    logits = 3 * limits.rows * config.vocab_size  # with their logprobs, and the penalties' tallies
    return 4 * (limits.tokens * per_token + logits) + 3 * SCRATCH_BYTES


def default_cache_tokens(decoder: Decoder, options: EngineOptions, draft: Decoder | None = None) -> int:
    backend, config = decoder.backend, decoder.config
    each = decoder.cache_bytes_per_token + (draft.cache_bytes_per_token if draft else 0)
    free = free_memory(backend.device) - update_bytes(config, backend) * options.enable_weight_updates
    if backend.device.type == "cpu":
        tokens = min(CPU_CACHE_TOKENS, free // 4 // each)
    else:
        limits = step_limits(decoder, options, options.max_model_len or config.max_positions)
        for own in (config, draft.config) if draft else (config,):
            free -= step_bytes(own, limits) + StepInputs.bytes_for(backend, own, limits)
        tokens = int(GPU_SHARE * free) // each
    if tokens < PAGE_SIZE:
        advice = "Give it more memory, lower --max-num-seqs or --max-model-len, or use a smaller model."
        kept = ", and a second set for --enable-weight-updates," * options.enable_weight_updates
        raise ModelError(f"The weights{kept} leave no memory for the cache. {advice}")
    return tokens // PAGE_SIZE * PAGE_SIZE
