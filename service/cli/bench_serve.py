"""`latentserve bench serve`: what is measured, and the tables."""

import json
import secrets
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import asdict, replace
from importlib.util import find_spec

from rich.console import Console

from latentserve.kernels.backend import DTYPES, get_backend
from latentserve.model.chat.tokenizer import Tokenizer
from latentserve.model.loader.fetch import fetch
from latentserve.model.loader.prepare import prepare, source_of
from latentserve.service.bench import host_step, serving, speculation
from latentserve.service.bench.client import Endpoint
from latentserve.service.bench.model_work import ModelWork
from latentserve.service.bench.ours import started
from latentserve.service.bench.serving import Json
from latentserve.service.bench.workloads import SCALING, WORKLOADS
from latentserve.service.cli.options import BenchOptions
from latentserve.service.cli.tables import print_table
from latentserve.service.diagnostics.ceilings import Ceilings
from latentserve.service.diagnostics.timing import torch_threads
from latentserve.service.engine.options import EngineOptions

EXTRAS = ("transformers", "cache", "sampling", "evenness", "host", "speculation", "scaling")
SPECULATION_CONTEXT = 1024


def _chosen(given: str) -> list[str]:
    names = given.replace(",", " ").split()
    for name in names:
        if name not in (*WORKLOADS, *EXTRAS):
            raise ValueError(f"There is no workload {name!r}. Choose from {', '.join([*WORKLOADS, *EXTRAS])}.")
    if "transformers" in names and not find_spec("transformers"):
        raise ValueError("That baseline needs transformers. Run: pip install transformers")
    return names or [
        *WORKLOADS,
        "cache",
        "sampling",
        "evenness",
        "host",
        "speculation",
        *(["transformers"] if find_spec("transformers") else []),
    ]


def measure(engine: EngineOptions, options: BenchOptions) -> Json:
    names, seed, say = _chosen(options.workloads), secrets.token_hex(4), Console(stderr=True, markup=False).print
    peer = Endpoint.at(options.peer, options.peer_api_key) if options.peer else None
    folder = prepare(
        engine.model, engine.revision, weights=engine.load_format != "dummy", tokenizer=not engine.tokenizer
    )
    plain = replace(engine, speculative_tokens=0, draft_model=None)  # random prompts would flatter speculation
    with ExitStack() as stack:
        server = None if options.url else stack.enter_context(started(plain))
        ours = server.endpoint if server else Endpoint.at(str(options.url), options.api_key)
        facts, context = ours.get("/diagnostics/kernels"), ours.get("/v1/models")["data"][0]["max_model_len"]
        backend = get_backend(facts["backend"], facts["dtype"], threads=facts["threads"])
        ceilings, itemsize = Ceilings.measure(backend), DTYPES[facts["dtype"]].itemsize
        work = ModelWork.read(folder, engine.quantization, 1 if engine.kv_cache_dtype == "int8" else itemsize)
        report: Json = {name: facts[name] for name in ("backend", "device", "threads", "dtype")}
        report |= {"model": ours.model, "quantization": engine.quantization, "prefill_form": engine.prefill_form}
        report |= {
            "peer": peer and options.peer_name,
            "rounds": options.rounds,
            "ceilings": asdict(ceilings),
            "results": [],
        }
        if server:
            report["start"] = {"seconds_to_ready": server.seconds_to_ready, "idle_mb": server.megabytes()}
        for endpoint in filter(None, (ours, peer)):
            WORKLOADS["decode"].run(endpoint, "warm-up")
        for name, workload in WORKLOADS.items():
            if name in names and workload.context > context:
                say(f"Skipping {name}: it needs a context of {workload.context} tokens.")
            elif name in names:
                say(f"Timing {workload.description}")
                result = serving.compare(workload, ours, peer, options.rounds, seed)
                size, flops = (each * result["ours"]["tokens_per_s"] / 1e9 for each in work.per_token(workload))
                shares = {"memory": size / ceilings.gb_per_s, "arithmetic": flops / ceilings.gflop_per_s}
                report["results"].append(
                    {"name": name, **result, "ceiling_share": shares if work.layer_weights else None}
                )
        if "cache" in names and context > serving.CACHED_PROMPT and engine.enable_prefix_caching:
            say("Timing the prefix cache")
            report["prefix_cache"] = serving.prefix_cache(ours, options.rounds, seed)
        if "sampling" in names and context >= WORKLOADS["streams"].context:
            say("Timing sampled streams, in turns with greedy ones")
            report["sampling"] = serving.sampling(ours, options.rounds, seed)
        if "evenness" in names and context > serving.LONG_PROMPT:
            say("Timing a stream's gaps beside a long prompt")
            report["evenness"] = serving.evenness(ours, options.rounds, seed)
        if (
            "speculation" in names
            and context > SPECULATION_CONTEXT
            and getattr(Tokenizer.load(folder), "chat_template", None)
        ):
            say("Timing speculation on real text")
            with started(engine) as guessing:
                report["speculation"] = speculation.measure(guessing.endpoint, ours, peer, options.rounds)
        elif "speculation" in names:
            say(f"Skipping speculation: it needs a chat template, and a context over {SPECULATION_CONTEXT} tokens.")
        if "transformers" in names and work.layer_weights:
            from latentserve.service.bench.transformers_peer import TransformersPeer

            say("Timing transformers")
            source = fetch(source_of(engine.model), engine.revision)
            baseline = TransformersPeer.fastest(source, backend.threads, backend.device)
            report["transformers"] = serving.compare(WORKLOADS["decode"], ours, baseline, options.rounds, seed)
    if "host" in names:
        say("Timing the host's part in a step")
        with torch_threads(1):
            report["host"] = host_step.measure()
    if "scaling" in names:
        say("Timing ten times the context, and ten times the streams")
        report["scaling"] = [serving.scaling(plain, name) for name in SCALING]
    return report


def _ratio(ratio: Json | None) -> str:
    return "{median:.2f} ({low:.2f} to {high:.2f})".format(**ratio) if ratio else ""


def _latency(times: Json | None) -> str:
    return "{median:.1f} / {p99:.1f}".format(**times) if times else ""


def _rows(report: Json) -> Iterator[list[str]]:
    baseline = [(report["transformers"], "transformers")] if "transformers" in report else []
    for result, peer in [*((result, report["peer"]) for result in report["results"]), *baseline]:
        shares = "{memory:.0%} / {arithmetic:.0%}".format(**own) if (own := result.get("ceiling_share")) else ""
        for side, labels, extras in (
            (result["ours"], [result["description"], "latentserve"], [_ratio(result["ratio"]), shares]),
            (result["peer"], ["", peer], []),
        ):
            if side:
                latencies = _latency(side["first_token_ms"]), _latency(side["inter_token_ms"])
                yield [*labels, f"{side['tokens_per_s']:.1f}", *latencies, *extras]


def _show_speculation(report: Json, peer: str | None) -> None:
    others = {"plain": "plain"} | ({"peer": peer} if peer else {})
    rows = [
        [job["description"], f"{job['tokens_per_s']['guessing']:.1f}"]
        + [cell for name in others for cell in (f"{job['tokens_per_s'][name]:.1f}", _ratio(job["ratios"][name]))]
        for job in report["jobs"]
    ]
    headers = "job", "guessing", *(header for label in others.values() for header in (label, "ratio"))
    print_table("Speculation, in tokens a second", headers, rows, labels=1)
    print("Geometric means: {copying:.2f} on jobs that copy, and {fresh:.2f} on fresh text.".format(**report["means"]))


def show(report: Json, as_json: bool) -> None:
    if as_json:
        return print(json.dumps(report, indent=2))
    title = "{model} on {device}, {threads} threads. Medians of {rounds} rounds.".format(**report)
    headers = "work", "server", "tokens/s", "first token, ms\nmedian / p99", "between tokens, ms\nmedian / p99"
    if rows := list(_rows(report)):
        print_table(title, (*headers, "ratio\n(its range)", "of the ceiling\nmemory / arithmetic"), rows, labels=2)
    if "speculation" in report:
        _show_speculation(report["speculation"], report["peer"])
    print("Ceilings: {gb_per_s:.0f} GB/s from memory, {gflop_per_s:.0f} GFLOP/s.".format(**report["ceilings"]))
    if "start" in report:
        print("Ready in {seconds_to_ready:.1f} s, and {idle_mb:.0f} MB when idle.".format(**report["start"]))
    for name, cache in report.get("prefix_cache", {}).items():
        times = "{cold_ms:.0f} ms cold, {cached_ms:.0f} ms cached".format(**cache)
        print(
            f"First token of a {serving.CACHED_PROMPT:,}-token prompt, {name}: {times}, ratio {_ratio(cache['ratio'])}."
        )
    if sampled := report.get("sampling"):
        print(f"With temperature 1 and top-p 0.95, 16 streams keep {_ratio(sampled['ratio'])} of their greedy speed.")
    if gaps := report.get("evenness"):
        times = (
            f"{_ratio(gaps['median'])} times its usual {gaps['usual_ms']:.1f} ms, and at most {_ratio(gaps['longest'])}"
        )
        print(f"While a {serving.LONG_PROMPT:,}-token prompt comes in, a stream's gaps are {times}.")
    for step in report.get("host", []):
        print("The host's part in a step for {sequences} sequences of {keys:,} keys: {ms:.2f} ms.".format(**step))
    for pair in report.get("scaling", []):
        sizes = (
            "{description}: {tokens_per_s:.1f} tokens/s, {added_mb:+.0f} MB".format(**size) for size in pair["sizes"]
        )
        print(f"Scaling of {pair['name']}. {'; '.join(sizes)}.")
    return None
