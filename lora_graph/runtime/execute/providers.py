"""ONNX Runtime's execution providers: finding one, and what it can be trusted with."""

import importlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import onnxruntime as ort

from lora_graph.errors import InputError
from lora_graph.manifest import Manifest

CPU = "CPUExecutionProvider"

_INSTALLS = {
    "webgpu": "pip install onnxruntime-ep-webgpu",
    "cuda": "pip uninstall -y onnxruntime onnxruntime-gpu && "
    "pip install 'onnxruntime-gpu[cuda,cudnn]'",
}


@dataclass(frozen=True)
class Provider:
    """It goes ahead of the CPU, which takes whatever it has no kernel for."""

    name: str = CPU
    options: Mapping[str, str] = field(default_factory=dict)

    @property
    def widest_step(self) -> int | None:
        """The most new tokens for which its cached attention is right."""
        return None

    def check_bundle(self, manifest: Manifest) -> None:
        """Refuse what it is known not to run rightly. `load` then tries the rest."""

    def open(self, model: Path, options: ort.SessionOptions) -> ort.InferenceSession:
        providers = [(self.name, dict(self.options)), CPU][: 1 + (self.name != CPU)]
        session = ort.InferenceSession(model, options, providers, enable_fallback=False)
        if self.name not in session.get_providers():  # It only logs why, and goes on without.
            raise InputError(
                f"{self.name} did not start; ONNX Runtime's log gives the cause. Check its driver "
                "and libraries, or leave the provider out."
            )
        return session


def find_provider(name: str | None, options: Mapping[str, object] | None) -> Provider:
    """`name` may lack its "ExecutionProvider". An installed plugin of that name is registered."""
    short = _short(str(name or CPU))
    if short not in _available():
        _register_plugin(short)
    if short not in _available():
        install = f"with `{_INSTALLS[short]}`" if short in _INSTALLS else "that has it"
        raise InputError(
            f"This build of onnxruntime has no provider {name!r}. Choose from "
            f"{', '.join(_available().values())}, or install the package {install}."
        )
    if not isinstance(options or {}, Mapping):
        raise InputError(f"The provider's options are {options!r}. Give a dict of them.")
    if options and short == "cpu":
        raise InputError("The CPU takes no provider options. Name the provider that they are for.")
    return Provider(_available()[short], {str(k): _text(v) for k, v in (options or {}).items()})


def _short(name: str) -> str:
    return name.lower().removesuffix("executionprovider")


def _available() -> dict[str, str]:
    return {_short(name): name for name in ort.get_available_providers()}


def _text(value: object) -> str:
    return str(int(value) if isinstance(value, bool) else value)


def _register_plugin(short: str) -> None:
    """Plugins are packages named onnxruntime_ep_<name>, by ONNX Runtime's convention."""
    with suppress(ModuleNotFoundError):
        plugin = importlib.import_module(f"onnxruntime_ep_{short}")
        try:
            ort.register_execution_provider_library(short, plugin.get_library_path())
        except Exception as error:  # ONNX Runtime's errors share no narrower base.
            if "already registered" not in str(error):
                raise InputError(
                    f"ONNX Runtime cannot load {plugin.__name__}: {error}. Upgrade both."
                ) from error
        if short not in _available():
            raise InputError(
                f"{plugin.__name__} is installed, but finds no device. Install the device's "
                "driver; WebGPU on Linux also needs Vulkan's loader, libvulkan1."
            )
