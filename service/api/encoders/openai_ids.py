"""Token ids from OpenAI's vocabulary. LangChain sends them in the place of texts, whatever the model."""

import functools
import threading
from concurrent.futures import Future

import tiktoken

from latentserve.service.engine.errors import RequestError

PATIENCE = 20  # seconds
ADVICE = (
    "Send text (in LangChain, check_embedding_ctx_length=False), or the model's ids with add_special_tokens: false."
)


def text_of(ids: list[int], field: str) -> str:
    try:
        vocabulary = _vocabulary().result(PATIENCE)
    except (OSError, ValueError) as error:
        if _vocabulary().done():
            _vocabulary.cache_clear()
        problem = "is taken for ids of OpenAI's cl100k_base, which the server could not download."
        raise RequestError(field, f"{field} {problem} {ADVICE}") from error
    try:
        if vocabulary.encode_ordinary(text := vocabulary.decode(ids)) == ids:
            return text
    except (KeyError, OverflowError):
        pass
    raise RequestError(field, f"{field} lacks the model's special tokens, and is no text in OpenAI's ids. {ADVICE}")


@functools.cache
def _vocabulary() -> Future[tiktoken.Encoding]:
    """tiktoken downloads it once, and has no time limit of its own."""
    future = Future[tiktoken.Encoding]()

    def get() -> None:
        try:
            future.set_result(tiktoken.get_encoding("cl100k_base"))
        except (OSError, ValueError) as error:
            future.set_exception(error)

    threading.Thread(target=get, daemon=True).start()
    return future
