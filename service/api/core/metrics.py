"""Prometheus metrics, under vLLM's names."""

from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from latentserve.service.engine.engine import Engine

SECONDS = (0.002, 0.005, 0.01, 0.02, 0.04, 0.08, 0.15, 0.3, 0.6, 1, 2.5, 5, 10, 20, 40, 80, 160, 640)


class Metrics:
    def __init__(self, preparing: Callable[[], int]) -> None:
        self.preparing = preparing
        self.registry = registry = CollectorRegistry()
        self.engine: Engine | None = None
        ProcessCollector(registry=registry)
        registry.register(self)

        def counter(name: str, help: str, *labels: str) -> Counter:
            return Counter(f"latentserve_{name}", help, labels, registry=registry)

        def histogram(name: str, help: str) -> Histogram:
            return Histogram(f"latentserve_{name}_seconds", help, buckets=SECONDS, registry=registry)

        self.prompt_tokens = counter("prompt_tokens", "Prompt tokens, cached or not.")
        self.generation_tokens = counter("generation_tokens", "Generated tokens.")
        self.encoded = counter("encoded_texts", "Texts that were embedded, and documents that were ranked.")
        self.successes = counter("request_success", "Answers that finished.", "finished_reason")
        self.responses = counter("http_responses", "Responses, probes aside. 499 is a client that left.", "status")
        self.first_token = histogram("time_to_first_token", "From a request's arrival to its first token.")
        self.inter_token = histogram("inter_token_latency", "Between two tokens of an answer.")
        self.end_to_end = histogram("e2e_request_latency", "From a request's arrival to its last token.")
        self.diagnostics = Gauge(
            "latentserve_diagnostics_running", "1 while a heavy one slows steps.", registry=registry
        )
        self.held = Gauge("latentserve_request_memory_bytes", "Held by open requests and answers.", registry=registry)
        for reason in ("stop", "length"):
            self.successes.labels(reason)

    def collect(self) -> Iterator[Metric]:
        if self.engine is None:
            return
        scheduler, gauge, counter = self.engine.scheduler, GaugeMetricFamily, CounterMetricFamily
        waiting, speculator = len(scheduler.waiting) + self.preparing(), self.engine.speculator
        for family, name, help, value in (
            (gauge, "num_requests_running", "Sequences that hold pages.", len(scheduler.running)),
            (gauge, "num_requests_waiting", "Sequences in the queue, and requests being prepared.", waiting),
            (
                gauge,
                "kv_cache_usage_perc",
                "The share of pages held by live requests, 0 to 1.",
                scheduler.kv_cache.usage,
            ),
            (counter, "prefix_cache_queries", "Prompt tokens looked up.", scheduler.stats.prefix_cache_queries),
            (counter, "prefix_cache_hits", "Prompt tokens found cached.", scheduler.stats.prefix_cache_hits),
            (counter, "num_preemptions", "Sequences put back for lack of pages.", scheduler.stats.preemptions),
            (counter, "spec_decode_num_draft_tokens", "Guessed tokens that were run.", speculator.num_draft_tokens),
            (
                counter,
                "spec_decode_num_accepted_tokens",
                "Guessed tokens that were right.",
                speculator.num_accepted_tokens,
            ),
        ):
            yield family(f"latentserve_{name}", help, value)
