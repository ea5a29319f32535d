"""Putting images into a prompt, as vLLM's multimodal processor does: their tokens, patches, mask and positions."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from latentserve.kernels import masks
from latentserve.kernels.masks import Ints
from latentserve.model.chat.capabilities import ImageTokens
from latentserve.model.chat.chat_format import RenderedChat
from latentserve.model.chat.image_files import ImageError, ImageFile
from latentserve.model.chat.template import Message
from latentserve.model.chat.tokenizer import Tokenizer
from latentserve.model.errors import ModelError
from latentserve.model.spec import ModelSpec
from latentserve.model.vision.processor import ImageLayout, ImagePatches
from latentserve.model.vision.spec import VisionSpec
from latentserve.service.engine.errors import RequestError
from latentserve.service.engine.images.cache import ImageCache, ImageKey
from latentserve.service.engine.request import PromptImage

PROCESSOR_CACHE_BYTES = 256 * 2**20
NO_TOWER = "The model reads only text: it has no vision tower, or --language-model-only left it out."


class ImagePrompter:
    """Turns a rendered chat's images into a request's fields. Any thread may use it."""

    def __init__(self, vision: VisionSpec, spec: ModelSpec, tokenizer: Tokenizer, enable_caching: bool) -> None:
        processor = vision.processor
        token_id = tokenizer.added_tokens.get(processor.image_token, spec.vocab_size)
        if token_id >= spec.vocab_size:
            raise ModelError(
                f"The tokenizer lacks the image token {processor.image_token}. "
                "Give the model's own --tokenizer, or add --language-model-only."
            )
        self.processor = processor
        self.tokens = ImageTokens(processor.placeholder, processor.marker, processor.image_token)
        self.cache = ImageCache[ImagePatches](PROCESSOR_CACHE_BYTES if enable_caching else 0)
        self._token_id = token_id
        self._is_bidirectional = vision.bidirectional is not None
        self._has_position_axes = spec.has_position_axes

    def layout(self, file: ImageFile) -> ImageLayout:
        """Return an image's tokens, from its size alone. Raises `ImageError` for a size that the model cannot take."""
        try:
            return self.processor.layout(*file.size)
        except ValueError as error:
            raise ImageError(f"It has a size that the model cannot take. {error}") from error

    def expand(self, chat: RenderedChat) -> str:
        """Return a chat's text with each placeholder replaced by its image's tokens."""
        first, *rest = chat.text.split(self.tokens.placeholder, len(chat.images))
        return first + "".join(self.layout(file).text + text for file, text in zip(chat.images, rest, strict=True))

    def patches(self, file: ImageFile, key: ImageKey) -> ImagePatches:
        """Decode and resize an image, unless the cache has it. Raises `ImageError` if its file is damaged."""
        patches = self.cache.get(key)
        if patches is None:
            patches = self.processor.patches(file.decode())
            self.cache.put(key, patches, patches.pixels.nbytes)
        return patches

    def request_fields(
        self, token_ids: Sequence[int], images: Sequence[tuple[bytes, ImagePatches]], given: Collection[str]
    ) -> dict[str, Any]:
        """Return the `Request` fields of an expanded prompt: its `images`, and any `mask` and `positions` they need.

        Each of `images` is a file's digest and its patches, in the prompt's order. `given` names the fields that the
        caller has set itself.
        """
        indices = np.flatnonzero(np.asarray(token_ids) == self._token_id)
        ends = np.cumsum([patches.layout.num_embeddings for _, patches in images])
        if len(indices) != ends[-1]:
            problem = f"The prompt has {len(indices)} image tokens, and its images have {ends[-1]}."
            raise RequestError("messages", f"{problem} Its chat template must not write {self.tokens.image_token}.")
        placed = [
            PromptImage(digest, patches, token_indices)
            for (digest, patches), token_indices in zip(images, np.split(indices, ends[:-1]), strict=True)
        ]
        fields: dict[str, Any] = {"images": placed}
        if self._is_bidirectional:
            fields["mask"] = masks.bidirectional(len(token_ids), [(image.start, image.end) for image in placed])
        if self._has_position_axes:
            fields["positions"] = _mrope_positions(len(token_ids), placed)
        for name in sorted(fields.keys() & given):
            raise RequestError(name, f"{name} cannot be given with images, which set their own in this model.")
        return fields


def _mrope_positions(length: int, images: list[PromptImage]) -> Ints:
    """Return [length, 3] positions. An image takes as many positions as its longer side has tokens."""
    positions = np.arange(length).repeat(3).reshape(length, 3)
    for image in images:
        offsets = image.patches.layout.positions()
        positions[image.start : image.end] = positions[image.start, 0] + offsets
        positions[image.end :] -= len(offsets) - (offsets.max() + 1)
    return positions


def open_parts(message: Message) -> Message:
    """Turn the typed parts of a message, as the Python API takes them, into the texts and files that are rendered."""
    content = message.get("content")
    return message | {"content": list(map(_open_part, content))} if isinstance(content, list) else message


def _open_part(part: Any) -> str | ImageFile:
    match part:
        case {"type": "text", "text": str(text)}:
            return text
        case {"type": "image", "image": Image.Image() as image}:
            return ImageFile.from_pillow(image)
        case {"type": "image", "image": bytes(data)}:
            return ImageFile.open(data)
        case {"type": "image", "image": Path() as path}:
            return ImageFile.open(path.read_bytes())
    raise RequestError(
        "messages",
        'A part must be {"type": "text", "text": ...}, or {"type": "image", "image": ...} with a Pillow image, '
        "a file's bytes or a pathlib.Path.",
    )
