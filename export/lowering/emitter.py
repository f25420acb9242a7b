"""Collects one rank's ONNX nodes, constants and weights."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from torch import fx

from lora_graph.graph.kinds import op_of
from lora_graph.graph.program import name_of, recipe_of
from lora_graph.weights.read import read
from lora_graph.weights.recipes import Recipe, parameters
from lora_graph.weights.storage import Part, parts

MICROSOFT = "com.microsoft"
OPSETS = {"": 23, MICROSOFT: 1}

# Returns the name of the op's result, a list for several, or None to leave the op to torch.
Lowering = Callable[[fx.Node, "Emitter"], Any]

LOWERINGS: dict[Any, Lowering] = {}
GPU_LOWERINGS: dict[Any, Lowering] = {}  # For that target, each takes the place of the other.


def lowering(
    *targets: Any, table: dict[Any, Lowering] = LOWERINGS
) -> Callable[[Lowering], Lowering]:
    """Register `lower(node, emit)` as the ONNX translation of ops."""

    def register(lower: Lowering) -> Lowering:
        table.update(dict.fromkeys(map(op_of, targets), lower))
        return lower

    return register


gpu_lowering = partial(lowering, table=GPU_LOWERINGS)


@dataclass(frozen=True)
class External:
    """An initializer that starts `skip` bytes into one part of a weight."""

    weight: str
    part: int
    skip: int
    layout: Part


class Emitter:
    def __init__(self, reserved: Collection[str], recipes: Mapping[str, Recipe] = {}) -> None:
        """`recipes` are weights whose names and order are settled."""
        self.reserved = reserved  # the names of the inputs and outputs
        self.nodes: list[onnx.NodeProto] = []
        self.constants: dict[bytes, onnx.TensorProto] = {}
        self.optional: list[tuple[onnx.ValueInfoProto, onnx.TensorProto]] = []
        self.recipes = dict(recipes)
        self.externals: dict[str, External] = {}
        self.values: dict[fx.Node, Any] = {}
        self.module = ""  # names the nodes that are emitted next
        self._weight_names = {recipe: name for name, recipe in recipes.items()}
        self._made: dict[Any, Any] = {}

    def __getitem__(self, node: Any) -> Any:
        """The name of `node`'s value; "" for an optional input that is None."""
        if node is None:
            return ""
        if not (recipe := recipe_of(node)):
            return self.values[node]
        if recipe.dtype == torch.int64 and recipe.shape in ((), (1,)) and not parameters(recipe):
            # ONNX Runtime takes such a number for a size, and cannot read it from another file.
            return self.constant(read(recipe).numpy())
        return self.weight(node)[0]

    def op(self, op_type: str, *inputs: Any, domain: str = "", **attributes: Any) -> str:
        """Inputs are names, fx nodes, None or numpy arrays."""
        return self.op_with_outputs(1, op_type, *inputs, domain=domain, **attributes)[0]

    def op_with_outputs(
        self, count: int, op_type: str, *inputs: Any, domain: str = "", **attributes: Any
    ) -> list[str]:
        name = self.fresh_name(op_type)
        outputs = [f"{name}:{index}" for index in range(count)]
        names = [self._name(x) for x in inputs]
        self.nodes.append(
            helper.make_node(op_type, names, outputs, name, domain=domain, **attributes)
        )
        return outputs

    def fresh_name(self, op_type: str) -> str:
        # No argument of forward starts with a slash.
        return f"/{self.module}/{op_type}_{len(self.nodes)}"

    def once(self, key: Any, make: Callable[[], Any]) -> Any:
        """What `make` gave the first time that `key` was asked for in this stage."""
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def start_stage(self) -> None:
        """Only the program's own values have known types, so only they may cross a collective."""
        self._made.clear()

    def constant(self, value: np.ndarray | np.generic | onnx.TensorProto) -> str:
        """A small tensor, kept in the ONNX file itself."""
        if not isinstance(value, onnx.TensorProto):
            value = numpy_helper.from_array(np.asarray(value))
        value.ClearField("name")
        key = value.SerializeToString()
        if key not in self.constants:
            self.constants[key] = onnx.TensorProto.FromString(key)
            self.constants[key].name = f"/constant_{len(self.constants)}"
        return self.constants[key].name

    def optional_input(self, name: str, default: np.ndarray, shape: Sequence[int | None]) -> str:
        """An input of the graph that a caller may leave out."""
        tensor = numpy_helper.from_array(default, name)
        self.optional.append((helper.make_tensor_value_info(name, tensor.data_type, shape), tensor))
        return name

    def weight(self, node: fx.Node, index: int | range | None = None) -> list[str]:
        """An initializer for each stored part of a weight, or for `index` on its first axis."""
        recipe = recipe_of(node)
        assert recipe is not None
        if recipe not in self._weight_names:
            name = next(name for name in _variants(name_of(node)) if self._is_free(name))
            self._weight_names[recipe], self.recipes[name] = name, recipe
        weight, names = self._weight_names[recipe], []
        for number, part in enumerate(parts(recipe)):
            name, skip = weight + part.suffix, 0
            if isinstance(index, int):
                part = Part(part.suffix, part.dtype, part.shape[1:])
                name, skip = f"{name}[{index}]", index * part.nbytes
            elif index is not None:
                row = Part(part.suffix, part.dtype, part.shape[1:])
                part = Part(part.suffix, part.dtype, (len(index), *row.shape))
                name, skip = f"{name}[{index.start}:{index.stop}]", index.start * row.nbytes
            self.externals[name] = External(weight, number, skip, part)
            names.append(name)
        return names

    def _is_free(self, name: str) -> bool:
        return name not in self.recipes and name not in self.reserved

    def _name(self, x: Any) -> str:
        if isinstance(x, np.ndarray | np.generic):
            return self.constant(x)
        return x if isinstance(x, str) else self[x]


def _variants(name: str) -> Iterator[str]:
    yield name
    for number in range(2, 1 << 30):
        yield f"{name}~{number}"


def ints(*values: int) -> np.ndarray:
    return np.array(values, np.int64)


def onnx_dtype(dtype: torch.dtype) -> int:
    """A complex tensor is a real one with a last axis of two."""
    if dtype == torch.bfloat16:
        return onnx.TensorProto.BFLOAT16
    return helper.np_dtype_to_tensor_dtype(numpy_dtype(dtype.to_real()))


def numpy_dtype(dtype: torch.dtype) -> np.dtype:
    return np.dtype(str(dtype).removeprefix("torch."))
