"""A rank's program as one ONNX model, whose weights lie in the rank's weights file."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import onnx
import sympy
import torch
from onnx import helper
from torch import fx

from lora_graph.export.entries import detach_encoder
from lora_graph.export.graphs import RankGraphs
from lora_graph.export.lowering.emitter import OPSETS, Emitter, External, onnx_dtype
from lora_graph.export.lowering.gpu.attention import prepare_caches
from lora_graph.export.lowering.names import reads, rename
from lora_graph.export.lowering.nodes import NodeLowerer
from lora_graph.graph import meta, ops
from lora_graph.graph.builder import is_buildable
from lora_graph.graph.program import facts, inputs, outputs, rank_programs, shape_of
from lora_graph.manifest.bundle import WEIGHTS_FILE
from lora_graph.manifest.schema import Shape
from lora_graph.passes.add_slots import add_slots
from lora_graph.weights.recipes import Recipe
from lora_graph.weights.storage import Plan, plan

IR_VERSION = 11  # the one that came with opset 23

_SCALARS = {torch.SymInt: torch.int64, torch.SymFloat: torch.float32, torch.SymBool: torch.bool}


@dataclass
class Lowered:
    graphs: RankGraphs
    plan: Plan


def lower(program: fx.GraphModule, slots_by_row: bool) -> list[Lowered]:
    """Each rank as it is, and again with slots, which its program then keeps."""
    lowerer, lowered = NodeLowerer(facts(program)), []
    for part in rank_programs(program):
        if facts(part).target == "gpu":
            prepare_caches(part)
        if facts(program).has_encoder:
            detach_encoder(part)
        plain, layout = _Rank(part, lowerer).finish()
        add_slots(part, {recipe: name for name, recipe in layout.recipes.items()}, slots_by_row)
        slotted, same_layout = _Rank(part, lowerer, layout.recipes).finish()
        assert same_layout.offsets == layout.offsets
        lowered.append(Lowered(RankGraphs(plain, slotted), layout))
    return lowered


def collective_names(index: int) -> tuple[str, str]:
    """The input and output of a collective, the same on every rank."""
    return f"collective{index}.input", f"collective{index}.output"


def output_names(program: fx.GraphModule) -> list[str]:
    states = [node for node in inputs(program) if meta.STATE in node.meta]
    return [
        *facts(program).outputs,
        *(str(node.target).replace("past", "present", 1) for node in states),
    ]


def named_shape(node: fx.Node) -> Shape:
    assert node.graph.owning_module is not None
    axes = facts(node.graph.owning_module).axes
    return [size if isinstance(size, int) else _axis_name(size, axes) for size in shape_of(node)]


def _axis_name(size: sympy.Expr, axes: dict[sympy.Symbol, str]) -> str:
    if size in axes:
        return axes[size]
    return str(size.xreplace({symbol: sympy.Symbol(name) for symbol, name in axes.items()}))


class _Rank:
    def __init__(
        self, program: fx.GraphModule, lowerer: NodeLowerer, recipes: Mapping[str, Recipe] = {}
    ) -> None:
        self.program = program
        names = [*(str(node.target) for node in inputs(program)), *output_names(program)]
        self.emit = Emitter(names, recipes)
        self.renamed: dict[str, str] = {}
        self.stage_start = 0
        emit, collectives = self.emit, 0
        for node in inputs(program):
            emit.values[node] = node.target
            if meta.DEFAULT in node.meta:  # With no names, as each slot has sizes of its own.
                shape = [size if isinstance(size, int) else None for size in shape_of(node)]
                emit.optional_input(str(node.target), node.meta[meta.DEFAULT], shape)
        for node in program.graph.nodes:
            if node.op != "call_function":
                continue
            emit.module = node.meta["module"]
            if node.target not in ops.COLLECTIVES:
                lowerer.lower(node, emit)
                continue
            before, after = collective_names(collectives)
            self._publish(node.all_input_nodes[0], before, self.stage_start)
            lowerer.lower(node, emit)
            emit.nodes[-1].input[0] = before
            self.renamed[emit[node]] = after
            emit.start_stage()
            self.stage_start, collectives = len(emit.nodes), collectives + 1
        emit.module = ""
        for index, (node, name) in enumerate(
            zip(outputs(program), output_names(program), strict=True)
        ):
            is_state = index >= len(facts(program).outputs)
            self._publish(node, name, 0 if is_state else self.stage_start)

    def _publish(self, node: fx.Node, name: str, start: int) -> None:
        """Have a node at `start` or later give `node`'s value under `name`."""
        value = self.emit[node]
        if value in self.renamed or not any(
            value in x.output for x in reversed(self.emit.nodes[start:])
        ):
            value = self.emit.op("Identity", value)
        self.renamed[value] = name

    def finish(self) -> tuple[onnx.ModelProto, Plan]:
        emit, program = self.emit, self.program
        for node in emit.nodes:
            rename(node, self.renamed)
        results = [
            _typed(name, node)
            for name, node in zip(output_names(program), outputs(program), strict=True)
        ]
        nodes, needed = _live(emit.nodes, {result.name for result in results})
        externals = {name: external for name, external in emit.externals.items() if name in needed}
        used = {external.weight for external in externals.values()}
        layout = plan({name: recipe for name, recipe in emit.recipes.items() if name in used})
        initializers = [
            _initializer(name, external, layout) for name, external in externals.items()
        ]
        initializers += [
            constant for constant in emit.constants.values() if constant.name in needed
        ]
        arguments = [
            _typed(str(x.target), x) for x in inputs(program) if meta.DEFAULT not in x.meta
        ]
        arguments += [argument for argument, _ in emit.optional]
        initializers += [default for _, default in emit.optional]
        graph = helper.make_graph(nodes, "rank", arguments, results, initializers)
        known = {value.name for value in (*arguments, *results)} | {x.name for x in initializers}
        graph.value_info.extend(value for value in self._types(needed) if value.name not in known)
        opsets = [helper.make_opsetid(domain, version) for domain, version in OPSETS.items()]
        model = helper.make_model(
            graph, opset_imports=opsets, ir_version=IR_VERSION, producer_name="lora-graph"
        )
        return model, layout

    def _types(self, needed: set[str]) -> list[onnx.ValueInfoProto]:
        """Of the program's own values, which are all that cross from stage to stage."""
        nodes = {}
        for index, node in enumerate(
            n for n in self.program.graph.nodes if n.target in ops.COLLECTIVES
        ):
            nodes[collective_names(index)[0]] = node.all_input_nodes[0]
        for node in self.program.graph.nodes:
            if isinstance(value := self.emit.values.get(node), str):
                nodes.setdefault(self.renamed.get(value, value), node)
        return [_typed(name, node) for name, node in nodes.items() if name in needed]


def _live(nodes: list[onnx.NodeProto], needed: set[str]) -> tuple[list[onnx.NodeProto], set[str]]:
    kept = []
    for node in reversed(nodes):
        if needed.intersection(node.output):
            needed.update(reads(node))
            kept.append(node)
    return kept[::-1], needed


def _typed(name: str, node: fx.Node) -> onnx.ValueInfoProto:
    value: Any = node.meta["val"]
    if not isinstance(value, torch.Tensor):
        return helper.make_tensor_value_info(
            name, onnx_dtype(_SCALARS.get(type(value), torch.int64)), []
        )
    # Copies of a block share the symbols of sizes that depend on values, though the sizes differ.
    sizes = zip(named_shape(node), shape_of(node), strict=True)
    shape = [axis if is_buildable(size) else None for axis, size in sizes] + [
        2
    ] * value.is_complex()
    return helper.make_tensor_value_info(name, onnx_dtype(value.dtype), shape)


def _initializer(name: str, external: External, layout: Plan) -> onnx.TensorProto:
    part = external.layout
    tensor = onnx.TensorProto(name=name, data_type=onnx_dtype(part.dtype), dims=part.shape)
    tensor.data_location = onnx.TensorProto.EXTERNAL
    offset = layout.offsets[external.weight][external.part] + external.skip
    for key, value in (("location", WEIGHTS_FILE), ("offset", offset), ("length", part.nbytes)):
        tensor.external_data.add(key=key, value=str(value))
    return tensor
