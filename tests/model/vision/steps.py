"""Running a prompt with images through a tower and a decoder, as an engine would."""

import math
from itertools import accumulate

import numpy as np
import torch

from latentserve.kernels.batch import Batch, Chunk
from latentserve.kernels.masks import Mask
from latentserve.model.chat.tokenizer import Tokenizer
from latentserve.model.layers.embedding import ImageEmbeddings
from latentserve.model.vision.load import find_tower
from latentserve.model.vision.tower import VisionTower
from tests.model.steps import PAGE_SIZE, load_decoder


def load_tower(folder, backend):
    files = find_tower(str(folder), None, folder)
    return VisionTower.load(files.spec, files.open(), backend)


def encode(tower, image, chunk_size=None):
    pieces = tower.encode(tower.spec.processor.patches(image), chunk_size)
    try:
        while True:
            next(pieces)
    except StopIteration as finished:
        return finished.value


def image_logprobs(folder, tower, text, images):
    """Return the token ids of a text whose placeholders stand for these pictures, and their logprobs."""
    backend = tower.backend
    decoder = load_decoder(folder, backend)
    processor = tower.spec.processor
    layouts = [processor.layout(*image.size) for image in images]
    first, *rest = text.split(processor.placeholder)
    tokenizer = Tokenizer.load(folder)
    ids = tokenizer.encode(first + "".join(layout.text + after for layout, after in zip(layouts, rest, strict=True)))
    (image_token_id,) = tokenizer.encode(processor.image_token, add_special_tokens=False)
    rows = np.flatnonzero(np.array(ids) == image_token_id)

    indices = np.arange(len(ids))
    positions = indices[:, None].repeat(3, axis=1)
    starts = indices.copy()
    for layout, end in zip(layouts, accumulate(layout.num_embeddings for layout in layouts), strict=True):
        span = rows[end - layout.num_embeddings : end]
        if tower.spec.bidirectional:
            starts[span] = span[0]
        if decoder.spec.has_position_axes:
            positions[span] = positions[span[0]] + layout.positions()
            positions[span[-1] + 1 :] -= len(span) - layout.positions().max() - 1

    num_pages = math.ceil(len(ids) / PAGE_SIZE)
    mask = Mask(starts, np.full(len(ids), len(ids))) if tower.spec.bidirectional else Mask()
    chunk = Chunk(len(ids), len(ids), range(num_pages), mask, positions)
    batch = Batch.build(backend, [chunk], PAGE_SIZE, decoder.spec.windows)
    if tower.spec.bidirectional == "window layers":
        batch.visible_rows[None][:, 1] = torch.from_numpy(indices)

    values = torch.cat([encode(tower, image) for image in images])
    embeddings = ImageEmbeddings(torch.from_numpy(rows).to(backend.device), values, tower.spec.pad_token_id)
    token_ids = torch.tensor(ids, dtype=torch.int32, device=backend.device)
    hidden = decoder.embed(backend, token_ids, embeddings)
    x = decoder.forward(token_ids, batch, decoder.new_cache(num_pages, PAGE_SIZE), hidden).x
    return ids, backend.log_softmax(decoder.logits(x)).values.cpu()
