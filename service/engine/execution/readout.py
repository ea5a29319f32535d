"""The end of a step: the LM head, the sampler, and copying to the host whatever requests have asked for.

Every row goes through the same batch-invariant kernels, so what is read out has the same bits in any step.
"""

import math
from collections import defaultdict
from collections.abc import Generator, Iterator
from itertools import islice
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from latentserve.kernels.operands import LogProbs
from latentserve.model.decoder import Decoder
from latentserve.service.engine.execution.input_batch import InputBatch, StepInputs
from latentserve.service.engine.execution.plan import OutputRows, StepPlan
from latentserve.service.engine.request import OutputName, Token

Sampled: TypeAlias = list[list[Token]]  # for each of a plan's sequences, the tokens that were sampled or scored
Outputs: TypeAlias = dict[int, dict[OutputName, NDArray]]  # by the index of a sequence in its plan


class RunnerOutput(NamedTuple):
    """What the last pipeline stage gives for a plan (vLLM's `ModelRunnerOutput`). It is all on the host."""

    sampled: Sampled
    outputs: Outputs


class Logits(NamedTuple):
    """The LM head's output for some of a batch's rows."""

    values: Tensor  # [rows, vocabulary]
    logprobs: LogProbs
    x: Tensor  # [rows, C] its input, which is before the final norm

    def first(self, num_rows: int) -> "Logits":
        if num_rows == len(self.values):
            return self
        logprobs = LogProbs(*(tensor[:num_rows] for tensor in self.logprobs))
        return Logits(self.values[:num_rows], logprobs, self.x[:num_rows])


def lm_head(decoder: Decoder, x: Tensor, lora_indices: Tensor | None, buffer: Tensor) -> Logits:
    """Compute the logits and the logprobs of x [rows, C], in `buffer` [2, rows or more, vocabulary]."""
    logits = decoder.logits(x, lora_indices, out=buffer[0, : len(x)])
    return Logits(logits, decoder.backend.log_softmax(logits, out=buffer[1, : len(x)]), x)


class Readout:
    """Reads one step's results, for as many rows at a time as the logits' buffer holds."""

    def __init__(
        self, decoder: Decoder, logits_buffer: Tensor, input_batch: InputBatch, plan: StepPlan, inputs: StepInputs
    ) -> None:
        self._decoder = decoder
        self._logits_buffer = logits_buffer
        self._input_batch = input_batch
        self._plan = plan
        self._inputs = inputs
        self._max_num_rows = input_batch.limits.max_num_logits
        self._tokens: list[Token] = []
        self._ranks = defaultdict[int, list[int]](list)  # by the index of a sequence in the plan
        self._outputs: Outputs = {}

    def read(self, x: Tensor, logits: Logits | None = None) -> RunnerOutput:
        """x [T, C] is the last layer's output. `logits` are those of all its rows, if the step has computed them."""
        for _ in self._read(x, logits):
            pass
        return self._result()

    def read_in_pieces(self, x: Tensor) -> Generator[int, None, RunnerOutput]:
        """Do as `read` does, and yield the number of rows after each piece, so that other steps can run."""
        yield from self._read(x, None)
        return self._result()

    def _read(self, x: Tensor, logits: Logits | None) -> Iterator[int]:
        num_samples = len(self._plan.samples)
        for start in range(0, num_samples, self._max_num_rows):
            samples = range(start, min(start + self._max_num_rows, num_samples))
            self._sample(samples, logits.first(num_samples) if logits else self._logits_for(x, samples))
            yield len(samples)
        for index, rows in self._plan.output_rows.items():
            yield from self._copy_rows(x, rows, self._outputs.setdefault(index, {}))

    def _result(self) -> RunnerOutput:
        for index, ranks in self._ranks.items():
            self._outputs.setdefault(index, {})["prompt_ranks"] = np.array(ranks)
        return RunnerOutput(by_sequence(self._tokens, self._plan), self._outputs)

    def _lora_indices(self, rows: Tensor | slice) -> Tensor | None:
        lora_indices = self._inputs.batch.adapters
        return None if lora_indices is None else lora_indices[rows]

    def _logits_for(self, x: Tensor, samples: range) -> Logits:
        rows = self._inputs.logits_indices[samples.start : samples.stop]
        return lm_head(self._decoder, x[rows], self._lora_indices(rows), self._logits_buffer)

    def _sample(self, samples: range, logits: Logits) -> None:
        """Sample or score these of the plan's samples, each of which has a row of `logits`."""
        sampled = self._decoder.backend.sample(
            logits.values,
            logits.logprobs,
            self._input_batch.sampling_rows,
            self._inputs.samples.part(slice(samples.start, samples.stop)),
            self._inputs.max_num_top_logprobs,
        )
        self._tokens += to_tokens(sampled)
        logprobs = logits.logprobs.values
        for sample, token_ids in self._plan.logprob_token_ids.items():
            if sample in samples:
                chosen = logprobs[sample - samples.start, token_ids].tolist()
                self._tokens[sample] = self._tokens[sample]._replace(top=tuple(zip(token_ids, chosen, strict=True)))
        if ranked := [sample for sample in self._plan.ranked_samples if sample in samples]:
            # A row at a time, as comparing them all at once would take memory that is not in the plan.
            ranks = [(logprobs[sample - samples.start] >= self._tokens[sample].logprob).sum() for sample in ranked]
            for sample, rank in zip(ranked, torch.stack(ranks).tolist(), strict=True):
                self._ranks[self._plan.ranked_samples[sample]].append(rank)

    def _copy_rows(self, x: Tensor, rows: OutputRows, outputs: dict[OutputName, NDArray]) -> Iterator[int]:
        """Add one sequence's hidden states or logits to its `outputs`."""
        for name in rows.names:
            array = outputs[name] = np.empty((rows.end - rows.start, output_width(self._decoder, name)), np.float32)
            for start in range(rows.start, rows.end, self._max_num_rows):
                piece = slice(start, min(start + self._max_num_rows, rows.end))
                values = self._compute(name, x[piece], self._lora_indices(piece))
                torch.from_numpy(array[start - rows.start : piece.stop - rows.start]).copy_(values)
                yield len(values)

    def _compute(self, name: OutputName, x: Tensor, lora_indices: Tensor | None) -> Tensor:
        if name == "hidden_states":
            return self._decoder.final_hidden_states(x)
        # The sampler's own logits will not do, as it adds biases and penalties to them in place.
        return self._decoder.logits(x, lora_indices, out=self._logits_buffer[0, : len(x)])


def output_width(decoder: Decoder, name: OutputName) -> int:
    """Return the number of values in a row of hidden states or of logits."""
    return decoder.spec.hidden_size if name == "hidden_states" else decoder.spec.vocab_size


def by_sequence(tokens: list[Token], plan: StepPlan) -> Sampled:
    remaining = iter(tokens)
    return [list(islice(remaining, count)) for count in plan.num_samples]


def to_tokens(sampled: Tensor) -> list[Token]:
    """Turn the sampler's output, [samples, 1 + top logprobs, 2], into tokens.

    Each pair is a token id and the bits of its fp32 logprob. The chosen token is first. Unused pairs have the id -1.
    """
    on_host = sampled.cpu().numpy()
    ids = on_host[..., 0]
    logprobs = on_host[..., 1].view(np.float32)
    chosen_ids = ids[:, 0].tolist()
    chosen_logprobs = logprobs[:, 0].tolist()
    if on_host.shape[1] == 1:
        return list(map(Token, chosen_ids, chosen_logprobs))
    best_first = np.argsort(np.where(ids < 0, math.nan, -logprobs)[:, 1:], axis=1, kind="stable")
    top_ids = np.take_along_axis(ids[:, 1:], best_first, 1).tolist()
    top_logprobs = np.take_along_axis(logprobs[:, 1:], best_first, 1).tolist()
    counts = (ids[:, 1:] >= 0).sum(axis=1).tolist()
    tops = (
        tuple(zip(row_ids[:count], row_logprobs[:count], strict=True))
        for row_ids, row_logprobs, count in zip(top_ids, top_logprobs, counts, strict=True)
    )
    return list(map(Token, chosen_ids, chosen_logprobs, tops))
