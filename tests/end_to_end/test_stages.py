"""Stages as separate commands, and what happens when one goes."""

import json
import signal
import socket
import subprocess
from contextlib import contextmanager

import psutil
import pytest

from latentserve.service import health_check
from latentserve.service.engine.options import EngineOptions
from tests.end_to_end.servers import COMMAND, serving, wait_until
from tests.model.adapters import nudged

BODY = {"prompt": [5, 6, 7], "max_tokens": 900, "ignore_eos": True, "logprobs": True}


def meeting():
    with socket.create_server(("127.0.0.2", 0)) as free:
        return "--nnodes", 2, "--master-addr", "127.0.0.2", "--master-port", free.getsockname()[1], "--threads", 1


@contextmanager
def node(folder, *flags):
    with subprocess.Popen([*COMMAND, "serve", folder, *map(str, flags)], stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def listening(*processes):
    sockets = (connection for process in processes for connection in psutil.Process(process.pid).net_connections())
    return {connection.laddr.ip for connection in sockets if connection.status == "LISTEN"}


def assert_ends_a_stream_and_health(server, harm):
    with server.stream("POST", "/generate", json=BODY | {"stream": True}) as response:
        next(lines := response.iter_lines())
        harm()
        *_, last = filter(None, lines)
    assert "Stage 1 has stopped" in json.loads(last.removeprefix("data: "))["error"]["message"]
    assert server.get("/health").status_code == 503


def test_one_command_keeps_to_loopback_and_a_killed_stage_leaves_no_other(checkpoint, tmp_path):
    with serving(checkpoint("dense"), tmp_path / "log", "--pipeline-parallel-size", 3) as server:
        first, second = stages = sorted(psutil.Process(server.process.pid).children(), key=lambda child: child.pid)
        assert listening(server.process, *stages) == {"127.0.0.1"}
        assert "has stages" in server.post("/diagnostics/trace", json={"prompt": [5]}).text
        assert_ends_a_stream_and_health(server, first.kill)
        wait_until(lambda: not second.is_running(), 10)
        server.process.terminate()
        assert server.process.wait(20) == 0


def test_two_commands_join_on_the_given_address_and_notice_silence(checkpoint, tmp_path):
    flags = meeting()
    with (
        node(checkpoint("dense"), *flags, "--node-rank", 1) as other,
        serving(checkpoint("dense"), tmp_path / "log", *flags) as server,
    ):
        assert listening(server.process, other) == {"127.0.0.1", "127.0.0.2"}
        assert [health_check.diagnose(psutil.Process(stage.pid)) for stage in (server.process, other)] == [None, None]
        assert_ends_a_stream_and_health(server, lambda: other.send_signal(signal.SIGSTOP))
        other.send_signal(signal.SIGCONT)
        assert other.wait(20) == 1


@pytest.mark.parametrize("words", ["--dtype", "other weights"])
def test_stages_that_differ_refuse_to_join(checkpoint, tmp_path, words):
    flags = meeting()
    folder = checkpoint("dense")
    mismatched = (folder, "--dtype", "float32") if words == "--dtype" else (nudged(folder, tmp_path / "other"),)
    with node(folder, *flags, "--port", 0) as first, node(*mismatched, *flags, "--node-rank", 1) as second:
        assert [(words in stage.communicate(timeout=120)[1], stage.returncode) for stage in (first, second)] == [
            (True, 1)
        ] * 2


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"pipeline_parallel_size": 2, "prefix_cache_dir": "a"}, "--prefix-cache-dir"),
        ({"nnodes": 2}, "--master-addr"),
        ({"nnodes": 2, "pipeline_parallel_size": 3}, "cannot share"),
        ({"node_rank": 1}, "--nnodes"),
    ],
)
def test_what_cannot_work_is_named(options, words):
    with pytest.raises(ValueError, match=words):
        EngineOptions(**options)
