"""The transformers baseline: its `generate` runs the source model in this process, and is timed as a stream is."""

import time
from collections.abc import Sequence
from pathlib import Path

import torch
import transformers

from latentserve.service.bench.client import Stream
from latentserve.service.diagnostics.timing import torch_threads


class Clock:
    """A transformers streamer that notes the time when it is given the prompt, and then each token."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _: object) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


class TransformersPeer:
    """A `Runner` over a transformers model."""

    def __init__(self, model: torch.nn.Module, threads: int) -> None:
        self.model: transformers.PreTrainedModel = model
        self.threads = threads

    @classmethod
    def fastest(cls, folder: Path, threads: int, device: torch.device) -> "TransformersPeer":
        """Load the model in fp32 and in bf16, and keep whichever decodes faster here."""
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        load = transformers.AutoModelForCausalLM.from_pretrained
        peers = [cls(load(folder, dtype=dtype).to(device), threads) for dtype in (torch.float32, torch.bfloat16)]
        return min(peers, key=cls._trial_seconds)

    def _trial_seconds(self) -> float:
        (stream,) = self.run([[1]], 12)
        return stream.arrivals[-1] - stream.arrivals[3]  # the first few steps warm up

    def run(self, prompts: Sequence[list[int]], max_tokens: int) -> list[Stream]:
        clock = Clock()
        ids = torch.tensor(prompts, device=self.model.device)
        with torch_threads(self.threads):
            self.model.generate(
                ids, do_sample=False, min_new_tokens=max_tokens, max_new_tokens=max_tokens, streamer=clock
            )
        return [Stream(clock.times[0], clock.times[1:])] * len(prompts)
