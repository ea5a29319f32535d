"""The servers that the end-to-end tests share."""

import shutil
from contextlib import ExitStack

import pytest

from tests.end_to_end.held import Held
from tests.end_to_end.servers import serving
from tests.model.templates import write_chat_tokenizer


@pytest.fixture(scope="session")
def server(checkpoint, tmp_path_factory):
    flags = "--dtype", "float32", "--served-model-name", "tiny", "--api-key", "secret\n", "--max-num-batched-tokens", 24
    flags += "--allowed-origins", "https://App.example/, http://localhost:5173"
    with serving(checkpoint("dense"), tmp_path_factory.mktemp("server") / "log", *flags) as client:
        client.headers["Authorization"] = "Bearer secret"
        yield client


@pytest.fixture
def start(checkpoint):
    with ExitStack() as stack:
        yield lambda folder=None, **options: Held(stack, folder or checkpoint("dense"), **options)


@pytest.fixture(scope="session")
def hermes(checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("hermes")
    model = write_chat_tokenizer(shutil.copytree(checkpoint("dense"), folder / "model"), "hermes")
    with serving(model, folder / "log", "--served-model-name", "tiny", "--dtype", "float32") as server:
        yield server
