"""Running the vision tower between the engine's steps, with vLLM's encoder cache of what it has made.

The tower encodes one image at a time, in pieces, so streams go on beside it. It keeps only one step's worth of tokens
ahead of each sequence's prefill. So the embeddings that are held do not grow with a prompt's length, and an image that
lies within a prefix hit is never encoded.
"""

import time
from collections.abc import Generator
from typing import NamedTuple

import torch
from torch import Tensor

from latentserve.kernels.backend import Backend
from latentserve.model.vision.tower import VisionTower
from latentserve.service.engine.fairness import FairQueue
from latentserve.service.engine.images.cache import ImageCache, ImageKey
from latentserve.service.engine.request import PromptImage
from latentserve.service.engine.sequence import Sequence

ENCODER_CACHE_BYTES = 256 * 2**20


class _Encoding(NamedTuple):
    """The image that is in the tower."""

    key: ImageKey
    pieces: Generator[float, None, Tensor]


class _Demand(NamedTuple):
    """An image that has no embeddings yet, and the sequences that wait for it."""

    image: PromptImage
    sequences: list[Sequence]


class ImageEncoder:
    """Gives running sequences the embeddings of the images that their next chunks reach."""

    def __init__(self, tower: VisionTower, backend: Backend, max_num_batched_tokens: int, enable_caching: bool) -> None:
        self.tower = tower
        self.backend = backend
        self.max_num_batched_tokens = max_num_batched_tokens
        self.cache = ImageCache[Tensor](ENCODER_CACHE_BYTES if enable_caching else 0)
        self.num_encoded = 0  # images that have gone through the tower
        self._encoding: _Encoding | None = None
        self._owner_queue = FairQueue[str]()  # in the embeddings of their images

    def advance(self, running: list[Sequence], seconds: float) -> list[Sequence]:
        """Run the tower for about `seconds`, and for at least one piece, if any sequence waits for an image.

        Returns the sequences whose image found no memory.
        """
        self.drop_unwanted(running)
        demands = self._demands(running)
        if not demands:
            return []
        if self._encoding is None:
            key = self._take_turn(demands)
            self._encoding = _Encoding(key, self.tower.encode(demands[key].image.patches))

        key, pieces = self._encoding
        try:
            embeddings = self._run(pieces, seconds)
        except (MemoryError, torch.OutOfMemoryError):
            self._encoding = None
            return demands[key].sequences
        if embeddings is not None:
            self._encoding = None
            self.num_encoded += 1
            self.cache.put(key, embeddings, embeddings.nbytes)
            for sequence in demands[key].sequences:
                sequence.image_embeddings[key.digest] = embeddings
                sequence.num_encoded_images += 1
        return []

    def drop_unwanted(self, running: list[Sequence]) -> None:
        """Free the image that is in the tower, if all that waited for it have been aborted or preempted."""
        if self._encoding and self._encoding.key not in self._demands(running):
            self._encoding = None

    def embeddings_of(self, key: ImageKey, image: PromptImage) -> Generator[None, None, Tensor]:
        """Return an image's embeddings for a diagnostic. Unless they are cached, this yields after each piece."""
        embeddings = self.cache.get(key)
        pieces = self.tower.encode(image.patches)
        while embeddings is None:
            yield
            embeddings = self._run(pieces, seconds=0)
        self.cache.put(key, embeddings, embeddings.nbytes)
        return embeddings

    def _take_turn(self, demands: dict[ImageKey, _Demand]) -> ImageKey:
        """Return the image to encode next, which is one of the least served owner's.

        Within a priority, the sequence that has had the fewest goes first, so one image does not wait for another
        request's many.
        """

        def rank(key: ImageKey) -> tuple[int, int]:
            return min((sequence.request.priority, sequence.num_encoded_images) for sequence in demands[key].sequences)

        owners = dict.fromkeys(key.owner for key in demands)
        owner = self._owner_queue.least_served(owners)
        key = min((key for key in demands if key.owner == owner), key=rank)
        self._owner_queue.charge(owner, len(demands[key].image.token_indices), backlogged=owners)
        return key

    def _demands(self, running: list[Sequence]) -> dict[ImageKey, _Demand]:
        """Drop the embeddings that sequences have passed, give them the cached ones, and return what they lack."""
        demands: dict[ImageKey, _Demand] = {}
        for sequence in running:
            request = sequence.request
            if not request.images:
                continue
            held = sequence.image_embeddings
            sequence.image_embeddings = {}
            for digest, image in {
                image.digest: image for image in sequence.upcoming_images(self.max_num_batched_tokens)
            }.items():
                key = ImageKey(request.owner, request.cache_salt, digest)
                embeddings = held[digest] if digest in held else self.cache.get(key)
                if embeddings is None:
                    demands.setdefault(key, _Demand(image, [])).sequences.append(sequence)
                else:
                    sequence.image_embeddings[digest] = embeddings
        return demands

    def _run(self, pieces: Generator[float, None, Tensor], seconds: float) -> Tensor | None:
        """Run pieces until the time is up. Returns the embeddings after the last piece, and None before."""
        deadline = time.perf_counter() + seconds
        try:
            while True:
                next(pieces)
                self.backend.synchronize()
                if time.perf_counter() >= deadline:
                    return None
        except StopIteration as finished:
            return finished.value
