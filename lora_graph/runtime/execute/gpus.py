"""The two providers that keep a model on a GPU. All that differs between them is here."""

import ctypes
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import ClassVar

import onnxruntime as ort

from lora_graph.errors import InputError
from lora_graph.manifest import Manifest
from lora_graph.runtime.execute.providers import CPU, Provider

CUDA, WEBGPU = "CUDAExecutionProvider", "WebGpuExecutionProvider"

# Left to the CPU, these would take a state or a matrix across at every step.
_RESIDENT = {"GroupQueryAttention", "LinearAttention", "MatMulNBits"}
_NO_MEMORY = re.compile(
    "out.?of.?(device.?)?memory|failed to allocate|alloc_failed|available memory of|"
    "exceeds the max buffer size|too many storage buffers|narrowing_error",  # all: one array's size
    re.IGNORECASE,
)


def lacks_memory(error: Exception) -> bool:
    """ONNX Runtime tells its errors apart only by their words."""
    return bool(_NO_MEMORY.search(str(error)))


@dataclass(frozen=True)
class Gpu(Provider):
    selector: ClassVar[str]  # the option that picks a device
    defaults: ClassVar[dict[str, str]]

    @property
    def index(self) -> int:
        return int(self.options.get(self.selector, 0))

    @property
    def label(self) -> str:
        return f"Device {self.index} of {self.name}"

    @property
    def memory(self) -> tuple[str, int]:
        """As IOBinding names it."""
        raise NotImplementedError

    def allocate(self, session: ort.InferenceSession, *shape_and_type: object) -> ort.OrtValue:
        """An array that every session of this device may read."""
        raise NotImplementedError

    def memory_size(self) -> int | None:
        """In bytes, if the provider can tell."""
        return None

    def check_bundle(self, manifest: Manifest) -> None:
        if manifest.target != "gpu":
            raise InputError(
                f"The bundle was exported for the CPU, with operators that {self.name} lacks. "
                "Export it again with --target gpu, or leave the provider out."
            )

    def check_room(self, weights: int) -> None:
        if (size := self.memory_size()) is not None and weights >= size:
            raise self._too_small(f"it has {size >> 20} MB, and the weights take {weights >> 20}")

    def open(self, model: Path, options: ort.SessionOptions) -> ort.InferenceSession:
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        try:
            session = self._open(model, options)
        except Exception as error:  # ONNX Runtime's errors share no narrower base.
            if lacks_memory(error):
                raise self._too_small(str(error).strip().splitlines()[0]) from error
            if "CreateProvider" in str(error) or "provider option" in str(error):
                raise InputError(
                    f"{self.name} cannot start: {str(error).strip()}. Check its options and the "
                    "device's driver."
                ) from error
            raise
        parts = (x for x in session.get_provider_graph_assignment_info() if x.ep_name == CPU)
        if left := _RESIDENT.intersection(n.op_type for part in parts for n in part.get_nodes()):
            raise InputError(
                f"{self.name} has no kernel for this bundle's {min(left)}. Upgrade ONNX Runtime, "
                "export with another --precision, or use another provider."
            )
        return session

    def _open(self, model: Path, options: ort.SessionOptions) -> ort.InferenceSession:
        return super().open(model, options)

    def _too_small(self, cause: str) -> InputError:
        return InputError(
            f"{self.label} has too little memory for the model ({cause}). Export with a lower "
            "--precision, or with more --ranks and run each on its own device under mpiexec."
        )

    def _too_few(self, cause: str) -> InputError:
        return InputError(
            f"{self.name} has no device {self.index} on this host ({cause}). Each of a host's "
            f"ranks takes its own: start fewer there, or let them share one with "
            f"--provider-option {self.selector}=0."
        )


class WebGpu(Gpu):
    selector = "adapterIndex"
    defaults = {"enableMatmulFp32Accumulation": "1"}  # It reaches MatMulNBits, but not MatMul.

    @property
    def memory(self) -> tuple[str, int]:
        return "webgpu", 0  # A process has one device, whichever adapter that is.

    def allocate(self, session: ort.InferenceSession, *shape_and_type: object) -> ort.OrtValue:
        return session.create_ortvalue_from_shape_and_type(*shape_and_type, *self.memory)

    @property
    def widest_step(self) -> int | None:
        """From 32 tokens on another kernel runs, which is wrong on Mesa's software adapter."""
        return 31 if self._device.device.type == ort.OrtHardwareDeviceType.CPU else None

    @property
    def _device(self) -> ort.OrtEpDevice:
        return next(device for device in ort.get_ep_devices() if device.ep_name == self.name)

    def check_bundle(self, manifest: Manifest) -> None:
        super().check_bundle(manifest)
        if manifest.precision == "fp16":
            raise InputError(
                "WebGPU rounds an fp16 product's sum at every term, which loses more than int8 "
                "does there. Export with --precision int8 or fp32, or use --provider cuda."
            )
        if manifest.decoder and manifest.decoder.refill_at and self.widest_step:
            raise InputError(
                "The model's rope depends on a prompt's length, and a software adapter cannot take "
                "a long prompt in one step. Use a real GPU, or leave the provider out."
            )
        if manifest.decoder and manifest.decoder.capped_attention:
            raise InputError(
                "The model caps its attention scores, and WebGPU's kernel ignores the cap. Use "
                "--provider cuda, or leave the provider out."
            )

    def _open(self, model: Path, options: ort.SessionOptions) -> ort.InferenceSession:
        if not options.has_providers():
            options.add_provider_for_devices([self._device], dict(self.options))
        try:
            return ort.InferenceSession(model, options, enable_fallback=False)
        except Exception as error:  # ONNX Runtime's errors share no narrower base.
            if found := re.search(r"enumerated (\d+) adapter", str(error)):
                raise self._too_few(f"it has {found[1]}") from error
            if "Failed to get a WebGPU adapter" in str(error):
                raise InputError("WebGPU finds no adapter. Install the device's driver.") from error
            if "already initialized with adapterIndex" in str(error):
                raise InputError(
                    "This process already uses WebGPU with another adapterIndex, and can have only "
                    "one. Give the same options again, or load in another process."
                ) from error
            raise


class Cuda(Gpu):
    selector = "device_id"
    # TF32 would round an fp32 product's inputs to ten bits, and a search for the best convolution
    # would start again for each new length.
    defaults = {"use_tf32": "0", "cudnn_conv_algo_search": "HEURISTIC"}

    @property
    def memory(self) -> tuple[str, int]:
        return "cuda", self.index

    def allocate(self, session: ort.InferenceSession, *shape_and_type: object) -> ort.OrtValue:
        return ort.OrtValue.ortvalue_from_shape_and_type(*shape_and_type, *self.memory)

    def memory_size(self) -> int:
        sizes = _cuda_memories()
        if not sizes:
            raise InputError("CUDA finds no device. Install NVIDIA's driver, or check nvidia-smi.")
        if self.index >= len(sizes):
            raise self._too_few(f"it has {len(sizes)}")
        return sizes[self.index]

    def check_bundle(self, manifest: Manifest) -> None:
        super().check_bundle(manifest)
        states = (state for shard in manifest.shards for state in shard.states)
        if any(state.kind == "appended" and state.dtype == "float32" for state in states):
            raise InputError(
                "CUDA's cached attention has no kernel for fp32. Export the bundle again with "
                "--precision fp16, int8 or int4; or, if its attention has a bias such as ALiBi, "
                "which keeps it in fp32, use --provider webgpu."
            )

    def _open(self, model: Path, options: ort.SessionOptions) -> ort.InferenceSession:
        _preload()
        return super()._open(model, options)


def on_device(provider: Provider, place: int | None) -> Provider:
    """A GPU's provider takes the device of a rank's `place` on its host, unless told otherwise."""
    kind = {CUDA: Cuda, WEBGPU: WebGpu}.get(provider.name)
    if kind is None:
        return provider
    options = kind.defaults | ({} if place is None else {kind.selector: str(place)})
    options |= provider.options
    if not (index := options.get(kind.selector, "0")).isdecimal():
        raise InputError(f"{kind.selector} is {index!r}. Give a device's number, from 0.")
    return kind(provider.name, options)


@cache
def _preload() -> None:
    ort.preload_dlls()  # CUDA's libraries, where pip has installed them


@cache
def _cuda_memories() -> list[int]:
    """The size of each visible device's, from the driver: ONNX Runtime does not tell."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return []
    count, device, size, sizes = ctypes.c_int(), ctypes.c_int(), ctypes.c_size_t(), []
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return []
    for index in range(count.value):
        driver.cuDeviceGet(ctypes.byref(device), index)
        driver.cuDeviceTotalMem_v2(ctypes.byref(size), device)
        sizes.append(size.value)
    return sizes
