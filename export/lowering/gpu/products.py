"""Products by a stored matrix, and lookups in one. Only weights are ever integers."""

import operator

import numpy as np
import torch
from onnx import TensorProto
from torch import fx

from lora_graph.errors import InputError
from lora_graph.export.lowering import integers, products
from lora_graph.export.lowering.emitter import MICROSOFT, Emitter, gpu_lowering, ints
from lora_graph.export.lowering.gpu.halves import in_halves, narrowed
from lora_graph.graph import ops
from lora_graph.graph.program import args, dtype_of, name_of, recipe_of, shape_of, unpack
from lora_graph.passes.add_slots import slot
from lora_graph.weights.grouped import GroupedInt8, InGroups
from lora_graph.weights.quantised import Half, Integers

aten = torch.ops.aten

_FAN_IN = 6  # WebGPU cuts a longer Concat into runs, and fails on a run of empty tensors.


@gpu_lowering(aten.linear.default)
def linear(node: fx.Node, emit: Emitter) -> str | None:
    x, weight, bias = args(node)
    recipe = recipe_of(weight)
    if not recipe or len(recipe.shape) != 2 or dtype_of(x) != torch.float32:
        return None
    inputs = emit[x]
    if isinstance(recipe, Integers):
        inputs = integers.balanced(emit, inputs, emit.weight(weight)[-1])

    def multiply(halves: str) -> str:
        # The CPU multiplies in fp32, and would drop the casts around a bare product. With this
        # between them, which costs a GPU no kernel, verification sees what overflows.
        return emit.op("Reshape", _multiply(emit, halves, weight), ints(*[0] * len(shape_of(x))))

    if isinstance(recipe, Half | Integers):
        product = in_halves(emit, inputs, multiply, _is_bounded(x))
    else:
        product = _multiply(emit, inputs, weight)
    return emit.op("Add", product, bias) if bias else product


def _is_bounded(x: fx.Node) -> bool:
    """Whether a norm gives it, or an attention, which is in fp16 already."""
    match unpack(x):
        case (operator.getitem, source, 0) | (aten.reshape.default | ops.take_tokens, source, _):
            return _is_bounded(source)
    norms = aten.rms_norm.default, aten.layer_norm.default, ops.add_rms_norm
    return x.target in (*norms, ops.cached_attention)


def _multiply(emit: Emitter, x: str, weight: fx.Node, expert: int | None = None) -> str:
    """x Wᵀ. ONNX Runtime transposes a matrix, and narrows its scales, once as it loads."""
    recipe, (matrix, *rest) = recipe_of(weight), emit.weight(weight, expert)
    if not isinstance(recipe, Integers):
        return emit.op("MatMul", x, emit.op("Transpose", matrix))
    if not isinstance(recipe, InGroups) or recipe.rotation > 1:
        raise _unfit(weight)
    out, features = recipe.shape[-2:]
    return emit.op(
        "MatMulNBits",
        *(x, matrix, narrowed(emit, rest[0])),
        domain=MICROSOFT,
        bits=recipe.bits,
        block_size=recipe.group,
        K=features,
        N=out,
    )


def _unfit(weight: fx.Node) -> InputError:
    return InputError(
        f"{name_of(weight)} is {type(recipe_of(weight)).__name__}, which a GPU cannot read there. "
        "Make it Half or GroupedInt8."
    )


@gpu_lowering(slot)
def low_rank(node: fx.Node, emit: Emitter) -> str:
    x, *factors = args(node)
    for factor in factors:
        *rows, out, features = range(len(shape_of(factor)))
        x = emit.op("MatMul", x, emit.op("Transpose", factor, perm=[*rows, features, out]))
    return x


@gpu_lowering(aten.embedding.default)
def embedding(node: fx.Node, emit: Emitter) -> str:
    table, ids = args(node)[:2]
    recipe = recipe_of(table)
    if not isinstance(recipe, Integers):
        return products.embedding(node, emit)
    if not isinstance(recipe, GroupedInt8):
        raise _unfit(table)
    codes, scales, balance = emit.weight(table)
    groups = emit.op("Cast", emit.op("Gather", codes, ids), to=TensorProto.FLOAT)
    steps = emit.op("Unsqueeze", emit.op("Gather", scales, ids), ints(-1))
    groups = emit.op("Mul", emit.op("Sub", groups, np.float32(recipe.zero)), steps)
    rows = emit.op("Reshape", groups, ints(*[0] * len(shape_of(ids)), -1))
    if recipe.shape[-1] % recipe.group:
        rows = emit.op("Slice", rows, ints(0), ints(recipe.shape[-1]), ints(-1))
    return emit.op("Mul", rows, balance)


@gpu_lowering(ops.expert_linear)
def expert_linear(node: fx.Node, emit: Emitter) -> str:
    """The host learns how many rows each expert has, since that gives the products' shapes."""
    weight = args(node)[1]
    experts, recipe = shape_of(weight)[0], recipe_of(weight)

    def by_experts(rows: str, owners: str, counts: str) -> str:
        def multiply(x: str) -> str:
            shares = emit.op_with_outputs(experts, "Split", x, counts, axis=0)
            results = [_multiply(emit, x, weight, expert) for expert, x in enumerate(shares)]
            while len(results) > 1:
                runs = (results[at : at + _FAN_IN] for at in range(0, len(results), _FAN_IN))
                results = [emit.op("Concat", *run, axis=0) for run in runs]
            return results[0]

        if isinstance(recipe, Half | Integers):
            return in_halves(emit, rows, multiply, bounded=False)
        return multiply(rows)

    return products.sorted_by_expert(node, emit, by_experts)
