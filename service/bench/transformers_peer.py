"""transformers' `generate` on the source model, in this process, timed as a stream is."""

import time
from collections.abc import Sequence
from pathlib import Path

import torch
import transformers

from latentserve.service.bench.client import Stream
from latentserve.service.diagnostics.timing import torch_threads


class Clock:
    """A streamer. It is given the prompt, and then each token."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _: object) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


class TransformersPeer:
    def __init__(self, model: torch.nn.Module, threads: int) -> None:
        self.model: transformers.PreTrainedModel = model
        self.threads = threads

    @classmethod
    def fastest(cls, folder: Path, threads: int, device: torch.device) -> "TransformersPeer":
        """In fp32 or bf16, whichever decodes faster here."""
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        load = transformers.AutoModelForCausalLM.from_pretrained
        peers = [cls(load(folder, dtype=dtype).to(device), threads) for dtype in (torch.float32, torch.bfloat16)]
        trials = [peer.run([[1]], 12)[0].arrivals for peer in peers]
        return min(zip(trials, peers, strict=True), key=lambda trial: trial[0][-1] - trial[0][3])[1]

    def run(self, prompts: Sequence[list[int]], max_tokens: int) -> list[Stream]:
        clock, ids = Clock(), torch.tensor(prompts, device=self.model.device)
        with torch_threads(self.threads):
            self.model.generate(
                ids, do_sample=False, min_new_tokens=max_tokens, max_new_tokens=max_tokens, streamer=clock
            )
        return [Stream(clock.times[0], clock.times[1:])] * len(prompts)
