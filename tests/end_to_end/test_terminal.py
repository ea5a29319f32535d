"""`generate --url` and `chat --url` print what their local forms do."""

import shutil
import socket
from contextlib import ExitStack

import pytest

from tests.end_to_end.held import Held
from tests.model.templates import TEMPLATES, write_chat_tokenizer
from tests.service.command_line import run

KEY = "--api-key", "secret"
SAMPLED = "--temperature", 1, "--seed", 4


@pytest.fixture(scope="module")
def folder(checkpoint, tmp_path_factory):
    """A model whose template opens the reasoning."""
    folder = shutil.copytree(checkpoint("dense"), tmp_path_factory.mktemp("terminal") / "model")
    template = TEMPLATES["hermes"].replace("assistant\n{% endif %}", "assistant\n<think>{% endif %}")
    (write_chat_tokenizer(folder, "hermes") / "chat_template.jinja").write_text(template)
    return folder


@pytest.fixture(scope="module")
def url(folder):
    with ExitStack() as stack:
        yield Held(stack, folder, api_key=["secret"], engine={"max_model_len": 512}).running().url


@pytest.mark.parametrize(
    "arguments",
    [("generate", "Why?"), ("generate", "-", "--raw", *SAMPLED), ("chat", "--system", "Be brief.", *SAMPLED)],
    ids=["generate", "raw", "chat"],
)
def test_a_server_gives_the_local_answer(folder, url, arguments):
    arguments += ("--max-tokens", 60)
    lines = "Why?\nAnd?\n/new\nWhere?\n"
    local = run(*arguments, "--model", folder, "--dtype", "float32", input=lines)
    assert run(*arguments, "--url", f"{url}/v1/", *KEY, input=lines) == local
    assert local[0] == 0 and len(local[1]) > 20


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        (("Hi",), "401"),
        (("Hi", *KEY, "--model", "other"), "has the model 'tiny', not 'other'"),
        (("1" * 600, *KEY), "the context holds 512"),
        (("Hi", "--api-key", "a\nb"), "--api-key must be"),
    ],
)
def test_a_refusal_is_one_line(url, arguments, problem):
    status, output = run("generate", *arguments, "--url", url)
    assert status == 1 and problem in output and len(output.splitlines()) == 1


def test_no_server_and_a_flag_that_has_no_effect():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        status, output = run("chat", "--url", f"127.0.0.1:{unheard.getsockname()[1]}", "--threads", 1)
    note, error = output.splitlines()
    assert (status, note) == (1, "--threads has no effect with --url.") and "Connection refused" in error
