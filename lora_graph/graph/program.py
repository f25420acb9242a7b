"""A program is a plain `fx.GraphModule` of ATen ops, with weights that hold no values.

`node.meta["val"]` is a node's fake tensor, with symbolic batch and sequence sizes, and
`meta.MODULE` is the path of the module that made it. An op's arguments are all
positional, defaults included, except those that its schema makes keyword-only.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import sympy
import torch
from torch import fx, nn

from lora_graph.errors import InputError
from lora_graph.graph import meta
from lora_graph.layout import VocabLayout
from lora_graph.manifest.bundle import Precision, Replicated, Target
from lora_graph.manifest.graphs import Decoder
from lora_graph.manifest.sizes import Condition
from lora_graph.private.torch import FakeTensorMode, LazyGraphModule, op_of
from lora_graph.weights.read import read
from lora_graph.weights.recipes import Recipe

Dim: TypeAlias = int | sympy.Expr


class Weight:
    """The target of a weight's node. Its values are read only when the program runs."""

    __name__ = "weight"

    def __init__(self, recipe: Recipe, name: str) -> None:
        self.recipe = recipe
        self.name = name

    def __call__(self) -> torch.Tensor:
        return read(self.recipe)


@dataclass
class Facts:
    """What a program's graph does not say: what was asked for, and what the passes found."""

    fake_mode: FakeTensorMode
    outputs: list[str]
    axes: dict[sympy.Symbol, str]
    min_sizes: dict[str, int]
    max_sizes: dict[str, int]
    conditions: list[Condition] = field(default_factory=list)
    causal_lm: bool = False
    has_encoder: bool = False  # Its second input is an encoder's, which the decoder attends to.

    ranks: int = 1
    vocab_widths: Sequence[int] | None = None
    precision: Precision = "fp32"
    target: Target = "cpu"

    layout: VocabLayout | None = None
    decoder: Decoder | None = None
    folded: list[str] = field(default_factory=list)
    replicated: list[Replicated] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    inferred: dict[Any, Any] = field(default_factory=dict, repr=False)  # the Builder's cache


def new_program(graph: fx.Graph, known: Facts, root: nn.Module | None = None) -> fx.GraphModule:
    # Generating the module's code after each pass would cost more than the passes do.
    program = LazyGraphModule(root or nn.Module(), graph, "Program")
    program.meta["facts"] = known
    return program


def facts(program: fx.GraphModule) -> Facts:
    if "facts" not in program.meta:
        raise InputError(
            "This GraphModule is not a program yet. Pass it to lora_graph.trace with example "
            "inputs, and run passes on the result."
        )
    return program.meta["facts"]


def rank_programs(program: fx.GraphModule) -> list[fx.GraphModule]:
    """Each rank's program once it is split; until then, the program itself."""
    return list(getattr(program, "ranks", [program]))


def tidy(program: fx.GraphModule) -> fx.GraphModule:
    """Drop the nodes that nothing uses. A pass ends with this."""
    for part in rank_programs(program):
        for node in reversed(part.graph.nodes):
            if node.op == "call_function" and not node.users:
                part.graph.erase_node(node)
        part.recompile()
    return program


def require(program: fx.GraphModule, key: str, by: str, then: str) -> None:
    """Refuse unless the pass `by` has left `key` on every node, as the pass `then` expects."""
    for node in program.graph.nodes:
        if key not in node.meta:
            raise InputError(
                f"{then} expects what {by} leaves, and the node {node.name} lacks it. Run {by} "
                "first, and any pass that adds nodes before place or after split."
            )


def inputs(program: fx.GraphModule) -> list[fx.Node]:
    return program.graph.find_nodes(op="placeholder")


def outputs(program: fx.GraphModule) -> list[fx.Node]:
    return list(program.graph.output_node().args[0])  # type: ignore[arg-type]


def calls(program: fx.GraphModule, *targets: Any) -> list[fx.Node]:
    """The nodes that call any of `targets`, in order."""
    wanted = set(map(op_of, targets))
    return [node for node in program.graph.nodes if node.target in wanted]


def ancestors(
    nodes: Iterable[fx.Node], until: Callable[[fx.Node], bool] = lambda node: False
) -> set[fx.Node]:
    """`nodes` and all that they are computed from, but nothing before a node that is `until`."""
    pending, seen = list(nodes), set()
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            pending += () if until(node) else node.all_input_nodes
    return seen


def unpack(node: Any) -> tuple[Any, ...]:
    """(op, *arguments), for `match`; empty for anything that is not a node."""
    return (node.target, *node.args) if isinstance(node, fx.Node) else ()


def args(node: fx.Node) -> tuple[Any, ...]:
    return node.args


def recipe_of(node: Any) -> Recipe | None:
    """A weight's recipe; None for anything else."""
    target = getattr(node, "target", None)
    return target.recipe if isinstance(target, Weight) else None


def name_of(node: fx.Node) -> str:
    """What the model's author would call `node`."""
    if isinstance(node.target, Weight):
        return node.target.name
    return node.meta.get(meta.MODULE) or node.name


def is_tensor(node: Any) -> bool:
    return isinstance(node, fx.Node) and isinstance(node.meta.get("val"), torch.Tensor)


def dim_of(size: int | torch.SymInt) -> Dim:
    if isinstance(size, int):
        return size
    expr = size.node.expr
    return int(expr) if expr.is_number else expr


def shape_of(node: fx.Node) -> tuple[Any, ...]:
    """Sizes as ints or sympy expressions, which compare without adding a guard."""
    value = node.meta["val"]
    # Many nodes share one fake tensor, and reading symbolic sizes is slow.
    if "lora_graph_dims" not in value.__dict__:
        value.lora_graph_dims = tuple(map(dim_of, value.shape))
    return value.lora_graph_dims


def dtype_of(node: fx.Node) -> torch.dtype:
    return node.meta["val"].dtype
