"""Finds LoRA written out by hand, as our own layers write it too.

    x Wᵀ + s (x Aᵀ) Bᵀ   ->  x lora(W, B, A, s)ᵀ
    E[ids] + s A[ids] Bᵀ  ->  lora(E, A, Bᵀ, s)[ids]
    W + s B A             ->  lora(W, B, A, s)

Expects a canonical program. The scale may be applied in several steps, anywhere on the branch.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx

from lora_graph.graph import ops
from lora_graph.graph.builder import Builder
from lora_graph.graph.constants import constant_nodes
from lora_graph.graph.program import args, calls, shape_of, tidy, unpack
from lora_graph.passes.declining import declined

aten = torch.ops.aten


@dataclass
class _Branch:
    """`op` on `x`, with the matrix scale * left @ right."""

    op: Any
    x: fx.Node | None
    left: fx.Node
    right: fx.Node
    scale: float


def match_lora(program: fx.GraphModule) -> fx.GraphModule:
    constants = constant_nodes(program)
    for node in calls(program, aten.add.Tensor):
        if node.kwargs or not all(isinstance(term, fx.Node) for term in node.args):
            continue
        for total, term in (args(node), args(node)[::-1]):
            branch = _branch(Builder(node), term, constants)
            if branch and _absorb(node, total, branch, constants):
                break
            if branch and branch.op:
                declined(node, "folded adapter", "no other term is a like product of its input")
    return tidy(program)


def _unscaled(node: fx.Node) -> tuple[fx.Node, float]:
    match unpack(node):
        case aten.mul.Tensor, x, int(factor) | float(factor):
            x, scale = _unscaled(x)
            return x, scale * factor
        case aten.div.Tensor, x, int(divisor) | float(divisor) if divisor:
            x, scale = _unscaled(x)
            return x, scale / divisor
    return node, 1.0


def _branch(build: Builder, term: fx.Node, constants: set[fx.Node]) -> _Branch | None:
    term, scale = _unscaled(term)
    match unpack(term):
        case aten.mul.Tensor, a, b if gains := [
            x for x in (a, b) if x in constants and set(shape_of(x)) <= {1}
        ]:
            # A scale that is a tensor goes into the left factor.
            if inner := _branch(build, b if gains[0] is a else a, constants):
                left = build.call(aten.mul.Tensor, inner.left, build.reshape(gains[0], ()))
                return replace(inner, left=left, scale=scale * inner.scale)
        case aten.matmul.default | aten.mm.default, left, right if term in constants:
            if len(shape_of(left)) == len(shape_of(right)) == 2:
                return _Branch(None, None, left, right, scale)
        case aten.permute.default, x, [1, 0] if term in constants:
            if inner := _branch(build, x, constants):
                left, right = (build.permute(x, (1, 0)) for x in (inner.right, inner.left))
                return _Branch(None, None, left, right, scale * inner.scale)
        case aten.linear.default, middle, up, None if up in constants:
            if product := _branch(build, up, constants):
                scale *= product.scale
                return _Branch(aten.linear.default, middle, product.left, product.right, scale)
            middle, inner_scale = _unscaled(middle)
            match unpack(middle):
                case aten.linear.default, x, down, None if down in constants:
                    x, input_scale = _unscaled(x)
                    return _Branch(middle.target, x, up, down, scale * inner_scale * input_scale)
                case aten.embedding.default, down, ids, *_ if down in constants:
                    up = build.permute(up, (1, 0))
                    return _Branch(middle.target, ids, down, up, scale * inner_scale)
    return None


def _terms(total: fx.Node) -> Iterator[fx.Node]:
    """The terms of a sum that nothing else reads."""
    if len(total.users) == 1:
        yield total
        if total.target is aten.add.Tensor and not total.kwargs:
            for term in total.all_input_nodes if total.args[0] is not total.args[1] else ():
                yield from _terms(term)


def _absorb(node: fx.Node, total: fx.Node, branch: _Branch, constants: set[fx.Node]) -> bool:
    """Move `branch` into the weight of the term of `total` that it adapts."""
    build = Builder(node)

    def adapted(weight: fx.Node) -> fx.Node | None:
        shape = (shape_of(branch.left)[0], shape_of(branch.right)[1])
        if weight not in constants or shape_of(weight) != shape:
            return None
        new = build.call(ops.lora, weight, branch.left, branch.right, branch.scale, None)
        constants.add(new)
        return new

    if shape_of(total) != shape_of(node):
        return False
    if branch.op is None:
        weight = adapted(total)
        return weight is not None and bool(build.replace(weight))
    x_at, weight_at = (0, 1) if branch.op is aten.linear.default else (1, 0)
    for base in _terms(total):
        same_input = base.target is branch.op and _unscaled(args(base)[x_at]) == (branch.x, 1.0)
        if same_input and (weight := adapted(args(base)[weight_at])):
            base.update_arg(weight_at, weight)
            _hoist(weight, base)
            build.replace(total)
            node.args = ()  # so that `total` has one reader again, for the next adapter in the sum
            return True
    return False


def _hoist(constant: fx.Node, user: fx.Node) -> None:
    if constant > user:
        for source in constant.all_input_nodes:
            _hoist(source, user)
        user.prepend(constant)
