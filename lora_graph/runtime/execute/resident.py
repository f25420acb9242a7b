"""Stages and factors whose values stay on a GPU."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import onnxruntime as ort

from lora_graph.runtime.execute.device import Device
from lora_graph.runtime.execute.factors import RESIDENT, Adapter, Factors
from lora_graph.runtime.execute.stage import OpenStage


class DeviceStage(OpenStage):
    """An output stays where it was computed: a size on the host, and all else on the device."""

    def __init__(
        self, session: ort.InferenceSession, key: Callable[[str], str], device: Device
    ) -> None:
        super().__init__(session, key)
        self._device = device
        self._stays = [x.name != "Cpu" for x in session.get_output_memory_infos()]

    def run(self, values: dict[str, Any], into: dict[str, Any], *_: object) -> Callable[[], object]:
        feeds = {name: values[key] for key, name in self.inputs.items() if key in values}
        places = zip(self.outputs.items(), self._stays, strict=True)
        outputs = {name: into.get(key, stays) for (key, name), stays in places}
        results = self._device.run(self.session, feeds, outputs)
        values.update(zip(self.outputs, results, strict=True))
        return NotImplemented  # An input is copied as it is bound, so no run can be repeated.


class DeviceFactors(Factors):
    """They are sent once for an adapter, and once for each new mixture of rows."""

    def __init__(self, by_row: bool, device: Device) -> None:
        super().__init__(by_row)

        def send(first_row: int, adapters: tuple[Adapter | None, ...]) -> dict[str, Any]:
            factors = Factors.feeds(self, first_row, adapters)
            return {
                name: x if x.dtype == "int64" else device.upload(x) for name, x in factors.items()
            }

        self._alone, self._mixed = lru_cache(RESIDENT)(send), lru_cache(2)(send)

    def feeds(self, first_row: int, adapters: Sequence[Adapter | None]) -> dict[str, Any]:
        if len(set(adapters)) > 1:
            return self._mixed(first_row, tuple(adapters))
        return self._alone(0, (adapters[0],))
