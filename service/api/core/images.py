"""A request's images: from data URLs to the patches that the engine takes.

Every header is read, and every limit checked, before any image is decoded. An image that cannot be used is a 400,
except in a tool's result, where it becomes a note.
"""

import base64
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from anyio.from_thread import check_cancelled, run_sync

from latentserve.model.chat.image_files import ImageError, ImageFile
from latentserve.model.chat.template import Message
from latentserve.model.vision.processor import ImagePatches
from latentserve.service.api.core.messages import GivenImage, unreadable_note
from latentserve.service.api.core.service import Service
from latentserve.service.api.http.jobs import Job
from latentserve.service.engine.errors import RequestError
from latentserve.service.engine.images.cache import ImageKey
from latentserve.service.engine.images.prompts import NO_TOWER, ImagePrompter
from latentserve.service.engine.validation import check_length

MAX_IMAGES = 100  # in one request, which is also Anthropic's limit
DATA_URL = re.compile(r"data:([^,]{0,256}),", re.IGNORECASE)
SEND_AS_DATA = "Send the file in base64, as a data URL such as data:image/png;base64,... or as a source of type base64."


class LoadedMessages(NamedTuple):
    """Messages whose parts are texts and `ImageFile`s, and the patches of those files."""

    messages: list[Message]
    patches: dict[bytes, ImagePatches]  # by a file's digest


def open_images(service: Service, messages: list[Message], limit: int = MAX_IMAGES) -> list[Message]:
    """Replace each `GivenImage` by an `ImageFile`, or by a note. Only headers are read, which is enough to count."""
    prompter = service.engine.image_prompter
    count = len(_parts_of_type(messages, GivenImage)) + len(_parts_of_type(messages, ImageFile))
    if prompter and count > limit:
        problem = f"The request has {count} images, and the limit is {limit}. Leave out the earlier ones."
        raise RequestError("messages", problem, "context_length_exceeded")

    def open_image(image: GivenImage | ImageFile) -> ImageFile:
        if isinstance(image, ImageFile):
            return image
        check_cancelled()
        if not prompter:
            raise ImageError(NO_TOWER)
        file = ImageFile.open(_read_data_url(image.url))
        prompter.layout(file)
        return file

    return _convert_images(messages, open_image, notes_have_reasons=prompter is not None) if count else messages


async def load_images(service: Service, job: Job, messages: list[Message], cache_salt: str = "") -> LoadedMessages:
    """Open, decode and resize the images of a chat that is to be run. The job is charged for what they take."""
    if not any(isinstance(message.get("content"), list) for message in messages):
        return LoadedMessages(messages, {})
    messages, files = await job.prepare(_open_within_context, service, messages)
    prompter = service.engine.image_prompter
    patches: dict[bytes, ImagePatches] = {}
    errors: dict[bytes, ImageError] = {}
    for digest, file in {file.digest: file for file in files}.items():
        assert prompter
        key = ImageKey(job.owner, cache_salt, digest)
        try:
            # A small file may hold many pixels, so the lane goes by those.
            patches[digest] = prompter.cache.get(key) or await job.run(
                job.tracker.input_lanes, file.decode_bytes, _decode, job, prompter, file, key
            )
        except ImageError as error:
            errors[digest] = error
        else:
            job.charge(patches[digest].pixels.nbytes)

    def checked(file: ImageFile) -> ImageFile:
        if file.digest in errors:
            raise errors[file.digest]
        return file

    return LoadedMessages(_convert_images(messages, checked) if errors else messages, patches)


def _open_within_context(service: Service, messages: list[Message]) -> tuple[list[Message], list[ImageFile]]:
    """Open the images, and refuse them if their tokens alone are more than the context holds."""
    engine = service.engine
    messages = open_images(service, messages)
    files = _parts_of_type(messages, ImageFile)
    if files and engine.image_prompter:
        num_tokens = sum(engine.image_prompter.layout(file).num_embeddings for file in files)
        check_length(num_tokens, engine.max_model_len, "messages", at_least=True)
    return messages, files


def _decode(job: Job, prompter: ImagePrompter, file: ImageFile, key: ImageKey) -> ImagePatches:
    """Decode and resize on a lane's thread. The pixels are charged only from now, as a queued image has none."""
    run_sync(job.charge, file.decode_bytes)
    try:
        check_cancelled()  # the charge may have cancelled this job
        return prompter.patches(file, key)
    finally:
        run_sync(job.refund, file.decode_bytes)


def _read_data_url(url: str) -> bytes:
    match = DATA_URL.match(url)
    if not url:
        raise ImageError(f"It has no data, and the server stores no files. {SEND_AS_DATA}")
    if not match:
        raise ImageError(f"It is not a data URL, and the server fetches no URL and opens no path. {SEND_AS_DATA}")
    if not match[1].lower().endswith(";base64"):
        raise ImageError(f"It is a data URL that is not in base64. {SEND_AS_DATA}")
    try:
        # The base64 command breaks its output into lines.
        return base64.b64decode(url[match.end() :].encode().translate(None, b" \t\r\n"), validate=True)
    except ValueError as error:
        raise ImageError(f"It is not valid base64: {error}.") from error


def _parts_of_type(messages: list[Message], part_type: type) -> list[Any]:
    contents = (message["content"] for message in messages if isinstance(message.get("content"), list))
    return [part for content in contents for part in content if isinstance(part, part_type)]


def _convert_images(
    messages: list[Message], convert: Callable[[Any], ImageFile], *, notes_have_reasons: bool = True
) -> list[Message]:
    """Convert each part that is not text. An `ImageError` refuses the request or, in a tool's result, leaves a note."""
    number = 0

    def converted(part: Any, role: str) -> str | ImageFile:
        nonlocal number
        if isinstance(part, str):
            return part
        number += 1
        try:
            return convert(part)
        except ImageError as error:
            if role == "tool":
                return unreadable_note("an image", str(error) if notes_have_reasons else "")
            raise RequestError("messages", f"Image {number} cannot be used. {error}", "invalid_image") from error

    return [
        message | {"content": [converted(part, message["role"]) for part in message["content"]]}
        if isinstance(message.get("content"), list)
        else message
        for message in messages
    ]
