"""From a weightless module to one flat program."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from lora_graph.errors import InputError
from lora_graph.graph import ops
from lora_graph.graph.axes import name_axes
from lora_graph.graph.builder import Builder, all_arguments
from lora_graph.graph.capture import ROOT, capture
from lora_graph.graph.program import Facts, args, new_program, tidy
from lora_graph.graph.repeats import enter_block, leave_block, repeat_block
from lora_graph.graph.scopes import scopes_of
from lora_graph.private.torch import HigherOrderOperator
from lora_graph.weights.recipes import Parameter, Recipe, Update, Values

higher_order = torch.ops.higher_order

_FACTORY_OPTIONS = {"device", "layout", "pin_memory", "memory_format"}


def trace_module(
    module: nn.Module,
    call: Callable[..., Any],
    examples: Mapping[str, Tensor],
    dynamic_axes: Mapping[str, Sequence[int]],
    weights: Mapping[str, Recipe],
    updates: Mapping[str, tuple[Update, ...]],
) -> fx.GraphModule:
    """Trace `call(**examples)`, which runs `module`. Each update becomes a `lora` node."""
    exported, output_names, sizes = capture(module, call, examples, dynamic_axes)
    if not output_names:
        raise InputError(
            f"{type(module).__name__}.forward returns no tensor. Return a tensor, or a tuple or "
            "dict of tensors."
        )
    _refuse_state(exported)
    sources = exported.graph.find_nodes(op="placeholder")[-len(examples) :]
    fake_mode = sources[0].meta["val"].fake_mode
    known = Facts(fake_mode, output_names, name_axes(exported), sizes.min_sizes, sizes.max_sizes)
    known.conditions = sizes.conditions

    graph = fx.Graph()
    program = new_program(graph, known)
    env: dict[fx.Node, Any] = {}
    for name, source in zip(examples, sources, strict=True):
        env[source] = graph.placeholder(name)
        env[source].meta["val"] = source.meta["val"]
    flattener = _Flattener(exported, Builder(graph.output(())), weights, updates)
    results = flattener.copy_graph(exported.graph_module, env)
    kinds = [spec.kind for spec in exported.graph_signature.output_specs]
    returned = [x for x, kind in zip(results, kinds, strict=True) if kind == OutputKind.USER_OUTPUT]
    graph.output_node().args = (tuple(returned),)
    return tidy(program)


def _refuse_state(exported: ExportedProgram) -> None:
    """A buffer that forward overwrites before it reads is scratch space, and does no harm."""
    signature = exported.graph_signature
    changed = {*signature.buffers_to_mutate.values(), *signature.parameters_to_mutate.values()}
    paths = {**signature.inputs_to_buffers, **signature.inputs_to_parameters}
    for node in exported.graph.find_nodes(op="placeholder"):
        overwritten = all(user.target is torch.ops.aten.copy.default for user in node.users)
        if paths.get(node.name) in changed and not overwritten:
            raise InputError(
                f"Each call of forward changes {_inside_root(paths[node.name])}, and a bundle "
                "keeps no such state. Make it an input and an output, or fix it in eval mode."
            )


class _Flattener:
    """Copies an exported graph, expanding repeated blocks and turning parameters into weights."""

    def __init__(
        self,
        exported: ExportedProgram,
        builder: Builder,
        weights: Mapping[str, Recipe],
        updates: Mapping[str, tuple[Update, ...]],
    ) -> None:
        self.builder, self.weights, self.updates = builder, weights, updates
        self.constants = exported.constants
        self.paths = {
            spec.arg.name: str(spec.target)
            for spec in exported.graph_signature.input_specs
            if spec.kind != InputKind.USER_INPUT
        }
        # Of each traced block: its inputs, the nodes made while it ran, and its outputs.
        self.blocks: dict[str, tuple[list[fx.Node], list[fx.Node], list[fx.Node]]] = {}
        self.made: list[fx.Node] = []
        # Nodes that stand for a parameter: its path, and whether it was used directly.
        self.parameters: dict[fx.Node, tuple[str, bool]] = {}

    def copy_graph(self, source: fx.GraphModule, env: dict[fx.Node, Any]) -> Any:
        for node in source.graph.nodes:
            if node.op == "placeholder":
                if node not in env:
                    env[node] = self.paths[node.name]
            elif node.op == "get_attr":
                env[node] = source.get_submodule(node.target)
            elif node.op == "call_function":
                env[node] = self._copy_call(node, env)
        return self._resolve(source.graph.output_node().args[0], env, ("",))

    def _copy_call(self, node: fx.Node, env: dict[fx.Node, Any]) -> Any:
        if node.target in (
            higher_order.wrap_with_set_grad_enabled,
            higher_order.wrap_with_autocast,
        ):
            return self._inline(node, env)
        scopes = scopes_of(node)
        arguments, named = self._resolve((node.args, node.kwargs), env, scopes)
        if node.target is operator.getitem and isinstance(arguments[0], list | tuple):
            return arguments[0][arguments[1]]
        if node.target is enter_block:
            # Stand-ins keep the block's inputs apart from values that all blocks share.
            stand_ins = [
                self._add(torch.ops.aten.alias.default, (x,), {}, x.meta) for x in arguments[0]
            ]
            self.made = []
            self.blocks[arguments[1]] = stand_ins, self.made, []
            return stand_ins
        if node.target is leave_block:
            self.blocks[arguments[1]][2].extend(arguments[0])
            self.made = []
            return arguments[0]
        if node.target is repeat_block:
            return self._repeat(*arguments[1:])
        if isinstance(node.target, HigherOrderOperator):
            raise InputError(
                f"{scopes[-1] or 'The model'} uses torch's {node.target.name()}, and control flow "
                "cannot be split. Write that step with torch.where or other tensor ops."
            )
        arguments, named = all_arguments(node.target, arguments, named)
        named = {name: value for name, value in named.items() if name not in _FACTORY_OPTIONS}
        meta = {"val": node.meta.get("val"), "module": scopes[-1]}
        return self._add(node.target, arguments, named, meta)

    def _inline(self, node: fx.Node, env: dict[fx.Node, Any]) -> Any:
        """A no_grad or autocast region. The program is fp32 and has no gradients."""
        start = next(i for i, arg in enumerate(node.args) if isinstance(arg, fx.Node))
        body, *operands = (env[arg] for arg in args(node)[start:])
        placeholders = body.graph.find_nodes(op="placeholder")
        return self.copy_graph(body, dict(zip(placeholders, operands, strict=True)))

    def _resolve(self, arguments: Any, env: dict[fx.Node, Any], scopes: tuple[str, ...]) -> Any:
        def resolve(node: fx.Node) -> Any:
            if not isinstance(target := env[node], str):
                return env[node]
            path = _inside_root(target)
            if path not in self.weights:
                return self.builder.weight(Values(self.constants[target]), path)
            return self._parameter(path, direct=path.rpartition(".")[0] not in scopes)

        return fx.map_arg(arguments, resolve)

    def _parameter(self, path: str, direct: bool) -> fx.Node:
        build = self.builder
        build.module = path.rpartition(".")[0]
        node = build.weight(Parameter(path, self.weights[path], direct), path)
        for update in () if direct else self.updates.get(path, ()):
            left = build.weight(update.left, f"{path}.lora_left")
            right = build.weight(update.right, f"{path}.lora_right")
            magnitude = update.magnitude and build.weight(update.magnitude, f"{path}.magnitude")
            node = build.call(ops.lora, node, left, right, update.scale, magnitude)
            node.meta["from_adapter"] = True
        self.parameters[node] = path, direct
        self.made.append(node)
        return node

    def _repeat(self, tensors: list[fx.Node], path: str, first: str) -> list[fx.Node]:
        def moved(name: str) -> str:
            return path + name[len(first) :] if f"{name}.".startswith(f"{first}.") else name

        stand_ins, made, results = self.blocks[first]
        copies = dict(zip(stand_ins, tensors, strict=True))
        for node in made:
            if node in self.parameters:
                name, direct = self.parameters[node]
                copies[node] = self._parameter(moved(name), direct)
            else:
                arguments, named = fx.map_arg((node.args, node.kwargs), lambda x: copies.get(x, x))
                meta = node.meta | {"module": moved(node.meta["module"])}
                copies[node] = self._add(node.target, arguments, named, meta)
        return [copies.get(result, result) for result in results]

    def _add(self, target: Any, arguments: Any, named: Any, meta: dict[str, Any]) -> fx.Node:
        graph = self.builder.graph
        with graph.inserting_before(self.builder.node):
            node = graph.call_function(target, tuple(arguments), named)
        node.meta.update(val=meta["val"], module=meta.get("module", ""))
        self.made.append(node)
        return node


def _inside_root(path: str) -> str:
    return "" if path == ROOT else path.removeprefix(f"{ROOT}.")
