"""Every private name of transformers that we use. Imports nothing of it."""

import inspect
from typing import Any


def is_config(config: Any) -> bool:
    return hasattr(config, "_attn_implementation")


def use_eager_kernels(config: Any) -> None:
    """In `config` and the configs inside it."""
    config._attn_implementation = config._experts_implementation = "eager"


def use_interfaces(config: Any, attention: str, experts: str) -> None:
    """In `config` alone."""
    config._attn_implementation_internal = attention
    config._experts_implementation_internal = experts


def commit_of(config: Any) -> str | None:
    return getattr(config, "_commit_hash", None)


def decode_special_floats(config_class: Any, settings: dict[str, Any]) -> dict[str, Any]:
    """config.json spells infinity and NaN as objects."""
    return config_class._decode_special_floats(settings)


def drop_expected_keys(model: Any, report: Any) -> None:
    """Take from a loading report the keys that the model's class says may be missing or spare."""
    model._adjust_missing_and_unexpected_keys(report)


def materialise(model: Any, keys: set[str]) -> None:
    """Give memory to these tensors, and to the buffers that checkpoints do not hold."""
    model._move_missing_keys_from_meta_to_device(keys, None, None, None)


def modules_kept_in_fp32(model: Any) -> Any:
    return model._keep_in_fp32_modules


def drop_device_hook(module: Any) -> None:
    """`device_map` leaves a hook of accelerate's, and a forward that calls it."""
    if "_hf_hook" in vars(module):
        del module._hf_hook
        vars(module).pop("forward", None)


def forget_adapter(model: Any) -> None:
    """Undo `add_adapter`'s mark."""
    vars(model).pop("_hf_peft_config_loaded", None)


def apply_gate(experts: Any, gate_up: Any) -> Any:
    return experts._apply_gate(gate_up)


def apply_post_expert_norm(experts: Any, rows: Any, chosen: Any) -> Any:
    return experts._apply_post_expert_norm(rows, chosen)


def kernel_mark(function: Any) -> str | None:
    """The name of the kernel that may replace a function of a model's file."""
    if inspect.isfunction(function):  # Without the `kernels` package, only its wrapper knows.
        names, cells = function.__code__.co_freevars, function.__closure__ or ()
        return cells[names.index("func_name")].cell_contents if "func_name" in names else None
    return vars(type(function)).get("kernel_layer_name")
