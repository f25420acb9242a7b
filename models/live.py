"""A caller's own module, copied with lazy parameters so that nothing we do can change it."""

import copy
import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from lora_graph.errors import InputError
from lora_graph.models.stand_ins.rope import forget_stretch
from lora_graph.phrases import summary
from lora_graph.private.torch import compiled_original, forward_hooks, own_modules, pytree
from lora_graph.private.transformers import drop_device_hook, is_config, use_eager_kernels
from lora_graph.weights.bitsandbytes import FourBit
from lora_graph.weights.lazy import lazy_parameter, recipe_of
from lora_graph.weights.recipes import Recipe, Values

_DEQUANTISE = "Pass its folder, or load it unquantised or in bitsandbytes' 4-bit form."


def innermost(model: Any) -> Any:
    """The model inside torch.compile's, DataParallel's and PEFT's wrappers."""
    while True:
        if (original := compiled_original(model)) is not None:
            model = original
        elif isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
            model = model.module
        elif type(model).__module__.startswith("peft.") and hasattr(model, "peft_config"):
            from lora_graph.adapters.peft_layers import check_configs

            check_configs(model)
            model = own_modules(model).get("base_model", own_modules(model).get("model"))
        else:
            return model


def lazy_copy(model: nn.Module) -> Any:
    """In eval mode and fp32, on the CPU, sharing no tensor that either side could write to."""
    quantiser = getattr(model, "hf_quantizer", None)
    if quantiser is not None and not getattr(model, "is_loaded_in_4bit", False):
        raise InputError(f"The model is quantised by {type(quantiser).__name__}. {_DEQUANTISE}")
    copies: dict[int, Any] = {id(quantiser): None}
    recipes: dict[Any, Recipe] = {}
    for path, tensor in (*model.named_parameters(), *model.named_buffers()):
        if tensor.is_meta or nn.parameter.is_lazy(tensor):
            raise InputError(
                f"The model's {path} has no values here: it is offloaded or was never loaded. "
                "Load the model without offloading, or pass its folder."
            )
        if isinstance(tensor, nn.Parameter):
            recipe = _recipe(path, tensor)
            place = (tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype)
            copies[id(tensor)] = lazy_parameter(recipes.setdefault(place, recipe))
    for module in model.modules():
        if isinstance(module, nn.Linear) and _is_four_bit(module.weight):
            plain: Any = nn.Linear(module.in_features, module.out_features, device="meta")
            plain.weight, plain.bias = copies[id(module.weight)], copies.get(id(module.bias))
            copies[id(module)] = plain
    try:
        with _WideningCopies():
            copied = copy.deepcopy(model, copies)
    except (TypeError, RuntimeError, copy.Error) as error:
        raise InputError(
            f"lora-graph works on a copy of the model, and it cannot be copied ({summary(error)}). "
            "Take what holds that off the module first."
        ) from error
    return _settled(copied)


class _WideningCopies(TorchFunctionMode):
    """Also copies a tensor that a training step left on a module, which deepcopy would refuse."""

    def __torch_function__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is torch.Tensor.__deepcopy__:
            return _widened(args[0]).clone()
        return op(*args, **(kwargs or {}))


def _settled(model: Any) -> Any:
    """Without the hooks, options and state that training, placement and earlier runs left."""
    for module in model.modules():
        drop_device_hook(module)
        forget_stretch(module)
        for key, hook in list(forward_hooks(module).items()):
            if getattr(hook, "__name__", "").startswith("make_inputs_require_grad"):
                del forward_hooks(module)[key]
        if is_config(config := vars(module).get("config")):
            use_eager_kernels(config)
    return model.eval()


def _is_four_bit(parameter: Any) -> bool:
    return getattr(parameter, "quant_state", None) is not None


def _recipe(path: str, parameter: Any) -> Recipe:
    if _is_four_bit(parameter):
        if getattr(parameter.quant_state, "packing_format_for_cpu", False):
            raise InputError(
                f"bitsandbytes repacked {path} for this processor when the model first ran in eval "
                "mode, and rounded its scales. Pass the folder of the saved 4-bit base and that of "
                "the adapter, or load the model again and export it before it runs."
            )
        packed, state = parameter.data, parameter.quant_state
        parts = tuple((name, Values(part)) for name, part in state.as_dict(packed=True).items())
        return FourBit(Values(packed.view(torch.uint8)), parts, tuple(state.shape))
    if type(parameter) is not nn.Parameter and type(parameter.data) is not torch.Tensor:
        raise InputError(
            f"The model's {path} is a {type(parameter).__name__}, not a whole, plain tensor. Save "
            "the model and pass its folder, or gather and dequantise it first."
        )
    if hasattr(parameter, "SCB"):
        raise InputError(f"The model's {path} is in bitsandbytes' 8-bit form. Load it in 4 bits.")
    return recipe_of(parameter)


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to("cpu", torch.float32 if tensor.is_floating_point() else None)


def bind_inputs(model: nn.Module, inputs: Any) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
    """Forward's tensors by name, and its other arguments."""
    signature = inspect.signature(model.forward)
    try:
        if isinstance(inputs, Mapping):
            bound = signature.bind(**inputs)
        else:
            bound = signature.bind(*(inputs if isinstance(inputs, tuple | list) else [inputs]))
    except TypeError as error:
        raise InputError(
            f"The example inputs do not fit {type(model).__name__}.forward{signature}: {error}. "
            "Pass a tensor, a tuple of arguments, or a dict by name."
        ) from error
    named: dict[str, Any] = {}
    for name, value in bound.arguments.items():
        parameter = signature.parameters[name]
        if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.VAR_POSITIONAL):
            raise InputError(
                f"{type(model).__name__}.forward takes {name} by position only, and a bundle's "
                "inputs have names. Wrap it in a module whose forward names each input."
            )
        named |= value if parameter.kind is parameter.VAR_KEYWORD else {name: value}
    tensors = {
        name: _widened(torch.as_tensor(value))
        for name, value in named.items()
        if hasattr(value, "__array__") and hasattr(value, "__len__")
    }
    constants = {name: value for name, value in named.items() if name not in tensors}
    if not tensors or any(map(torch.is_tensor, pytree.tree_leaves(constants))):
        raise InputError(
            "The example inputs must hold a tensor, and each tensor must be an argument of its "
            "own. Wrap the model in a module whose forward takes them so."
        )
    return tensors, constants
