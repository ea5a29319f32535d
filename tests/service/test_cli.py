import shutil
import socket

import pytest
from typer.testing import CliRunner

from latentserve.service.cli import app
from latentserve.service.engine.request import Request
from tests.model.checkpoints import write_llama


def run(*arguments, **env):
    result = CliRunner().invoke(app, list(map(str, arguments)), env=env | {"COLUMNS": "200"}, catch_exceptions=False)
    return result.exit_code, result.output


def test_generate_prints_the_engines_answer(checkpoint, new_engine):
    engine = new_engine()
    (expected,) = engine.generate([Request(engine.tokenizer.encode("The"), 9)])
    printed = run("generate", "The", "--raw", "--max-tokens", 9, LATENTSERVE_MODEL=str(checkpoint("dense")))
    assert printed == (0, expected.text + "\n")


def test_convert_writes_a_model_that_runs(tmp_path):
    assert run("convert", write_llama(tmp_path / "llama"), tmp_path / "mla")[0] == 0
    assert run("generate", "Hi", "--model", tmp_path / "mla", "--max-tokens", 2)[0] == 0


@pytest.mark.parametrize(
    ("flags", "env", "words"),
    [
        ([], {"LATENTSERVE_PORT": "tcp://10.0.0.1:8000"}, "LATENTSERVE_PORT"),
        (["--api-key", ""], {}, "is empty"),
        ([], {"LATENTSERVE_API_KEY": ""}, "is empty"),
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
