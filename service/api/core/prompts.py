"""From a body's fields to the engine's `Request`: the chat template, the tokenizer, and the checks on length.

This is too slow for the event loop, so routes call it through `Job.prepare`.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from anyio.from_thread import check_cancelled

from latentserve.model.chat.chat_format import RenderedChat
from latentserve.model.chat.fim import FimFormat
from latentserve.model.chat.template import ChatError, Message, TooCostly
from latentserve.model.chat.tokenizer import Tokenizer
from latentserve.model.vision.processor import ImagePatches
from latentserve.service.api.core.fields import GenerationFields, PromptFields
from latentserve.service.api.core.images import LoadedMessages, load_images
from latentserve.service.api.core.masks import AttentionFields, build_mask
from latentserve.service.api.core.service import Service
from latentserve.service.api.core.structured_outputs import grammar_source
from latentserve.service.api.http.jobs import Job
from latentserve.service.engine.errors import RequestError
from latentserve.service.engine.request import Request
from latentserve.service.engine.validation import check_length

PREFIX_SLACK = 64  # tokens. Cutting a text short changes only the last few of its tokens.
MAX_TEXT_BYTES = 2**20  # of UTF-8. Tokenizing takes up to 300 bytes of memory for each.
MAX_BYTES_PER_TOKEN = 16  # a prompt may exceed MAX_TEXT_BYTES, up to so many bytes for each token of the context
MAX_HISTORY = 16_384  # messages, tool calls and results together


class Prompt(NamedTuple):
    """A prompt's tokens, with the digest and the patches of each of its images."""

    token_ids: list[int]
    images: Sequence[tuple[bytes, ImagePatches]] = ()


def _max_prompt_bytes(service: Service) -> int:
    return max(MAX_TEXT_BYTES, MAX_BYTES_PER_TOKEN * service.engine.max_model_len)


def tokenize_within_context(service: Service, text: str, field: str, tokenize: Callable[[str], list[int]]) -> list[int]:
    """Tokenize a text that must fit the context. Growing prefixes go first, so a huge text is refused cheaply."""
    context = service.engine.max_model_len
    data = text.encode()
    max_bytes = _max_prompt_bytes(service)
    if len(data) > max_bytes:
        problem = f"The prompt has {len(data)} bytes, and the limit for a context of {context} tokens is {max_bytes}."
        raise RequestError(field, f"{problem} Shorten the prompt.", "context_length_exceeded")
    prefix_bytes = 8 * (context + PREFIX_SLACK)
    while prefix_bytes < len(data):
        check_cancelled()
        min_tokens = len(tokenize(data[:prefix_bytes].decode(errors="ignore"))) - PREFIX_SLACK
        if min_tokens > context:
            check_length(min_tokens, context, field, at_least=True)
        prefix_bytes *= 4
    check_cancelled()
    ids = tokenize(text)
    check_length(len(ids), context, field)
    return ids


def tokenize_prompt(service: Service, prompt: str | list[int], add_special_tokens: bool = True) -> list[int]:
    if not isinstance(prompt, str):
        return prompt
    tokenize = partial(service.tokenizer("prompt").encode, add_special_tokens=add_special_tokens)
    return tokenize_within_context(service, prompt, "prompt", tokenize)


def tokenize_chat(service: Service, chat: RenderedChat, patches: Mapping[bytes, ImagePatches]) -> Prompt:
    encode = service.chat_format("messages").quoting.encode
    token_ids = tokenize_within_context(service, chat.text, "messages", encode)
    return Prompt(token_ids, [(file.digest, patches[file.digest]) for file in chat.images])


def fim_format(service: Service, field: str) -> FimFormat:
    """Return the model's format for filling in the middle. If it has none, the error blames `field`."""
    if fim := service.chat_format(field).fim:
        return fim
    problem = f"{field} needs a model with tokens for filling in the middle, and this one has none."
    raise RequestError(field, f"{problem} Granite, StarCoder, Qwen and DeepSeek have them.")


def count_chat_tokens(service: Service, rendered: str) -> int:
    """Count a rendered chat's tokens, even if they would not fit the context."""
    check_text_size(rendered, "messages")
    return len(service.chat_format("messages").quoting.encode(rendered))


def check_text_size(text: str, field: str) -> None:
    """Limit a text that is to be tokenized whole, whatever the context's length."""
    size = len(text.encode())
    if size > MAX_TEXT_BYTES:
        problem = f"{field} has {size} bytes of UTF-8, and the limit is {MAX_TEXT_BYTES}."
        raise RequestError(field, f"{problem} Send it in parts.")


def token_text(tokenizer: Tokenizer | None, token_id: int, starts_text: bool = False) -> str:
    """Return a token's text for logprobs. Part of a character is spelled as OpenAI does, `bytes:\\xe2\\x80`.

    Some tokenizers drop the leading space of a token that `starts_text`.
    """
    if not tokenizer or not tokenizer.token_bytes(token_id):
        return f"token_id:{token_id}"
    data = tokenizer.token_bytes(token_id, starts_text)
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def render_chat(
    service: Service, messages: list[Message], tools: list[dict[str, Any]], **variables: Any
) -> RenderedChat:
    """Apply the chat template, and report its failures as errors in the request's `messages`.

    The messages' images must have been opened. In the text, their tokens have replaced their placeholders.
    """
    _check_history(service, messages)
    try:
        chat = service.chat_format("messages").render(messages, tools, **variables)
        chat.text.encode()  # tools and template variables may hold half a surrogate pair
    except TooCostly as error:  # agents compact their conversation when they get this error code
        raise RequestError("messages", str(error), "context_length_exceeded") from error
    except ChatError as error:
        raise RequestError("messages", str(error)) from error
    except (UnicodeEncodeError, RecursionError) as error:
        raise RequestError("messages", f"The messages cannot be rendered: {error}") from error
    prompter = service.engine.image_prompter
    return chat._replace(text=prompter.expand(chat)) if prompter else chat


def _check_history(service: Service, messages: list[Message]) -> None:
    """Refuse a conversation that could not fit the context, before its calls' arguments are parsed."""
    arguments = [call["function"]["arguments"] for message in messages for call in message.get("tool_calls", ())]
    count = len(messages) + len(arguments)
    size = sum(len(text) for text in arguments if isinstance(text, str))
    max_size = _max_prompt_bytes(service)
    if count > MAX_HISTORY:
        problem = f"The conversation has {count} messages, tool calls and results, and the limit is {MAX_HISTORY}."
    elif size > max_size:
        problem = f"The arguments of the conversation's calls have {size} characters, and the limit is {max_size}."
    else:
        return
    raise RequestError("messages", f"{problem} Shorten it.", "context_length_exceeded")


async def load_messages(service: Service, job: Job, body: PromptFields, cache_salt: str = "") -> LoadedMessages:
    """Return a body's `messages`, if it has any, with their images decoded."""
    if body.messages is None:
        return LoadedMessages([], {})
    messages = await job.prepare(lambda: [message.for_template() for message in body.messages or ()])
    return await load_images(service, job, messages, cache_salt)


def read_prompt(service: Service, body: PromptFields, loaded: LoadedMessages) -> Prompt:
    """Tokenize a body's `prompt`, or else the messages that `load_messages` gave."""
    if body.prompt is not None:
        return Prompt(tokenize_prompt(service, body.prompt))
    return tokenize_chat(service, render_chat(service, loaded.messages, []), loaded.patches)


def build_request(service: Service, body: AttentionFields, prompt: Prompt, **fields: Any) -> Request:
    """Return a checked request with the body's mask and positions. `fields` are other fields of `Request`."""
    check_cancelled()
    engine = service.engine
    ids = prompt.token_ids
    check_length(len(ids), engine.max_model_len)
    attention: dict[str, Any] = {"mask": build_mask(body.mask, len(ids)), "positions": body.position_array()}
    if prompt.images and engine.image_prompter:
        given = [name for name in attention if getattr(body, name) is not None]
        attention |= engine.image_prompter.request_fields(ids, prompt.images, given)
    request = Request(ids, **attention | fields)
    engine.check(request)
    return request


def build_generation_request(service: Service, body: GenerationFields, prompt: Prompt, **overrides: Any) -> Request:
    """Return a checked request that also has the body's sampling options and stop conditions."""
    fields = {
        "sampling": body.sampling(service.engine.sampling_defaults),
        "stop": body.stop,
        "stop_token_ids": body.stop_token_ids,
        "cache_salt": body.cache_salt,
        "priority": body.priority,
        "adapter": service.check_model(body.model),
        "ignore_eos": body.ignore_eos,
        **body.logprob_fields(),
    }
    return build_request(service, body, prompt, **fields | overrides)


async def grammar_fields(service: Service, job: Job, body: GenerationFields) -> dict[str, Any]:
    """Return the `Request` fields that constrain the answer to the body's structured output, or {} if it has none."""
    if not body.model_fields_set & {"structured_outputs", "response_format"}:
        return {}
    structure = await job.prepare(body.structure)
    if not structure:
        return {}
    source = grammar_source(f"start: {structure.rule}", structure)
    grammar = await service.grammars.compile(job, source, structure.field)
    return {"grammar": grammar, "shown": frozenset(service.chat_format(structure.field).marker_tokens.values())}
