"""What /metrics tells Prometheus."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from lora_graph.runtime.server.limits import Room
from lora_graph.runtime.server.service import Service

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)


class Metrics(Collector):
    def __init__(self, service: Service, room: Room) -> None:
        self._service, self._room, self.registry = service, room, CollectorRegistry()
        ProcessCollector(registry=self.registry)
        ours: dict = {"namespace": "lora_graph", "registry": self.registry}
        self.requests = Counter("requests", "POST requests", ["status"], **ours)
        self.models = Counter("model_requests", "Requests for each model", ["model"], **ours)
        self.finished = Counter("sequences", "Sequences that ended", ["reason"], **ours)
        self.prompt_tokens = Counter("prompt_tokens", "Tokens in prompts", **ours)
        self.cached_tokens = Counter(
            "cached_tokens", "Prompt tokens reused under a cache_salt or prompt_cache_key", **ours
        )
        self.generated_tokens = Counter("generated_tokens", "Tokens generated", **ours)
        self.first_token = Histogram(
            "first_token_seconds", "From arrival to the first token", buckets=_SECONDS, **ours
        )
        self.duration = Histogram(
            "sequence_seconds", "From arrival to the last token", buckets=_SECONDS, **ours
        )
        self.registry.register(self)

    def collect(self) -> Iterator[Metric]:
        room, running = self._room, self._service.running
        waiting = max(0, room.places.used - running) + room.bodies.used
        for name, meaning, value in [
            ("requests_running", "Sequences in the batch", running),
            ("requests_waiting", "Sequences and large bodies in the queue", waiting),
            ("body_bytes", "Large bodies being read", room.body_bytes.used),
            ("request_bytes", "Memory set aside for requests and replies", room.memory.used),
        ]:
            yield GaugeMetricFamily(f"lora_graph_{name}", meaning, value)
        adapters = GaugeMetricFamily(
            "lora_graph_adapter_info", "The kept adapters", labels=["name", "version"]
        )
        for name, adapter in self._service.model.adapters.items():
            adapters.add_metric([name, adapter.version], 1)
        yield adapters
        reloads = CounterMetricFamily("lora_graph_reloads", "Reloads", labels=["outcome"])
        for outcome, count in self._service.reloads.items():
            reloads.add_metric([outcome], count)
        yield reloads
