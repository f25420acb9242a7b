"""What /metrics tells Prometheus."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from lora_graph.runtime.server.service import Service

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)


class Metrics:
    def __init__(self, service: Service) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        ours: dict = {"namespace": "lora_graph", "registry": self.registry}
        self.requests = Counter("requests", "Requests to generate", ["status"], **ours)
        self.finished = Counter("sequences", "Sequences that ended", ["reason"], **ours)
        self.prompt_tokens = Counter("prompt_tokens", "Tokens in prompts", **ours)
        self.cached_tokens = Counter("cached_tokens", "Prompt tokens that were reused", **ours)
        self.generated_tokens = Counter("generated_tokens", "Tokens generated", **ours)
        self.first_token = Histogram(
            "first_token_seconds", "From arrival to the first token", buckets=_SECONDS, **ours
        )
        self.duration = Histogram(
            "sequence_seconds", "From arrival to the last token", buckets=_SECONDS, **ours
        )
        engine = service.model.engine
        running = Gauge("requests_running", "Sequences in the batch", **ours)
        running.set_function(lambda: engine.running)
        waiting = Gauge("requests_waiting", "Sequences in the queue", **ours)
        waiting.set_function(lambda: max(0, service.load - engine.running))
