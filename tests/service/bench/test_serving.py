"""The serving benchmark: its rates, its alternating order, and a whole run."""

import pytest

from latentserve.service.bench.client import Stream
from latentserve.service.bench.serving import compare
from latentserve.service.bench.workloads import Workload
from tests.end_to_end.servers import serving
from tests.service.command_line import run


@pytest.mark.parametrize(("rate_of", "rate"), [("decode", 2 * 2 / 4), ("prefill", 2 * 10 / 5), ("whole", 2 * 3 / 5)])
def test_each_kind_of_rate(rate_of, rate):
    streams = [Stream(0, [1, 2, 3]), Stream(0.5, [2, 4, 5])]
    assert Workload("", rate_of, streams=2, prompt=10, output=3).rate(streams) == rate


def test_servers_take_turns_on_the_same_new_prompts():
    log = []

    class Fake:
        def __init__(self, name, *gaps):
            self.name = name
            self.gaps = iter(gaps)

        def run(self, prompts, max_tokens):
            log.append((self.name, tuple(prompts[0])))
            return [Stream(0, [1, 1 + next(self.gaps)])]

    result = compare(Workload("", "decode", 1, 8, 2), Fake("ours", 1, 1, 2), Fake("peer", 2, 4, 2), 3, "seed")
    assert [name for name, _ in log] == ["ours", "peer", "peer", "ours", "ours", "peer"]
    assert len(set(log)) == 6 and len({prompt for _, prompt in log}) == 3
    assert result["ratio"] == {"median": 2, "low": 1, "high": 4}


def test_bench_serve_beside_a_peer_and_transformers(checkpoint, tmp_path, monkeypatch):
    with serving(checkpoint("dense"), tmp_path / "log", "--api-key", "k") as peer:
        monkeypatch.setenv("LATENTSERVE_API_KEYS", "the user's")  # the benchmark's own server must not take it
        flags = checkpoint("dense"), "--rounds", 1, "--threads", 1, "--peer", f"{peer.url}/v1/", "--peer-name", "twin"
        assert "API key" in run("bench", "serve", *flags)[1]
        work = "--workloads", "streams,decode-deep,transformers", "--plot", tmp_path / "plot.svg"
        status, output = run("bench", "serve", *flags, *work, "--peer-api-key", "k")
        assert peer.metric("generation_tokens_total") == 17 * 128
    assert status == 0
    for words in ("decode, 16 streams", "twin", "transformers", "Skipping decode-deep", "Ready in"):
        assert words in output
    assert "twin" in (tmp_path / "plot.svg").read_text()
