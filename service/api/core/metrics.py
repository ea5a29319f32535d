"""Prometheus metrics, under vLLM's names."""

from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from latentserve.service.engine.engine import Engine

LATENCY_BUCKETS = (0.002, 0.005, 0.01, 0.02, 0.04, 0.08, 0.15, 0.3, 0.6, 1, 2.5, 5, 10, 20, 40, 80, 160, 640)


class Metrics:
    """The server's metrics. Routes update the attributes, and `collect` reads the engine's counts at each scrape."""

    def __init__(self, num_preparing: Callable[[], int]) -> None:
        self.num_preparing = num_preparing  # requests that have not reached the engine yet
        self.engine: Engine | None = None  # until it has loaded
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self.registry.register(self)

        def counter(name: str, help: str, *labels: str) -> Counter:
            return Counter(f"latentserve_{name}", help, labels, registry=self.registry)

        def histogram(name: str, help: str) -> Histogram:
            return Histogram(f"latentserve_{name}_seconds", help, buckets=LATENCY_BUCKETS, registry=self.registry)

        def gauge(name: str, help: str) -> Gauge:
            return Gauge(f"latentserve_{name}", help, registry=self.registry)

        self.prompt_tokens = counter("prompt_tokens", "Prompt tokens, cached or not.")
        self.generation_tokens = counter("generation_tokens", "Generated tokens.")
        self.encoded_texts = counter("encoded_texts", "Texts that were embedded, and documents that were ranked.")
        self.request_success = counter("request_success", "Answers that finished.", "finished_reason")
        self.http_responses = counter("http_responses", "Responses, probes aside. 499 is a client that left.", "status")
        self.time_to_first_token = histogram("time_to_first_token", "From a request's arrival to its first token.")
        self.inter_token_latency = histogram("inter_token_latency", "Between two tokens of an answer.")
        self.e2e_request_latency = histogram("e2e_request_latency", "From a request's arrival to its last token.")
        # Every diagnostic but the mask report counts as heavy, and those run one at a time.
        self.diagnostics_running = gauge("diagnostics_running", "1 while a heavy diagnostic slows steps.")
        self.request_memory_bytes = gauge("request_memory_bytes", "Memory held by open requests and answers.")
        for reason in ("stop", "length"):
            self.request_success.labels(reason)  # so that a scrape shows 0 before the first

    def collect(self) -> Iterator[Metric]:
        if self.engine is None:
            return
        scheduler = self.engine.scheduler
        speculator = self.engine.speculator
        stats = scheduler.stats
        usage = scheduler.kv_cache.usage
        num_waiting = len(scheduler.waiting) + self.num_preparing()
        yield _gauge("num_requests_running", "Sequences that hold pages.", len(scheduler.running))
        yield _gauge("num_requests_waiting", "Sequences in the queue, and requests being prepared.", num_waiting)
        yield _gauge("kv_cache_usage_perc", "The share of pages held by live requests, 0 to 1.", usage)
        yield _counter("prefix_cache_queries", "Prompt tokens looked up.", stats.prefix_cache_queries)
        yield _counter("prefix_cache_hits", "Prompt tokens found cached.", stats.prefix_cache_hits)
        yield _counter("num_preemptions", "Sequences preempted for lack of pages.", stats.preemptions)
        yield _counter("spec_decode_num_draft_tokens", "Draft tokens verified.", speculator.num_draft_tokens)
        yield _counter("spec_decode_num_accepted_tokens", "Draft tokens accepted.", speculator.num_accepted_tokens)


def _gauge(name: str, help: str, value: float) -> Metric:
    return GaugeMetricFamily(f"latentserve_{name}", help, value)


def _counter(name: str, help: str, value: float) -> Metric:
    return CounterMetricFamily(f"latentserve_{name}", help, value)
