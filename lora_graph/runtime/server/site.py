"""What the endpoints share: the model under its names, the budgets, and the way to the service."""

import itertools
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from lora_graph.errors import InputError
from lora_graph.runtime.execute.factors import Adapter
from lora_graph.runtime.server.call import Call
from lora_graph.runtime.server.errors import ApiError, invalid
from lora_graph.runtime.server.job import Job
from lora_graph.runtime.server.limits import AUDIO_BODY, BODY, Room, Settings
from lora_graph.runtime.server.metrics import Metrics
from lora_graph.runtime.server.service import Report, Service
from lora_graph.runtime.server.work import Order


class Site:
    def __init__(self, service: Service, settings: Settings) -> None:
        usual = AUDIO_BODY if service.model.manifest.speech else BODY
        settings = replace(settings, max_body=settings.max_body or usual)
        self.service, self.settings, self.model = service, settings, service.model
        if settings.model_name in self.model.adapters:
            raise InputError(
                f"The model and a kept adapter are both called {settings.model_name!r}. "
                "Give the model another name with --model-name."
            )
        self.started, self.room = int(time.time()), Room(settings)
        self.metrics = Metrics(service, self.room)
        self._numbers = itertools.count()
        self._jobs: dict[int, Job] = {}

    def models(self) -> dict[str, Adapter | None]:
        """The model's own name stays its own, even if a reload brings an adapter so called."""
        itself = {self.settings.model_name: None}
        return {**itself, **self.model.adapters, **itself}

    def adapter(self, call: Call, name: str | None) -> Adapter | None:
        """The adapter that a request's `model` means."""
        models, name = self.models(), name or self.settings.model_name
        if name not in models:
            message = f"There is no model {name[:200]!r}. Choose from {', '.join(models)}."
            raise ApiError(404, message, "model_not_found", "model")
        call.notes["model"] = name
        return models[name]

    def name(self, adapter: Adapter | None) -> str:
        return adapter.name if adapter else self.settings.model_name

    def fingerprint(self, adapter: Adapter | None) -> str:
        export_id = self.model.manifest.export_id
        return f"{export_id}+{adapter.version}" if adapter else export_id

    def require(self, ability: object, verb: str) -> None:
        if not ability:
            message = f"The model {self.settings.model_name!r} cannot {verb}."
            raise ApiError(400, message, "unsupported_endpoint", "model")

    def submit(
        self, call: Call, order: Order, take: Callable[[Any], object], places: int, memory: int
    ) -> Job:
        """The order, with its places in the queue and its memory, lasts as long as the call."""
        if memory > self.room.memory.size:
            raise invalid(
                f"The request and its reply may take {memory >> 20} MB, and the server allows "
                f"{self.room.memory.size >> 20}. Send fewer inputs, or ask for fewer tokens, "
                "choices or logprobs."
            )
        call.held.enter_context(self.room.places.holding(places))
        call.held.enter_context(self.room.memory.holding(memory))
        number = next(self._numbers)
        job = self._jobs[number] = Job(take)
        call.held.callback(self._withdraw, number)
        self.service.submit(number, order)
        return job

    def hear(self, reports: list[Report]) -> None:
        for report in reports:
            if job := self._jobs.get(report.number):
                job.hear(report)

    def _withdraw(self, number: int) -> None:
        if not self._jobs.pop(number).done:
            self.service.cancel(number)
