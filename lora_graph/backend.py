"""`torch.compile(model, backend="lora_graph")`: runs forward as ranks in ONNX Runtime."""

import tempfile
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import Tensor, fx, nn

from lora_graph.errors import InputError, VerificationError
from lora_graph.export.options import check_options
from lora_graph.export.pipeline import compile
from lora_graph.graph.execute import difference
from lora_graph.private.torch import is_static_input, version_of
from lora_graph.runtime import load

_DEFAULTS: dict[str, Any] = {"ranks": 2, "vocab_layout": None, "threads": None, "frozen": False}


def backend(
    graph: fx.GraphModule, example_inputs: Sequence[Any], options: Mapping[str, Any] | None = None
) -> Any:
    if unknown := set(options or ()) - set(_DEFAULTS):
        raise InputError(
            f"The lora_graph backend has no option {', '.join(sorted(unknown))}. Its options are "
            f"{', '.join(_DEFAULTS)}."
        )
    options = _DEFAULTS | dict(options or ())
    check_options(options["ranks"], "fp32", "cpu", options["vocab_layout"])
    return _Compiled(graph, example_inputs, options).run


class _Compiled:
    """One of Dynamo's graphs. Its weights come with each call, and may be any module's.

    Each argument is a weight, a tensor, the size of a tensor's dynamic axis, or a plain number.
    """

    def __init__(
        self, graph: fx.GraphModule, examples: Sequence[Any], options: dict[str, Any]
    ) -> None:
        self.graph, self.options = graph, options
        nodes = graph.graph.find_nodes(op="placeholder")
        fakes = [node.meta["example_value"] for node in nodes]
        tensors = [
            p for p, x in enumerate(examples) if torch.is_tensor(x) and not _wraps_number(nodes[p])
        ]
        self.weights = [place for place in tensors if _is_weight(examples[place])]
        self.tensors = [place for place in tensors if place not in self.weights]
        self.dynamic = {
            place: [dim for dim, size in enumerate(fakes[place].shape) if not isinstance(size, int)]
            for place in self.tensors
        }
        axes = {str(fakes[p].shape[dim]): (p, dim) for p in self.tensors for dim in self.dynamic[p]}
        others = [place for place in range(len(nodes)) if place not in tensors]
        self.sizes = {p: axes[str(fakes[p])] for p in others if str(fakes[p]) in axes}
        self.numbers = [place for place in others if place not in self.sizes]
        self.exports: dict[tuple[int, ...], tuple[Any, _Export]] = {}

    def run(self, *arguments: Any) -> Sequence[Any]:
        _refuse_unless_inference([x for x in arguments if torch.is_tensor(x)])
        if not self.tensors:
            return self.graph(*arguments)  # only weights, so nothing to split
        weights = [arguments[place] for place in self.weights]
        owner = tuple(map(id, weights))
        content = (
            [arguments[place] for place in self.numbers],
            self.options["frozen"] or _digest(weights),
        )
        if owner not in self.exports:
            for weight in weights:
                weakref.finalize(weight, self.exports.pop, owner, None)
        elif self.exports[owner][0] == content:
            # Dynamo may give one graph more sizes than our trace of it takes.
            with suppress(InputError):
                return self.exports[owner][1].run(arguments)
        self.exports.pop(owner, None)  # first, so that two copies are never in memory
        self.exports[owner] = content, _Export(self, arguments)
        return self.exports[owner][1].run(arguments)


class _Bound(nn.Module):
    """Dynamo's graph as a module that owns its weights, and takes its other tensors by name."""

    def __init__(self, compiled: _Compiled, arguments: Sequence[Any]) -> None:
        super().__init__()
        for place in compiled.weights:
            self.register_parameter(
                f"weight{place}", nn.Parameter(arguments[place].detach(), False)
            )
        # A numpy scalar has `item` too, and is a constant to the tracer.
        numbers = {place: arguments[place] for place in compiled.numbers}
        self.numbers = {p: x.numpy()[()] if torch.is_tensor(x) else x for p, x in numbers.items()}
        self.sizes, self.weights, self.tensors = compiled.sizes, compiled.weights, compiled.tensors
        self.call = lambda given: compiled.graph(*(given[place] for place in range(len(given))))

    def forward(self, **inputs: Tensor) -> dict[str, Tensor]:
        tensors = {place: inputs[f"input{place}"] for place in self.tensors}
        tensors |= {place: getattr(self, f"weight{place}") for place in self.weights}
        sizes = {place: tensors[source].shape[dim] for place, (source, dim) in self.sizes.items()}
        versions = [version_of(tensor) for tensor in tensors.values()]
        results = self.call(tensors | sizes | self.numbers)
        if versions != [version_of(tensor) for tensor in tensors.values()]:
            raise InputError(
                "This forward changes an input or a buffer in place, which ONNX Runtime cannot do "
                "for it. Put the model in eval mode, and pass no cache."
            )
        return {
            f"output{place}": x if torch.is_tensor(x) else torch.full((), x)
            for place, x in enumerate(results)
        }


class _Export:
    """A temporary bundle, checked against eager torch on the call that it was made for."""

    def __init__(self, compiled: _Compiled, arguments: Sequence[Any]) -> None:
        self.tensors, options = compiled.tensors, compiled.options
        self.folder = tempfile.TemporaryDirectory(prefix="lora-graph-")
        out = Path(self.folder.name, "bundle")
        compile(
            _Bound(compiled, arguments),
            {f"input{place}": arguments[place] for place in self.tensors},
            ranks=options["ranks"],
            vocab_layout=options["vocab_layout"],
            dynamic_axes={f"input{place}": dims for place, dims in compiled.dynamic.items()},
            out=out,
            verify=False,
        )
        self.model = load(out, threads=options["threads"])
        expected = compiled.graph(*arguments)
        self.is_tensor = list(map(torch.is_tensor, expected))
        for actual, wanted in zip(self.run(arguments), expected, strict=True):
            if problem := difference(torch.as_tensor(actual), torch.as_tensor(wanted)):
                raise VerificationError(f"The compiled graph differs from eager torch: {problem}")

    def run(self, arguments: Sequence[Any]) -> list[Any]:
        results = self.model.run({f"input{p}": arguments[p].detach().numpy() for p in self.tensors})
        return [
            torch.from_numpy(results[f"output{place}"])
            if is_tensor
            else results[f"output{place}"].item()
            for place, is_tensor in enumerate(self.is_tensor)
        ]


def _wraps_number(node: fx.Node) -> bool:
    """Dynamo passes a float that may vary as a tensor, and takes it out again."""
    return bool(node.users) and all(user.target == "item" for user in node.users)


def _is_weight(example: Any) -> bool:
    return isinstance(example, nn.Parameter) or is_static_input(example)


def _refuse_unless_inference(tensors: list[Tensor]) -> None:
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        raise InputError(
            "This call needs gradients, and the lora_graph backend computes none. Call the model "
            "under torch.no_grad() or torch.inference_mode()."
        )
    for tensor in tensors:
        if not tensor.is_cpu or (
            tensor.is_floating_point() and tensor.dtype != torch.float32 and tensor.ndim
        ):
            raise InputError(
                f"The lora_graph backend runs in fp32 on the CPU, and got a {tensor.dtype} tensor "
                f"on {tensor.device}. Call model.float().cpu() first."
            )


def _digest(weights: list[Tensor]) -> int:
    """An edit through `.data` changes neither a weight's version nor its address, so read all."""
    digest = xxhash.xxh3_64()
    for weight in weights:
        digest.update(weight.detach().contiguous().numpy().data)
    return digest.intdigest()
