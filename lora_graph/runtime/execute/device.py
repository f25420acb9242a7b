"""Arrays on a GPU. ONNX Runtime has no views of them, so small graphs of the bundle's move rows."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache

import numpy as np
import onnxruntime as ort

from lora_graph.errors import InputError, RankError
from lora_graph.manifest.device import BEST_FILE, cut_file, stack_file
from lora_graph.runtime.bundle import Bundle
from lora_graph.runtime.execute.buffers import view
from lora_graph.runtime.execute.gpus import Gpu, lacks_memory
from lora_graph.runtime.execute.sessions import open_session


@dataclass(frozen=True)
class DeviceArray:
    """Only `np.asarray` brings its values to the host."""

    device: "Device"
    value: ort.OrtValue

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.value.shape())

    @property
    def dtype(self) -> str:
        name = self.value.data_type().removeprefix("tensor(").removesuffix(")")
        return {"float": "float32", "double": "float64"}.get(name, name)

    def copy(self) -> "DeviceArray":
        return self.device.cut(self, [0], self.shape[:1])

    def __array__(self, dtype: object = None, copy: object = None) -> np.ndarray:
        return self.device.download(self)


Value = np.ndarray | DeviceArray


class Device:
    def __init__(self, bundle: Bundle, gpu: Gpu, threads: int | None) -> None:
        self.gpu = gpu
        files = [BEST_FILE]
        for dtype in bundle.manifest.state_dtypes:
            files += cut_file(dtype), stack_file(dtype)
        self._graphs = {file: open_session(bundle.path / file, threads, gpu) for file in files}
        self._zero: Callable[[int, str], DeviceArray] = cache(
            lambda ndim, dtype: self.upload(np.zeros([1] * ndim, dtype))
        )
        self._check()

    def upload(self, array: np.ndarray) -> DeviceArray:
        with self._allocating():
            value = self.gpu.allocate(self._graphs[BEST_FILE], array.shape, array.dtype.type)
            value.update_inplace(array)
        return DeviceArray(self, value)

    def placed(self, array: Value) -> DeviceArray:
        return array if isinstance(array, DeviceArray) else self.upload(array)

    def download(self, array: DeviceArray) -> np.ndarray:
        binding = self._graphs[BEST_FILE].io_binding()  # The one way that both providers have.
        binding.bind_ortvalue_output("best", array.value)
        return binding.copy_outputs_to_cpu()[0]

    def zeros(self, shape: Sequence[int], dtype: str) -> DeviceArray:
        return self.cut(self._zero(len(shape), dtype), [0], [1], shape)

    def cut(
        self,
        array: DeviceArray,
        starts: Sequence[int],
        stops: Sequence[int],
        shape: Sequence[int] | None = None,
    ) -> DeviceArray:
        """A copy of a box on the first axes, which zeros then fill up to `shape`."""
        sizes = np.array(array.shape)
        sizes[: len(starts)] = np.subtract(stops, starts)
        pads = np.concatenate([0 * sizes, (sizes if shape is None else shape) - sizes])
        box = {"starts": np.array(starts), "stops": np.array(stops), "pads": pads}
        return self._run(cut_file(array.dtype), x=array, **box)

    def stack(self, arrays: Sequence[DeviceArray]) -> DeviceArray:
        """One after another, on the first axis."""
        if len(arrays) == 1:
            return arrays[0]
        half = len(arrays) // 2
        first, second = self.stack(arrays[:half]), self.stack(arrays[half:])
        return self._run(stack_file(first.dtype), first=first, second=second)

    def best(self, logits: DeviceArray, count: int) -> np.ndarray:
        """Of the first `count` columns, each place's largest, and -inf for all else."""
        best = self.download(self._run(BEST_FILE, logits=logits, count=np.array([count])))
        column, score, total = np.split(best, 3, -1)
        # A device may pass over a NaN as it compares, but not as it adds.
        sound = ~np.isnan(total) & (column < count)
        sparse = np.full(logits.shape, -np.inf, np.float32)
        columns = np.where(sound, column, 0).astype(np.int64)
        np.put_along_axis(sparse, columns, np.where(sound, score, np.nan), -1)
        return sparse

    def run(
        self,
        session: ort.InferenceSession,
        feeds: dict[str, Value],
        outputs: dict[str, DeviceArray | bool],
    ) -> list[Value]:
        """Each output goes into the array given, or to a new one: on the device if True."""
        binding = session.io_binding()
        with self._allocating():
            for name, x in feeds.items():
                binding.bind_ortvalue_input(
                    name, x.value if isinstance(x, DeviceArray) else view(x)
                )
            for name, place in outputs.items():
                if isinstance(place, DeviceArray):
                    binding.bind_ortvalue_output(name, place.value)
                else:
                    binding.bind_output(name, *(self.gpu.memory if place else ()))
            session.run_with_iobinding(binding)
        binding.clear_binding_inputs()  # The results keep it alive, and it would keep these.
        return [
            DeviceArray(self, value) if place else value.numpy()
            for value, place in zip(binding.get_outputs(), outputs.values(), strict=True)
        ]

    def _check(self) -> None:
        """The stored probes reach neither the moving of rows nor the choice of a token."""
        data = np.random.default_rng(0).integers(99, size=(3, 2, 5, 8))
        logits = data.reshape(2, 1, -1).astype(np.float32)
        best = self.best(self.upload(logits), 100)
        sound = np.array_equal(best.argmax(-1), logits[..., :100].argmax(-1))
        for dtype in (x for x in ("float16", "float32") if cut_file(x) in self._graphs):
            rows = self.upload(data.astype(dtype))
            moved = self.stack([self.cut(rows, [1, 0, 0], [2, 2, 3], [1, 2, 5, 8]), rows])
            expected = np.concatenate([data[1:2] * (np.arange(5) < 3)[:, None], data])
            sound &= np.array_equal(moved, expected)
        if not sound:
            raise InputError(
                f"{self.gpu.name} copies or compares arrays wrongly on this device. Update the "
                "device's driver and ONNX Runtime, or use another provider."
            )

    def _run(self, file: str, **feeds: Value) -> DeviceArray:
        session = self._graphs[file]
        (result,) = self.run(session, feeds, {session.get_outputs()[0].name: True})
        assert isinstance(result, DeviceArray)
        return result

    @contextmanager
    def _allocating(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # ONNX Runtime's errors share no narrower base.
            if not lacks_memory(error):
                raise
            raise RankError(
                f"{self.gpu.label} has too little memory for this step. Lower --kv-cache-mb, "
                "--prefix-cache-mb or --max-batch, or export with a lower --precision or more "
                "--ranks."
            ) from error
