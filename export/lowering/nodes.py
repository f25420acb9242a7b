"""Lowers a graph node by node: by our kernel, else by torch's translation, else decomposed."""

from typing import Any

import torch
from torch import fx
from torch.fx.experimental.proxy_tensor import make_fx

from lora_graph.errors import InputError
from lora_graph.export.lowering import gpu, kernels, norms, products, torchlib  # noqa: F401
from lora_graph.export.lowering.emitter import GPU_LOWERINGS, LOWERINGS, Emitter
from lora_graph.graph.builder import all_arguments, signature
from lora_graph.graph.kinds import mutates, packet
from lora_graph.graph.ops import BODIES
from lora_graph.graph.program import Facts, recipe_of
from lora_graph.private.torch import decomposition_table, enable_python_dispatcher

_DEEPEST = 8  # decompositions within decompositions


class NodeLowerer:
    """Shared by the ranks, whose graphs make nearly the same calls."""

    def __init__(self, known: Facts) -> None:
        self.fake_mode = known.fake_mode
        self.own = LOWERINGS | GPU_LOWERINGS if known.target == "gpu" else LOWERINGS
        self.cache: dict[Any, torchlib.Translation | fx.GraphModule | None] = {}

    def lower(self, node: fx.Node, emit: Emitter, depth: int = 0) -> None:
        if recipe_of(node):
            return  # stored when something reads it
        own = self.own.get(node.target) or self.own.get(packet(node))
        result = own and own(node, emit)
        if result is None:
            key = node.target, signature(node.args), signature(node.kwargs)
            if key not in self.cache:
                self.cache[key] = torchlib.translate(node) or self._decompose(node)
            way = self.cache[key]
            if isinstance(way, torchlib.Translation):
                result = way.emit(emit, torchlib.operands(node))
            elif way is not None and depth < _DEEPEST:
                result = self._inline(way, node, emit, depth)
            else:
                raise InputError(
                    f"{emit.module or 'The model'} uses {node.target}, which has no ONNX "
                    "translation. Write that step with other ops, or register a translation "
                    "with lora_graph.lowering."
                )
        emit.values[node] = result

    def _decompose(self, node: fx.Node) -> fx.GraphModule | None:
        """`node` as a graph of simpler ops, with an input for each of its operands."""
        op: Any = node.target
        body = BODIES.get(op) or decomposition_table.get(op) or op

        def call(*values: Any) -> Any:
            remaining = iter(values)
            args, kwargs = fx.map_arg((node.args, node.kwargs), lambda _: next(remaining))
            return body(*args, **kwargs)

        env: Any = self.fake_mode.shape_env
        env.pending_fresh_unbacked_symbols.clear()  # make_fx would ask which op made them
        try:
            with self.fake_mode, enable_python_dispatcher():
                # Fresh tensors, since operands of one shape share a fake one.
                values = [x.meta["val"] for x in torchlib.operands(node)]
                values = [
                    x.new_empty(x.shape) if isinstance(x, torch.Tensor) else x for x in values
                ]
                simpler = make_fx(call)(*values)
                if mutates(simpler):
                    simpler = make_fx(torch.func.functionalize(call))(*values)
        except Exception:
            return None
        simpler.graph.eliminate_dead_code()
        for inner in simpler.graph.nodes:
            inner.args, inner.kwargs = all_arguments(inner.target, inner.args, inner.kwargs)
        return (
            None if any(inner.target is node.target for inner in simpler.graph.nodes) else simpler
        )

    def _inline(self, simpler: fx.GraphModule, node: fx.Node, emit: Emitter, depth: int) -> Any:
        operands = iter(torchlib.operands(node))
        for inner in simpler.graph.nodes:
            if inner.op == "placeholder":
                emit.values[inner] = emit[next(operands)]
            elif inner.op == "get_attr":
                emit.values[inner] = emit.constant(getattr(simpler, inner.target).numpy())
            elif inner.op == "call_function":
                self.lower(inner, emit, depth + 1)
        return fx.map_arg(simpler.graph.output_node().args[0], emit.__getitem__)
