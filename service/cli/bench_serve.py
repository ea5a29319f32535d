"""`latentserve bench serve`: which measurements are made, and how they are printed. `service/bench/` makes them."""

import json
import secrets
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import asdict, replace
from importlib.util import find_spec
from pathlib import Path

from rich.console import Console

from latentserve.kernels.backend import get_backend
from latentserve.model.chat.tokenizer import Tokenizer
from latentserve.model.loader.fetch import fetch
from latentserve.model.loader.prepare import prepare, source_of
from latentserve.service.bench import host_step, serving, speculation
from latentserve.service.bench.client import Endpoint, start_server
from latentserve.service.bench.serving import Json
from latentserve.service.bench.workloads import SCALING, WORKLOADS, ModelCost
from latentserve.service.cli.options import BenchOptions
from latentserve.service.cli.tables import print_table
from latentserve.service.diagnostics.timing import Ceilings, torch_threads
from latentserve.service.engine.options import EngineOptions

DEFAULT_EXTRAS = ("cache", "sampling", "evenness", "host", "speculation")
ALL_NAMES = (*WORKLOADS, "transformers", *DEFAULT_EXTRAS, "scaling")
SPECULATION_CONTEXT = 1024  # tokens of context that the speculative decoding tasks need


def _say(message: str) -> None:
    Console(stderr=True, markup=False).print(message)


def _chosen_names(flag: str) -> list[str]:
    """Read --workloads. By default all but `scaling` run, and `transformers` only if it is installed."""
    names = flag.replace(",", " ").split()
    has_transformers = find_spec("transformers") is not None
    if not names:
        return [*WORKLOADS, *DEFAULT_EXTRAS, *(["transformers"] if has_transformers else [])]
    for name in names:
        if name not in ALL_NAMES:
            raise ValueError(f"There is no workload {name!r}. Choose from {', '.join(ALL_NAMES)}.")
    if "transformers" in names and not has_transformers:
        raise ValueError("That baseline needs transformers. Run: pip install transformers")
    return names


def measure(engine: EngineOptions, options: BenchOptions) -> Json:
    """Make the chosen measurements, and return the report that --json prints."""
    names = _chosen_names(options.workloads)
    peer = Endpoint.connect(options.peer, options.peer_api_key) if options.peer else None
    needs_weights = engine.load_format != "dummy"
    folder = prepare(engine.model, engine.revision, weights=needs_weights, tokenizer=not engine.tokenizer)
    # Speculative decoding is off, as the workloads' random prompts would overstate its gain.
    plain = replace(engine, speculative_tokens=0, draft_model=None)
    with ExitStack() as stack:
        child = None if options.url else stack.enter_context(start_server(plain))
        ours = child.endpoint if child else Endpoint.connect(str(options.url), options.api_key)
        benchmark = ServerBenchmark(engine, options, folder, ours, peer)
        report = benchmark.describe()
        if child:
            report["start"] = {"seconds_to_ready": child.seconds_to_ready, "idle_mb": child.resident_megabytes()}
        report |= benchmark.run(names)
    if "host" in names:
        _say("Timing the host's part in a step")
        with torch_threads(1):
            report["host"] = host_step.measure()
    if "scaling" in names:
        _say("Timing ten times the context, and ten times the streams")
        report["scaling"] = [serving.scaling(plain, name) for name in SCALING]
    return report


class ServerBenchmark:
    """The measurements that need our server running, without speculative decoding, at `ours`."""

    def __init__(
        self, engine: EngineOptions, options: BenchOptions, folder: Path, ours: Endpoint, peer: Endpoint | None
    ) -> None:
        self.engine = engine
        self.options = options
        self.folder = folder
        self.ours = ours
        self.peer = peer
        self.seed = secrets.token_hex(4)  # so that a server that outlives one run has cached none of the next
        self.inventory = ours.get("/diagnostics/kernels")
        self.context = ours.get("/v1/models")["data"][0]["max_model_len"]
        dtype = self.inventory["dtype"]
        self.backend = get_backend(self.inventory["backend"], dtype, threads=self.inventory["threads"])
        self.ceilings = Ceilings.measure(self.backend)
        self.cost = ModelCost.read(folder, engine.quantization, self.backend, engine.kv_cache_dtype == "int8")

    def describe(self) -> Json:
        return {
            **{name: self.inventory[name] for name in ("backend", "device", "threads", "dtype")},
            "model": self.ours.model,
            "quantization": self.engine.quantization,
            "prefill_form": self.engine.prefill_form,
            "peer": self.options.peer_name if self.peer else None,
            "rounds": self.options.rounds,
            "ceilings": asdict(self.ceilings),
        }

    def run(self, names: list[str]) -> Json:
        rounds = self.options.rounds
        for endpoint in filter(None, (self.ours, self.peer)):
            WORKLOADS["decode"].run(endpoint, "warm-up")
        report: Json = {"results": list(self._time_workloads(names))}
        if "cache" in names and self.context > serving.CACHED_PROMPT and self.engine.enable_prefix_caching:
            _say("Timing the prefix cache")
            report["prefix_cache"] = serving.prefix_cache(self.ours, rounds, self.seed)
        if "sampling" in names and self.context >= WORKLOADS["streams"].context:
            _say("Timing sampled streams, in turns with greedy ones")
            report["sampling"] = serving.sampling(self.ours, rounds, self.seed)
        if "evenness" in names and self.context > serving.LONG_PROMPT:
            _say("Timing a stream's gaps beside a long prompt")
            report["evenness"] = serving.evenness(self.ours, rounds, self.seed)
        if "speculation" in names:
            report |= self._time_speculation()
        if "transformers" in names and self.cost.layer_weights:
            report["transformers"] = self._time_transformers()
        return report

    def _time_workloads(self, names: list[str]) -> Iterator[Json]:
        for name, workload in WORKLOADS.items():
            if name not in names:
                continue
            if workload.context > self.context:
                _say(f"Skipping {name}: it needs a context of {workload.context} tokens.")
                continue
            _say(f"Timing {workload.description}")
            result = serving.compare(workload, self.ours, self.peer, self.options.rounds, self.seed)
            rate = result["ours"]["tokens_per_s"]
            num_bytes, flops = self.cost.per_token(workload)
            shares = {
                "memory": num_bytes * rate / 1e9 / self.ceilings.gb_per_s,
                "arithmetic": flops * rate / 1e9 / self.ceilings.gflop_per_s,
            }
            yield {"name": name, **result, "ceiling_share": shares if self.cost.layer_weights else None}

    def _time_speculation(self) -> Json:
        """Start a second server, with speculative decoding as the flags set it, and compare it with the first."""
        if self.context <= SPECULATION_CONTEXT or not getattr(Tokenizer.load(self.folder), "chat_template", None):
            _say(f"Skipping speculation: it needs a chat template, and a context over {SPECULATION_CONTEXT} tokens.")
            return {}
        _say("Timing speculative decoding on real text")
        with start_server(self.engine) as server:
            return {"speculation": speculation.measure(server.endpoint, self.ours, self.peer, self.options.rounds)}

    def _time_transformers(self) -> Json:
        from latentserve.service.bench.transformers_peer import TransformersPeer

        _say("Timing transformers")
        source = fetch(source_of(self.engine.model), self.engine.revision)
        baseline = TransformersPeer.fastest(source, self.backend.threads, self.backend.device)
        return serving.compare(WORKLOADS["decode"], self.ours, baseline, self.options.rounds, self.seed)


def show(report: Json, as_json: bool) -> None:
    if as_json:
        print(json.dumps(report, indent=2))
        return
    _show_workloads(report)
    if "speculation" in report:
        _show_speculation(report["speculation"], report["peer"])
    for sentence in _other_findings(report):
        print(sentence)


def _ratio(ratio: Json | None) -> str:
    return "{median:.2f} ({low:.2f} to {high:.2f})".format(**ratio) if ratio else ""


def _latency(times: Json | None) -> str:
    return "{median:.1f} / {p99:.1f}".format(**times) if times else ""


def _speed_cells(summary: Json) -> list[str]:
    return [f"{summary['tokens_per_s']:.1f}", _latency(summary["first_token_ms"]), _latency(summary["inter_token_ms"])]


def _workload_rows(result: Json, peer_name: str) -> Iterator[list[str]]:
    """Yield our row for a workload, and then the peer's."""
    shares = result.get("ceiling_share")
    shares_cell = "{memory:.0%} / {arithmetic:.0%}".format(**shares) if shares else ""
    yield [result["description"], "latentserve", *_speed_cells(result["ours"]), _ratio(result["ratio"]), shares_cell]
    if result["peer"]:
        yield ["", peer_name, *_speed_cells(result["peer"])]


def _show_workloads(report: Json) -> None:
    rows = [row for result in report["results"] for row in _workload_rows(result, report["peer"])]
    if "transformers" in report:
        rows += _workload_rows(report["transformers"], "transformers")
    headers = (
        "work",
        "server",
        "tokens/s",
        "first token, ms\nmedian / p99",
        "between tokens, ms\nmedian / p99",
        "ratio\n(its range)",
        "of the ceiling\nmemory / arithmetic",
    )
    if rows:
        title = "{model} on {device}, {threads} threads. Medians of {rounds} rounds.".format(**report)
        print_table(title, headers, rows, labels=2)


def _show_speculation(report: Json, peer_name: str | None) -> None:
    """Print a row for each of the report's `jobs`, which are benchmark tasks. `plain` is ours with no speculation."""
    baselines = {"plain": "plain", "peer": peer_name} if peer_name else {"plain": "plain"}
    headers = ["job", "speculative"]
    for label in baselines.values():
        headers += [label, "ratio"]
    rows = []
    for task in report["jobs"]:
        rates = task["tokens_per_s"]
        row = [task["description"], f"{rates[speculation.SPECULATIVE]:.1f}"]
        for name in baselines:
            row += [f"{rates[name]:.1f}", _ratio(task["ratios"][name])]
        rows.append(row)
    print_table("Speculative decoding, in tokens a second", headers, rows, labels=1)
    print("Geometric means: {copying:.2f} on jobs that copy, and {fresh:.2f} on fresh text.".format(**report["means"]))


def _other_findings(report: Json) -> Iterator[str]:
    """Yield a sentence for each measurement that has no table."""
    yield "Ceilings: {gb_per_s:.0f} GB/s from memory, {gflop_per_s:.0f} GFLOP/s.".format(**report["ceilings"])
    if "start" in report:
        yield "Ready in {seconds_to_ready:.1f} s, and {idle_mb:.0f} MB when idle.".format(**report["start"])
    for name, cache in report.get("prefix_cache", {}).items():
        times = f"{cache['cold_ms']:.0f} ms cold, {cache['cached_ms']:.0f} ms cached, ratio {_ratio(cache['ratio'])}"
        yield f"First token of a {serving.CACHED_PROMPT:,}-token prompt, {name}: {times}."
    if sampled := report.get("sampling"):
        yield f"With temperature 1 and top-p 0.95, 16 streams keep {_ratio(sampled['ratio'])} of their greedy speed."
    if gaps := report.get("evenness"):
        yield (
            f"While a {serving.LONG_PROMPT:,}-token prompt comes in, a stream's gaps are {_ratio(gaps['median'])} "
            f"times its usual {gaps['usual_ms']:.1f} ms, and at most {_ratio(gaps['longest'])}."
        )
    for step in report.get("host", []):
        yield "The host's part in a step for {sequences} sequences of {keys:,} keys: {ms:.2f} ms.".format(**step)
    for pair in report.get("scaling", []):
        template = "{description}: {tokens_per_s:.1f} tokens/s, {added_mb:+.0f} MB"
        yield f"Scaling of {pair['name']}. {'; '.join(template.format(**size) for size in pair['sizes'])}."
