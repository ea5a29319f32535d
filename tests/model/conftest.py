import functools

import pytest

from latentserve.model.chat.dialect import Dialect
from latentserve.model.tokenizer import Tokenizer
from tests.model.templates import write_chat_tokenizer


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return functools.cache(lambda name: write_chat_tokenizer(tmp_path_factory.mktemp(name), name))


@pytest.fixture(scope="session")
def dialect(folder):
    return functools.cache(lambda name: Dialect(Tokenizer.load(folder(name))))
