"""One ONNX file, as it is being turned into its twin."""

from collections.abc import Callable, Hashable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from lora_graph.verify.graphs import read_model


class Edit:
    def __init__(self, path: Path) -> None:
        self.path, self.model = path, read_model(path)
        self.graph = self.model.graph
        self.changed = False
        self.makers = {name: node for node in self.graph.node for name in node.output}
        self.unrounded: set[str] = set()  # the initializers of codes that are now floats
        # A kernel's module, its result, and the result that unrounded inputs give.
        self.rivals: list[tuple[str, str, str]] = []
        self._nodes: list[onnx.NodeProto] = []
        self._made: dict[Hashable, Any] = {}
        self._names = 0

    def rewrite(self, rules: Mapping[str, Callable[["Edit", onnx.NodeProto], str | None]]) -> None:
        """A rule for a node's op gives the value that takes its place, or None to keep it."""
        for node in self.graph.node:
            rule = rules.get(node.op_type)
            if (result := rule and rule(self, node)) is None:
                self._nodes.append(node)
            else:
                name = f"{node.name}.twin"
                self._nodes.append(helper.make_node("Identity", [result], node.output, name))

    def op(self, op_type: str, *inputs: Any, domain: str = "", **attributes: Any) -> str:
        """Inputs are names or numpy arrays."""
        names, output = [self._name(x) for x in inputs], self._fresh()
        self._nodes.append(
            helper.make_node(op_type, names, [output], output, domain=domain, **attributes)
        )
        return output

    def like(self, node: onnx.NodeProto, *inputs: str, **attributes: int) -> list[str]:
        """The outputs of a copy of `node`, with other first inputs and whole-number attributes."""
        copy = onnx.NodeProto()
        copy.CopyFrom(node)
        copy.name, copy.input[: len(inputs)] = self._fresh(), inputs
        copy.output[:] = [self._fresh() for _ in node.output]
        for attribute in copy.attribute:
            if attribute.name in attributes:
                attribute.i = attributes[attribute.name]
        self._nodes.append(copy)
        return list(copy.output)

    def once(self, key: Hashable, make: Callable[[], Any]) -> Any:
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def optional_input(self, name: str, default: np.ndarray) -> str:
        """Of any sizes."""
        self.graph.initializer.append(tensor := numpy_helper.from_array(default, name))
        shape = [None] * default.ndim
        self.graph.input.append(helper.make_tensor_value_info(name, tensor.data_type, shape))
        return name

    def expose(self, value: str, name: str) -> None:
        """Make a float `value` an output of this name."""
        result = self.op("Cast", value, to=onnx.TensorProto.FLOAT)
        self._nodes.append(helper.make_node("Identity", [result], [name]))
        self.graph.output.append(helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None))

    def write(self, path: Path) -> None:
        nodes = onnx.GraphProto(node=self._nodes)
        del self.graph.node[:]
        self.graph.node.extend(nodes.node)
        path.write_bytes(self.model.SerializeToString())

    def _name(self, x: str | np.ndarray | np.generic) -> str:
        if isinstance(x, str):
            return x

        def constant() -> str:
            self.graph.initializer.append(numpy_helper.from_array(np.asarray(x), self._fresh()))
            return self.graph.initializer[-1].name

        return self.once((x.dtype, x.shape, x.tobytes()), constant)

    def _fresh(self) -> str:
        self.changed, self._names = True, self._names + 1
        return f"/twin/{self._names}"


def module_of(node: onnx.NodeProto) -> str:
    """The lowering names a node /module/Op_number, and the joined graph puts its rank first."""
    parts = node.name.split("/")
    return parts[-2] if len(parts) > 2 else ""


def integer(node: onnx.NodeProto, attribute: str) -> int:
    return next((x.i for x in node.attribute if x.name == attribute), 0)
