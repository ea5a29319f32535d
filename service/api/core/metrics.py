"""Prometheus metrics, under vLLM's names. Those that concern one model have its name in the label `model`."""

from collections.abc import Callable, Iterable, Iterator
from http import HTTPStatus
from typing import NamedTuple

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from latentserve.service.api.http.jobs import Job
from latentserve.service.api.http.request_log import RequestLog
from latentserve.service.api.http.usage import TokenCounts
from latentserve.service.engine.engine import Engine

LATENCY_BUCKETS = (0.002, 0.005, 0.01, 0.02, 0.04, 0.08, 0.15, 0.3, 0.6, 1, 2.5, 5, 10, 20, 40, 80, 160, 640)


class EngineStatus(NamedTuple):
    """A loaded model that generates, at the time of a scrape."""

    name: str
    engine: Engine
    num_preparing: int  # its requests that have not reached the engine yet


class ModelMetrics(NamedTuple):
    """One model's series. They outlive its being unloaded."""

    prompt_tokens: Counter
    generation_tokens: Counter
    encoded_texts: Counter
    request_success: dict[str, Counter]  # by the reason for finishing
    time_to_first_token: Histogram
    inter_token_latency: Histogram
    e2e_request_latency: Histogram
    loaded: Gauge
    loads: Counter
    load_failures: Counter


class Metrics:
    """The server's metrics. Routes update the attributes, and `collect` reads the engines' counts at each scrape."""

    def __init__(self, engine_statuses: Callable[[], Iterable[EngineStatus]]) -> None:
        self.engine_statuses = engine_statuses
        self._registry = CollectorRegistry()
        ProcessCollector(registry=self._registry)
        self._registry.register(self)
        self._by_key = CollectorRegistry()  # the series that only an admin sees

        def counter(name: str, help: str, *labels: str) -> Counter:
            registry = self._by_key if "key" in labels else self._registry
            return Counter(f"latentserve_{name}", help, labels, registry=registry)

        def histogram(name: str, help: str) -> Histogram:
            return Histogram(
                f"latentserve_{name}_seconds", help, ["model"], buckets=LATENCY_BUCKETS, registry=self._registry
            )

        def gauge(name: str, help: str, *labels: str) -> Gauge:
            return Gauge(f"latentserve_{name}", help, labels, registry=self._registry)

        self._prompt_tokens = counter("prompt_tokens", "Prompt tokens, cached or not.", "model")
        self._generation_tokens = counter("generation_tokens", "Generated tokens.", "model")
        self._encoded_texts = counter("encoded_texts", "Texts that were embedded, and documents ranked.", "model")
        self._request_success = counter("request_success", "Answers that finished.", "model", "finished_reason")
        self._time_to_first_token = histogram("time_to_first_token", "From a request's arrival to its first token.")
        self._inter_token_latency = histogram("inter_token_latency", "Between two tokens of an answer.")
        self._e2e_request_latency = histogram("e2e_request_latency", "From a request's arrival to its last token.")
        self._loaded = gauge("model_loaded", "1 while the model is loaded.", "model")
        self._loads = counter("model_loads", "Times that the model was loaded.", "model")
        self._load_failures = counter("model_load_failures", "Times that it failed to load, or had no room.", "model")
        self._responses = counter("http_responses", "Responses, probes aside. 499 is a client that left.", "status")
        self._rejections = counter("http_rejections", "Responses with the status 429, by their code.", "reason")
        self._requests = counter("requests", "Responses, by the name of the caller's key.", "key", "status")
        self._tokens = counter("tokens", "Tokens, as in usage: prompt, cached or completion.", "key", "model", "kind")
        # Every diagnostic but the mask report counts as heavy, and those run one at a time.
        self.diagnostics_running = gauge("diagnostics_running", "1 while a heavy diagnostic slows steps.")
        self.request_memory_bytes = gauge("request_memory_bytes", "Memory held by open requests and answers.")

    def of_model(self, name: str) -> ModelMetrics:
        """Return a model's series. From the first call on, a scrape shows them, as 0 at first."""
        return ModelMetrics(
            prompt_tokens=self._prompt_tokens.labels(name),
            generation_tokens=self._generation_tokens.labels(name),
            encoded_texts=self._encoded_texts.labels(name),
            request_success={reason: self._request_success.labels(name, reason) for reason in ("stop", "length")},
            time_to_first_token=self._time_to_first_token.labels(name),
            inter_token_latency=self._inter_token_latency.labels(name),
            e2e_request_latency=self._e2e_request_latency.labels(name),
            loaded=self._loaded.labels(name),
            loads=self._loads.labels(name),
            load_failures=self._load_failures.labels(name),
        )

    def count_tokens(self, job: Job, model: str) -> None:
        """Have a job's tokens added to the counters of its key and of a model, as it uses them."""
        of_model = self.of_model(model)
        of_key = {
            kind: self._tokens.labels(job.caller.name, model, kind) for kind in ("prompt", "cached", "completion")
        }

        def count(added: TokenCounts) -> None:
            of_model.prompt_tokens.inc(added.prompt_tokens)
            of_model.generation_tokens.inc(added.completion_tokens)
            of_key["prompt"].inc(added.prompt_tokens)
            of_key["cached"].inc(added.cached_tokens)
            of_key["completion"].inc(added.completion_tokens)

        job.tokens.listeners.append(count)

    def count_response(self, job: Job, log: RequestLog) -> None:
        self._responses.labels(log.status).inc()
        self._requests.labels(job.caller.name, log.status).inc()
        if log.status == HTTPStatus.TOO_MANY_REQUESTS:
            self._rejections.labels(log.reason).inc()

    def render(self, by_key: bool) -> bytes:
        """Return the metrics in Prometheus's text format, with or without the series that name a key."""
        return generate_latest(self._registry) + (generate_latest(self._by_key) if by_key else b"")

    def collect(self) -> Iterator[Metric]:
        running = _gauge("num_requests_running", "Sequences that hold pages.")
        waiting = _gauge("num_requests_waiting", "Sequences in the queue, and requests being prepared.")
        usage = _gauge("kv_cache_usage_perc", "The share of pages held by live requests, 0 to 1.")
        queries = _counter("prefix_cache_queries", "Prompt tokens looked up.")
        hits = _counter("prefix_cache_hits", "Prompt tokens found cached.")
        preemptions = _counter("num_preemptions", "Sequences preempted for lack of pages or slots.")
        drafted = _counter("spec_decode_num_draft_tokens", "Draft tokens verified.")
        accepted = _counter("spec_decode_num_accepted_tokens", "Draft tokens accepted.")
        for name, engine, num_preparing in self.engine_statuses():
            scheduler = engine.scheduler
            running.add_metric([name], len(scheduler.running))
            waiting.add_metric([name], len(scheduler.waiting) + num_preparing)
            usage.add_metric([name], scheduler.kv_cache.usage)
            queries.add_metric([name], scheduler.stats.prefix_cache_queries)
            hits.add_metric([name], scheduler.stats.prefix_cache_hits)
            preemptions.add_metric([name], scheduler.stats.preemptions)
            drafted.add_metric([name], engine.speculator.num_draft_tokens)
            accepted.add_metric([name], engine.speculator.num_accepted_tokens)
        yield from (running, waiting, usage, queries, hits, preemptions, drafted, accepted)


def _gauge(name: str, help: str) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"latentserve_{name}", help, labels=["model"])


def _counter(name: str, help: str) -> CounterMetricFamily:
    return CounterMetricFamily(f"latentserve_{name}", help, labels=["model"])
