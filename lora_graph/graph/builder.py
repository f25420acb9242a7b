"""Adds nodes to a program, each with its fake value."""

import operator
import re
from collections.abc import Callable, Sequence
from functools import cache, reduce
from itertools import accumulate
from typing import Any

import sympy
import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import DimDynamic

from lora_graph.errors import InputError
from lora_graph.graph.program import (
    Dim,
    Facts,
    Weight,
    facts,
    inputs,
    rank_programs,
    recipe_of,
    shape_of,
)
from lora_graph.private.torch import ConstantSource, enable_python_dispatcher, op_of, schema_of
from lora_graph.weights.recipes import Recipe

aten = torch.ops.aten

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


class Builder:
    """Inserts before `node`, and attributes the new nodes to `node`'s module."""

    def __init__(self, node: fx.Node) -> None:
        self.node = node
        self.graph = node.graph
        assert node.graph.owning_module is not None
        self.program = node.graph.owning_module
        self.facts = facts(self.program)
        self.module: str = node.meta.get("module", "")

    def call(self, op: Callable[..., Any], *args: Any, **kwargs: Any) -> fx.Node:
        op = op_of(op)
        args, kwargs = all_arguments(op, args, kwargs)
        return self._insert("call_function", op, args, kwargs, _infer(self.facts, op, args, kwargs))

    def replace(self, new: fx.Node) -> fx.Node:
        """Give `node`'s users `new` instead."""
        self.node.replace_all_uses_with(new)
        return new

    def weight(self, recipe: Recipe, name: str) -> fx.Node:
        value = self.fake(recipe.shape, recipe.dtype)
        return self._insert("call_function", Weight(recipe, name), (), {}, value, name)

    def input(self, name: str, shape: Sequence[Any], dtype: torch.dtype) -> fx.Node:
        """A new last input. `shape` holds ints and SymInts."""
        after = Builder(inputs(self.program)[-1].next)
        return after._insert("placeholder", name, (), {}, self.fake(shape, dtype), name)

    def new_axis(self, name: str) -> torch.SymInt:
        """A dynamic size that no input has yet."""
        env: Any = self.facts.fake_mode.shape_env
        if name not in self.facts.inferred:
            symbol = env.create_symbol(3, ConstantSource(name), DimDynamic.DYNAMIC)
            self.facts.axes[symbol] = name
            self.facts.inferred[name] = env.create_symintnode(symbol, hint=3)
        return self.facts.inferred[name]

    def fake(self, shape: Sequence[Any], dtype: torch.dtype) -> torch.Tensor:
        key = (signature(shape), dtype)
        if key not in self.facts.inferred:
            with self.facts.fake_mode:
                self.facts.inferred[key] = torch.empty(tuple(shape), dtype=dtype)
        return self.facts.inferred[key]

    def size(self, dim: Dim) -> int | fx.Node:
        """A node that computes `dim` from the inputs' sizes. `is_buildable(dim)` must hold."""
        if isinstance(dim, int) or dim.is_number:
            return int(dim)
        if not dim.is_Symbol:
            combine = operator.mul if dim.is_Mul else operator.add
            return reduce(lambda a, b: self.call(combine, a, b), map(self.size, dim.args))
        source = next(node for node in inputs(self.program) if dim in shape_of(node))
        return self.call(aten.sym_size.int, source, shape_of(source).index(dim))

    def reshape(self, x: fx.Node, shape: Sequence[Dim]) -> fx.Node:
        """At most one size may be -1, or beyond `size`."""
        if x.target is aten.reshape.default:
            x = x.all_input_nodes[0]
        if tuple(shape) == shape_of(x):
            return x
        sizes = [self.size(dim) if is_buildable(dim) else -1 for dim in shape]
        return self.call(aten.reshape.default, x, sizes)

    def permute(self, x: fx.Node, dims: Sequence[int]) -> fx.Node:
        if x.target is aten.permute.default:
            inner: Any = x.args[1]
            x, dims = x.all_input_nodes[0], [inner[dim] for dim in dims]
        if list(dims) == sorted(dims):
            return x
        return self.call(aten.permute.default, x, list(dims))

    def slice(self, x: fx.Node, dim: int, start: int, stop: int, step: int = 1) -> fx.Node:
        if (start, stop, step) == (0, shape_of(x)[dim], 1):
            return x
        dim %= len(shape_of(x))
        if x.target is aten.cat.default and x.args[1] == dim and step == 1:
            parts: Any = x.args[0]
            edges = [0, *accumulate(shape_of(part)[dim] for part in parts)]
            if start < stop and start in edges and stop in edges:
                return self.cat(parts[edges.index(start) : edges.index(stop)], dim)
        return self.call(aten.slice.Tensor, x, dim, start, stop, step)

    def cat(self, parts: Sequence[fx.Node], dim: int) -> fx.Node:
        parts = [part for part in parts if shape_of(part)[dim] != 0] or parts
        if len(parts) == 1:
            return parts[0]
        return self.call(aten.cat.default, list(parts), dim % len(shape_of(parts[0])))

    def cast(self, x: fx.Node, dtype: torch.dtype) -> fx.Node:
        if x.meta["val"].dtype == dtype:
            return x
        return self.call(aten._to_copy.default, x, dtype=dtype)

    def copy(self, node: fx.Node, new_input: Callable[[fx.Node], Any]) -> fx.Node:
        """`node` again, on other inputs."""
        self.module = node.meta.get("module", "")
        target: Any = node.target
        if recipe := recipe_of(node):
            new = self.weight(recipe, target.name)
        else:
            args, kwargs = fx.map_arg((node.args, node.kwargs), new_input)
            new = self.call(target, *args, **kwargs)
        new.meta = node.meta | {"val": new.meta["val"]}
        return new

    def _insert(
        self, kind: str, target: Any, args: Any, kwargs: Any, value: Any, name: str | None = None
    ) -> fx.Node:
        with self.graph.inserting_before(self.node):
            new = self.graph.create_node(kind, target, args, kwargs, name and identifier(name))
        new.meta.update(val=value, module=self.module)
        return new


def infer_values(program: fx.GraphModule) -> None:
    """Restore what a program promises of each node, after edits made without a Builder."""
    for part in rank_programs(program):
        for node in part.graph.nodes:
            if node.op in ("placeholder", "output"):
                continue
            if node.op != "call_function":
                raise InputError(
                    f"The node {node.name} is a {node.op}. A program holds only calls of ops, such "
                    "as torch.ops.aten.add.Tensor, and weights from Builder.weight."
                )
            node.meta.setdefault("module", "")
            if recipe := recipe_of(node):
                node.meta["val"] = Builder(node).fake(recipe.shape, recipe.dtype)
            else:
                node.target = op_of(node.target)
                node.args, node.kwargs = all_arguments(node.target, node.args, node.kwargs)
                node.meta["val"] = _infer(facts(part), node.target, node.args, node.kwargs)


def _infer(known: Facts, op: Any, args: Any, kwargs: Any) -> Any:
    # Blocks repeat, so nearly every call has been inferred before.
    key = (op, signature(args), signature(kwargs))
    if key not in known.inferred:
        values, named = fx.map_arg((args, kwargs), lambda node: node.meta["val"])
        env: Any = known.fake_mode.shape_env
        # Without the Python dispatcher, some C++ kernels would fix the dynamic sizes.
        with known.fake_mode, enable_python_dispatcher(), env.ignore_fresh_unbacked_symbols():
            run = _blank_linear if op is aten.linear.default else op
            known.inferred[key] = run(*values, **named)
    return known.inferred[key]


def _blank_linear(x: Any, weight: Any, bias: Any = None) -> torch.Tensor:
    """torch's own inference, through symbolic reshapes, would take a sixth of the passes' time."""
    if weight.shape[1:] == x.shape[-1:] and weight.dtype == x.dtype and bias is None:
        return x.new_empty(*x.shape[:-1], weight.shape[0])
    return aten.linear.default(x, weight, bias)


def identifier(name: str) -> str:
    return re.sub(r"\W", "_", name)


def is_buildable(dim: Dim) -> bool:
    """Whether `dim` is made of sums and products of the inputs' sizes."""
    if isinstance(dim, int) or dim.is_Integer:
        return True
    if isinstance(dim, sympy.Symbol):
        return dim.name.startswith("s")  # torch names the sizes that depend on values u0, u1...
    return (dim.is_Mul or dim.is_Add) and all(map(is_buildable, dim.args))


def signature(argument: Any) -> Any:
    """All of an argument that a result's shape and dtype depend on, hashable."""
    if isinstance(argument, fx.Node):
        value = argument.meta["val"]
        if isinstance(value, torch.Tensor):
            return shape_of(argument), value.dtype
        return "node", signature(value)
    if isinstance(argument, torch.Tensor):
        return signature(argument.shape), argument.dtype
    if isinstance(argument, _SYMBOLIC):
        return argument.node.expr
    if isinstance(argument, list | tuple):
        return tuple(map(signature, argument))
    if isinstance(argument, dict):
        return tuple((name, signature(item)) for name, item in argument.items())
    return type(argument), argument  # 1, 1.0 and True promote differently


def all_arguments(op: Any, args: Any, kwargs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Positional wherever the schema allows, with defaults filled in."""
    rest = _positional(op)[len(args) :]
    kwargs = dict(kwargs)
    return (*args, *[kwargs.pop(name, default) for name, default in rest]), kwargs


@cache
def _positional(op: Any) -> tuple[tuple[str, Any], ...]:
    arguments = schema.arguments if (schema := schema_of(op)) else ()
    return tuple((arg.name, arg.default_value) for arg in arguments if not arg.kwarg_only)
