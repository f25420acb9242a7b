"""Every private name of PEFT that we use."""

from typing import Any

from peft import LoraConfig, LoraModel
from peft.tuners.lora import layer as lora
from torch import nn


class PlainInjector(LoraModel):
    @staticmethod
    def _create_new_module(config: LoraConfig, name: str, target: nn.Module, **options: Any) -> Any:
        """Our layers are all plain, and PEFT's search for others would import bitsandbytes."""
        layer = lora.dispatch_default(target, name, config=config, **options)
        if layer is None:
            raise ValueError(f"{options['target_name']} is a {type(target).__name__}")
        return layer


def note_missing_version(config: LoraConfig, missing: bool) -> None:
    """A config fills in the installed version where its file has none."""
    config._peft_version_missing = missing


def trained_biases(model: nn.Module, parameters: dict[str, Any], config: LoraConfig) -> Any:
    """Those of `parameters` that the option `bias` trains."""
    return LoraModel._get_learnable_bias_state_dict(model, parameters, config)


def cancel_kasa_truncation(layer: Any) -> None:
    """A layer whose base had no values would truncate it on its first call."""
    getattr(layer, "_lora_kasa_truncation_deferred", set()).clear()


def turn_factors(layer: Any, name: str) -> None:
    """Swap which axis of a ParamWrapper's stack its lora_A reads. The factors lose their values."""
    layer._did_swap_in_out_features = not layer._did_swap_in_out_features
    layer.in_features, layer.out_features = layer.out_features, layer.in_features
    width = layer.r[name] * layer.num_experts
    layer.lora_A[name] = nn.Linear(layer.in_features, width, bias=False, device="meta")
    layer.lora_B[name] = nn.Linear(width, layer.out_features, bias=False, device="meta")


def set_disabled(layer: Any, disabled: bool) -> None:
    """`enable_adapters` would also change which parameters need gradients."""
    layer._disable_adapters = disabled
