"""The commands `generate`, `chat` and `convert`, and the flags of `serve`."""

import shutil
import socket

import pytest

from latentserve.service.engine.request import Request
from tests.model.checkpoints import write_llama
from tests.service.command_line import run


def test_generate_prints_the_engines_answer(checkpoint, new_engine):
    engine = new_engine()
    (expected,) = engine.generate([Request(engine.tokenizer.encode("The"), 9)])
    printed = run("generate", "The", "--raw", "--max-tokens", 9, LATENTSERVE_MODEL=str(checkpoint("dense")))
    assert printed == (0, expected.text + "\n")


def test_generate_reads_a_pipe_as_people_fill_it(checkpoint):
    flags = "--model", checkpoint("dense"), "--max-tokens", 9
    piped = run("generate", "-", *flags, input="\ufeffThe café\r\nis\r\n".encode())
    assert piped == run("generate", "The café\nis", *flags) and piped[0] == 0


def test_chat_answers_each_line_with_the_turns_before_it(checkpoint, new_engine):
    engine = new_engine()
    messages = [{"role": "system", "content": "Be brief"}]
    for question in ("The user asks", "And?"):
        messages.append({"role": "user", "content": question})
        (answer,) = engine.generate([Request(engine.tokenizer.encode(engine.tokenizer.render_chat(messages)), 5)])
        messages.append({"role": "assistant", "content": answer.text})
    first = messages[2]["content"]
    second = messages[4]["content"]
    flags = "--model", checkpoint("dense"), "--max-tokens", 5, "--system", "Be brief"
    typed = "The user asks\n\nAnd?\n/new\nThe user asks"
    assert run("chat", *flags, input=typed) == (0, f"{first}\n{second}\n{first}\n".replace("\r\n", "\n"))


def test_convert_writes_a_model_that_runs(tmp_path):
    status, output = run("convert", write_llama(tmp_path / "llama"), tmp_path / "mla")
    assert status == 0 and "Train the source" in output
    assert run("generate", "Hi", "--model", tmp_path / "mla", "--max-tokens", 2)[0] == 0


@pytest.mark.parametrize(
    ("flags", "env", "words"),
    [
        ([], {"LATENTSERVE_PORT": "eighty"}, "LATENTSERVE_PORT"),
        (["--api-key", ""], {}, "is empty"),
        ([], {"LATENTSERVE_API_KEY": ""}, "is empty"),
        ([], {"LATENTSERVE_API_KEYS": ","}, "is empty"),
        (["--forwarded-allow-ips", "proxy.example"], {}, "takes addresses and networks"),
        (["--port", 0, "--kv-cache-tokens", 10**14], {}, "Lower --kv-cache-tokens"),
        (["--port", 0, "--max-num-batched-tokens", 10**14], {}, "no room for the largest step"),
        (["--model", "another"], {}, "Give one of them"),
        (["--port", 0, "--revision", "v2"], {}, "is a folder"),
        (["--port", 0, "--attention-backend", "mine:Mine"], {}, "Cannot load the backend mine:Mine"),
        (["--port", 0, "--attention-backend", "latentserve.kernels.backend:Backend"], {}, "lacks attend_"),
        (["--max-num-seqs", 0], {}, "--max-num-seqs"),
        (["--port", 0, "--max-model-len", 5000], {}, "the model's 1024"),
        (["--port", 0, "--attention-backend", "reference", "--quantization", "int8"], {}, "no int8"),
    ],
)
def test_serve_refuses_bad_settings_by_name(checkpoint, flags, env, words):
    status, output = run("serve", checkpoint("dense"), *flags, **env)
    assert status and words in output


def test_serve_names_a_port_in_use_and_missing_weights(checkpoint, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Choose another --host or --port" in run("serve", "--port", taken.getsockname()[1])[1]
    shutil.copy(checkpoint("dense") / "config.json", tmp_path)
    status, output = run("serve", tmp_path, "--port", 0)
    assert status == 1 and "safetensors" in output


@pytest.mark.parametrize(("variable", "port"), [("tcp://10.0.0.1:9000", 8000), ("9000", 9000)])
def test_the_port_that_kubernetes_sets_for_a_service_is_not_ours(monkeypatch, variable, port):
    served = []
    monkeypatch.setattr(
        "latentserve.service.cli.serve.serve", lambda engine, server, read_settings: served.append(server.port)
    )
    assert run("serve", LATENTSERVE_PORT=variable)[0] == 0 and served == [port]
