"""What `/metrics` reports. Replies are counted as they end, so a token costs nothing here."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from tilewright.llm.engine.engine import Engine
from tilewright.server.dispatch import Job

_SECONDS = [unit * 10.0**power for power in range(-3, 3) for unit in (1, 2.5, 5)]


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self.requests = self._counter("requests", "HTTP requests to the model.", "path", "status")
        self._replies = self._counter("replies", "Replies that have ended.", "finish_reason")
        self._prompt = self._counter("prompt_tokens", "Tokens of prompts, cached or not.")
        self._cached = self._counter("cached_tokens", "Tokens of prompts that were found in the KV cache.")
        self._generated = self._counter("generated_tokens", "Tokens that were generated.")
        self._drafted = self._counter("drafted_tokens", "Guessed tokens that were checked.")
        self._accepted = self._counter("accepted_tokens", "Guessed tokens that were right.")
        self._first = self._histogram("time_to_first_token", "From a request's arrival to its first token.")
        self._each = self._histogram("time_per_output_token", "A reply's mean time between tokens.")
        self._whole = self._histogram("reply", "From a request's arrival to its last token.")

    def watch(self, engine: Engine) -> None:
        self.registry.register(_EngineCollector(engine))

    def record(self, job: Job, arrived: float) -> None:
        for generation in job.generations:
            request, completion = generation.request, generation.completion
            self._replies.labels(completion.finish_reason if completion else "error" if job.error else "abort").inc()
            # The first is when the prefill began.
            if times := list(request.times):
                self._prompt.inc(len(request.prompt))
                self._cached.inc(request.cached_tokens)
                self._generated.inc(len(times) - 1)
                self._drafted.inc(request.drafted_tokens)
                self._accepted.inc(request.accepted_tokens)
            if len(times) > 1:
                self._first.observe(times[1] - arrived)
                self._whole.observe(times[-1] - arrived)
            if len(times) > 2:
                self._each.observe((times[-1] - times[1]) / (len(times) - 2))

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"tilewright_{name}", meaning, labels, registry=self.registry)

    def _histogram(self, name: str, meaning: str) -> Histogram:
        return Histogram(f"tilewright_{name}_seconds", meaning, buckets=_SECONDS, registry=self.registry)


class _EngineCollector(Collector):
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def collect(self) -> Iterator[Metric]:
        now = self._engine.statistics
        yield GaugeMetricFamily("tilewright_running", "Replies in the batch.", now.running)
        yield GaugeMetricFamily("tilewright_waiting", "Replies that wait to join the batch.", now.waiting)
        yield GaugeMetricFamily("tilewright_kv_cache_bytes", "The size of the KV cache.", now.cache_bytes)
        yield GaugeMetricFamily("tilewright_kv_cache_held_bytes", "The part that replies hold.", now.held_bytes)
        yield CounterMetricFamily("tilewright_preemptions", "Replies put back for want of pages.", now.preemptions)
