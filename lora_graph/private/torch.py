"""Every private name of torch that we use."""

from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn
from torch._decomp import decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch._ops import HigherOrderOperator, OpOverload
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.fx._lazy_graph_module import _LazyGraphModule as LazyGraphModule
from torch.nn.modules.dropout import _DropoutNd as DropoutNd
from torch.utils import _pytree as pytree
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes as disable_current_modes

__all__ = [
    "DropoutNd",
    "FakeTensor",
    "FakeTensorMode",
    "HigherOrderOperator",
    "LazyGraphModule",
    "OpOverload",
    "TorchDispatchMode",
    "decomposition_table",
    "disable_current_modes",
    "enable_python_dispatcher",
    "no_dispatch",
    "pytree",
    "unset_fake_temporarily",
]

DisableTorchFunction = torch._C.DisableTorchFunction
DisableTorchFunctionSubclass = torch._C.DisableTorchFunctionSubclass
make_wrapper_subclass = Tensor._make_wrapper_subclass
check = torch._check

# Their modules take seconds to import, so each is imported when it is first asked for.
_SLOW = {
    "compiling_state_context": "torch._export.utils:_compiling_state_context",
    "dynamo_config": "torch._dynamo:config",
    "bound_sympy": "torch.utils._sympy.value_ranges:bound_sympy",
    "ValueRanges": "torch.utils._sympy.value_ranges:ValueRanges",
    "ConstantSource": "torch._dynamo.source:ConstantSource",
    "OpRecorder": "torch.onnx._internal.exporter._building:OpRecorder",
    "SymbolicTensor": "torch.onnx._internal.exporter._tensors:SymbolicTensor",
    "set_shape_type": "torch.onnx._internal.exporter._core:_set_shape_type",
    "torch_dtype_to_onnx_dtype": "torch.onnx._internal.exporter._core:torch_dtype_to_onnx_dtype",
    "get_torchlib_ops": (
        "torch.onnx._internal.exporter._torchlib._torchlib_registry:get_torchlib_ops"
    ),
    "TypePromotionTable": "torch.onnx._internal.fx.passes.type_promotion:TypePromotionTable",
}


def __getattr__(name: str) -> Any:
    if name not in _SLOW:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module, _, attribute = _SLOW[name].partition(":")
    return getattr(import_module(module), attribute)


def schema_of(op: Any) -> Any:
    """None for a target that is no op, such as `operator.add`."""
    return getattr(op, "_schema", None)


def op_of(target: Any) -> Any:
    """What a node calls, given an op or the function that `torch.library.custom_op` made of one."""
    return target._opoverload if isinstance(target, torch.library.CustomOpDef) else target


def version_of(tensor: Tensor) -> int:
    """A count that each write in place raises."""
    return tensor._version


def checkpoint_offset(tensor: Any) -> int:
    """Where in its file the storage of a tensor lies that `torch.load` put on the meta device."""
    return tensor.untyped_storage()._checkpoint_offset


def is_static_input(example: Any) -> bool:
    """Whether Dynamo took this argument of its graph from a module, as it does a buffer."""
    return hasattr(example, "_dynamo_static_input_type")


def compiled_original(module: nn.Module) -> nn.Module | None:
    """What `torch.compile` wrapped to make `module`, if it did."""
    return module._modules.get("_orig_mod")


def zero_padding_row(table: nn.Embedding) -> None:
    table._fill_padding_idx_with_zero()


# A module's own tables, with their empty entries, and past any `__getattr__`.


def own_parameters(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def own_modules(module: nn.Module) -> dict[str, Any]:
    return module._modules


def forward_hooks(module: nn.Module) -> dict[int, Any]:
    return module._forward_hooks
