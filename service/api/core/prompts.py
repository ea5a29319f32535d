"""From a body's fields to the engine's requests. It takes time, so routes do it in `Job.prepare`."""

from collections.abc import Callable
from functools import partial
from typing import Any

from anyio.from_thread import check_cancelled

from latentserve.model.chat.template import ChatError, Message, TooCostly
from latentserve.model.chat.tokenizer import Tokenizer
from latentserve.service.api.core.fields import Generation, Layout, Prompted, build_mask
from latentserve.service.api.core.service import Service
from latentserve.service.api.core.structured_outputs import grammar_source
from latentserve.service.api.http.jobs import Job
from latentserve.service.engine.errors import RequestError
from latentserve.service.engine.request import Request
from latentserve.service.engine.validation import check_length

CUT_SLACK = 64  # cutting a text changes only the last few of its tokens
MAX_TEXT = 2**20  # bytes of UTF-8. Tokenizing takes up to 300 bytes of memory for each.
MAX_TOKEN_BYTES = 16  # on average, in a longer prompt
MAX_HISTORY = 16_384  # messages, tool calls and results together


def _max_prompt_bytes(service: Service) -> int:
    return max(MAX_TEXT, MAX_TOKEN_BYTES * service.engine.max_model_len)


def encode(service: Service, text: str, field: str, tokenize: Callable[[str], list[int]]) -> list[int]:
    """Tokenize, giving up as soon as some beginning of the text is too long for the context."""
    limit = service.engine.max_model_len
    data, most = text.encode(), _max_prompt_bytes(service)
    if len(data) > most:
        message = f"The prompt has {len(data)} bytes, and the limit for a context of {limit} tokens is {most}."
        raise RequestError(field, f"{message} Shorten the prompt.", "context_length_exceeded")
    size = 8 * (limit + CUT_SLACK)
    while size < len(data):
        check_cancelled()
        if (tokens := len(tokenize(data[:size].decode(errors="ignore"))) - CUT_SLACK) > limit:
            check_length(tokens, limit, field, at_least=True)
        size *= 4
    check_cancelled()
    ids = tokenize(text)
    check_length(len(ids), limit, field)
    return ids


def token_text(tokenizer: Tokenizer | None, token_id: int, opening: bool = False) -> str:
    """A token that is part of a character is spelled as OpenAI does, `bytes:\\xe2\\x80`."""
    if not tokenizer or not tokenizer.token_bytes(token_id):
        return f"token_id:{token_id}"
    data = tokenizer.token_bytes(token_id, opening)
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def prompt_ids(service: Service, prompt: str | list[int], add_special_tokens: bool = True) -> list[int]:
    if not isinstance(prompt, str):
        return prompt
    tokenize = partial(service.tokenizer("prompt").encode, add_special_tokens=add_special_tokens)
    return encode(service, prompt, "prompt", tokenize)


def encode_chat(service: Service, text: str) -> list[int]:
    return encode(service, text, "messages", service.dialect("messages").quoting.encode)


def check_size(text: str, field: str) -> None:
    """Of a text that is tokenized whole, whatever the context."""
    if (size := len(text.encode())) > MAX_TEXT:
        raise RequestError(field, f"{field} has {size} bytes of UTF-8, and the limit is {MAX_TEXT}. Send it in parts.")


def count_chat(service: Service, text: str) -> int:
    check_size(text, "messages")
    return len(service.dialect("messages").quoting.encode(text))


def _check_history(service: Service, messages: list[Message]) -> None:
    """Refuse a conversation that could not fit the context, before its calls' arguments are parsed."""
    arguments = [call["function"]["arguments"] for message in messages for call in message.get("tool_calls", ())]
    count = len(messages) + len(arguments)
    size = sum(len(text) for text in arguments if isinstance(text, str))
    if count > MAX_HISTORY:
        problem = f"The conversation has {count} messages, tool calls and results, and the limit is {MAX_HISTORY}."
    elif size > (most := _max_prompt_bytes(service)):
        problem = f"The arguments of the conversation's calls have {size} characters, and the limit is {most}."
    else:
        return
    raise RequestError("messages", f"{problem} Shorten it.", "context_length_exceeded")


def render(service: Service, messages: list[Message], tools: list[dict[str, Any]], **options: Any) -> str:
    _check_history(service, messages)
    try:
        text = service.dialect("messages").render(messages, tools, **options)
        text.encode()  # tools and template variables may hold half a surrogate pair
    except TooCostly as error:  # agents compact their conversation on this code
        raise RequestError("messages", str(error), "context_length_exceeded") from error
    except ChatError as error:
        raise RequestError("messages", str(error)) from error
    except (UnicodeEncodeError, RecursionError) as error:
        raise RequestError("messages", f"The messages cannot be rendered: {error}") from error
    return text


def ids_of(service: Service, body: Prompted) -> list[int]:
    if body.prompt is not None:
        return prompt_ids(service, body.prompt)
    messages = [message.for_template() for message in body.messages or ()]
    return encode_chat(service, render(service, messages, []))


def laid_out(service: Service, body: Layout, ids: list[int], **fields: Any) -> Request:
    check_cancelled()
    check_length(len(ids), service.engine.max_model_len)
    request = Request(ids, mask=build_mask(body.mask, len(ids)), positions=body.position_array(), **fields)
    service.engine.check(request)
    return request


def build_request(service: Service, body: Generation, ids: list[int], **fields: Any) -> Request:
    common = {
        "sampling": body.sampling(service.engine.sampling_defaults),
        "stop": body.stop,
        "stop_token_ids": body.stop_token_ids,
        "cache_salt": body.cache_salt,
        "adapter": service.check_model(body.model),
        "ignore_eos": body.ignore_eos,
        "top_logprobs": body.top_logprobs,
        "prompt_logprobs": 0 if body.prompt_logprobs else None,
    }
    return laid_out(service, body, ids, **common | fields)


async def grammar_fields(service: Service, job: Job, body: Generation) -> dict[str, Any]:
    """Of a request whose whole answer is held to the body's structure, if it has one."""
    if not body.model_fields_set & {"structured_outputs", "response_format"}:
        return {}
    if not (structure := await job.prepare(body.structure)):
        return {}
    source = grammar_source(f"start: {structure.rule}", structure)
    grammar = await service.grammars.compile(job, source, structure.field)
    return {"grammar": grammar, "shown": frozenset(service.dialect(structure.field).marks.values())}
