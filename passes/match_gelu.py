"""0.5 x (1 + tanh(√(2/π) (x + 0.044715 x³)))  ->  gelu(x, approximate="tanh")

Expects a canonical program. Eight passes over the widest activations become one.
"""

import math
from typing import Any

import torch
from torch import fx

from lora_graph.graph.builder import Builder
from lora_graph.graph.program import calls, tidy, unpack

aten = torch.ops.aten


def match_gelu(program: fx.GraphModule) -> fx.GraphModule:
    for node in calls(program, aten.mul.Tensor):
        match unpack(node.args[0]):
            case aten.mul.Tensor, x, 0.5:
                cube = (aten.mul.Tensor, (aten.pow.Tensor_Scalar, x, 3), 0.044715)
                inner = (aten.mul.Tensor, (aten.add.Tensor, x, cube), math.sqrt(2 / math.pi))
                if _is(node.args[1], (aten.add.Tensor, (aten.tanh.default, inner), 1)):
                    build = Builder(node)
                    build.replace(build.call(aten.gelu.default, x, approximate="tanh"))
    return tidy(program)


def _is(node: Any, pattern: Any) -> bool:
    if not isinstance(pattern, tuple):
        return node == pattern
    call = unpack(node)
    return len(call) == len(pattern) and not node.kwargs and all(map(_is, call, pattern))
