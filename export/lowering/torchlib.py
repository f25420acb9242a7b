"""Translates an ATen op with torch's own onnxscript functions.

It leans on torch's private exporter: the public route redoes the whole graph's decompositions and
shapes, and takes ten times as long.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import onnx
import onnx_ir as ir
import onnxscript
import torch
from onnx_ir.passes.common import InlinePass
from onnxscript.function_libs.torch_lib import ops, registration  # noqa: F401  (fills the registry)
from torch import fx

from lora_graph.export.lowering.emitter import OPSETS, Emitter, onnx_dtype
from lora_graph.export.lowering.names import rename
from lora_graph.private.torch import (
    OpOverload,
    OpRecorder,
    SymbolicTensor,
    TypePromotionTable,
    get_torchlib_ops,
    set_shape_type,
    torch_dtype_to_onnx_dtype,
)

_OPSET = onnxscript.values.Opset("", OPSETS[""])
_promotions = cache(TypePromotionTable)


@dataclass
class Translation:
    """ONNX for one call. It serves every call with the same op and shapes."""

    graph: onnx.GraphProto
    several: bool

    def emit(self, emit: Emitter, operands: Sequence[fx.Node]) -> Any:
        names = {value.name: emit[x] for value, x in zip(self.graph.input, operands, strict=True)}
        for template in self.graph.node:
            if template.op_type == "Constant" and template.attribute[0].name == "value":
                names[template.output[0]] = emit.constant(template.attribute[0].t)
                continue
            node = onnx.NodeProto()
            node.CopyFrom(template)
            node.name = emit.fresh_name(node.op_type)
            names |= {
                name: f"{node.name}:{index}" for index, name in enumerate(node.output) if name
            }
            rename(node, names, local=f"{node.name}/")
            emit.nodes.append(node)
        results = [names[value.name] for value in self.graph.output]
        return results if self.several else results[0]


def operands(node: fx.Node) -> list[fx.Node]:
    """The nodes among `node`'s arguments, in order, with repeats."""
    found: list[fx.Node] = []
    fx.map_arg((node.args, node.kwargs), found.append)
    return found


def translate(node: fx.Node) -> Translation | None:
    """None if torch has no translation of this op, or none for these arguments."""
    values = [x.meta["val"] for x in operands(node)]
    function = _function(node.target, any(_is_complex(value) for value in values))
    if function is None or any(isinstance(value, list | tuple) for value in values):
        return None
    inputs = [_symbolic(f"input_{index}", value) for index, value in enumerate(values)]
    remaining = iter(inputs)
    args, kwargs = fx.map_arg((node.args, node.kwargs), lambda _: next(remaining))
    recorder = OpRecorder(_OPSET, {})
    try:
        with onnxscript.evaluator.default_as(recorder):
            args, kwargs = _promote(node, list(args), dict(kwargs))
            kwargs = {k: -1 if k == "dtype" and v is None else _plain(v) for k, v in kwargs.items()}
            result = function(*map(_plain, args), **kwargs)
        several = isinstance(result, Sequence)
        if several != isinstance(node.meta["val"], list | tuple):
            return None
        return Translation(_graph(inputs, list(result) if several else [result], recorder), several)
    except Exception:
        return None  # the caller decomposes the op, or names it in its error


def _function(op: Any, is_complex: bool) -> Callable[..., Any] | None:
    for entry in get_torchlib_ops():
        usable = entry.opset_introduced <= OPSETS[""] and entry.is_complex == is_complex
        if entry.fx_target == op and usable:
            return entry.onnx_function
    name = op.name() if isinstance(op, OpOverload) else f"{op.__module__}::{op.__name__}"
    if name not in registration.default_registry:
        return None
    entry = registration.default_registry[name]
    return next(iter(entry.complex if is_complex else entry.overloads), None)


def _is_complex(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_complex()


def _symbolic(name: str, value: Any) -> Any:
    tensor = SymbolicTensor(_OPSET, name=name)
    set_shape_type(tensor, value, complex_to_float=True)
    return tensor


def _promote(node: fx.Node, args: list[Any], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """ONNX ops take inputs of one type, where torch's promote them."""
    rule = hasattr(node.target, "overloadpacket") and _promotions().get_rule(
        node.target.overloadpacket
    )
    if not rule or _is_complex(node.meta["val"]):
        return args, kwargs
    promotion = rule.preview_type_promotion(
        *fx.map_arg((node.args, node.kwargs), lambda x: x.meta["val"])
    )

    def cast(x: Any, dtype: torch.dtype) -> Any:
        if isinstance(x, list | tuple):
            return [cast(item, dtype) for item in x]
        if isinstance(x, ir.Value) and x.dtype != onnx_dtype(dtype):
            result = _OPSET.Cast(x, to=onnx_dtype(dtype))
            result.dtype, result.shape = ir.DataType(onnx_dtype(dtype)), x.shape
            return result
        if isinstance(x, int) and dtype != torch.bool:
            return float(x) if dtype.is_floating_point else int(x)
        return x

    for index, dtype in promotion.args_dtypes.items():
        args[index] = cast(args[index], dtype)
    return args, kwargs | {
        name: cast(kwargs[name], dtype) for name, dtype in promotion.kwargs_dtypes.items()
    }


def _plain(argument: Any) -> Any:
    if isinstance(argument, list | tuple):
        return [_plain(item) for item in argument]
    if isinstance(argument, torch.dtype):
        return torch_dtype_to_onnx_dtype(argument)
    if isinstance(argument, torch.device | torch.memory_format | torch.layout):
        return str(argument)
    return argument


def _graph(inputs: list[Any], outputs: list[Any], recorder: Any) -> onnx.GraphProto:
    graph = ir.Graph(inputs, outputs, nodes=recorder.nodes, opset_imports={"": 18})
    model = ir.Model(graph, ir_version=10)
    for identifier, function in recorder.functions.items():
        model.functions[identifier] = ir.serde.deserialize_function(function.to_function_proto())
    if model.functions:
        InlinePass()(model)
    return ir.serde.serialize_graph(graph)
