"""Runs torch.export, with dynamic batch and sequence axes, and explains what it refuses."""

import logging
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr, suppress
from io import StringIO
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, fx, nn
from torch.export import Dim, ExportedProgram

from lora_graph.errors import InputError
from lora_graph.graph.assumptions import Branches, assumed_sizes, noting_branches
from lora_graph.graph.axes import share_batch
from lora_graph.graph.kinds import mutates
from lora_graph.graph.repeats import restoring, tracing_each_kind_once
from lora_graph.graph.scopes import noting_scopes
from lora_graph.manifest.sizes import Sizes
from lora_graph.private.torch import dynamo_config, pytree

ROOT = "model"  # the traced module's path inside the exported program


class _Flat(nn.Module):
    """Takes and returns flat tuples of tensors, so torch need know nothing of the model's types."""

    def __init__(self, model: nn.Module, run: Callable[..., tuple[Tensor, ...]]) -> None:
        super().__init__()
        self.add_module(ROOT, model)
        self.run = run

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        return self.run(*tensors)


def name_outputs(result: Any) -> dict[str, Tensor]:
    """Fields keep their names, a lone tensor is "output", a tuple is "output_0", "output_1"..."""
    named = {}
    for path, leaf in pytree.tree_flatten_with_path(result)[0]:
        keys = [getattr(key, "key", getattr(key, "name", getattr(key, "idx", ""))) for key in path]
        if not keys or isinstance(keys[0], int):
            keys.insert(0, "output")
        if isinstance(leaf, Tensor):
            named["_".join(map(str, keys))] = leaf
    return named


def capture(
    module: nn.Module,
    call: Any,
    examples: Mapping[str, Tensor],
    dynamic_axes: Mapping[str, Sequence[int]],
) -> tuple[ExportedProgram, list[str], Sizes]:
    """The functional graph of `call(**examples)`, its outputs' names, and its sizes."""
    for name, dims in dynamic_axes.items():
        if name not in examples or not set(dims) <= set(range(examples[name].ndim)):
            shapes = ", ".join(f"{known} {list(x.shape)}" for known, x in examples.items())
            raise InputError(
                f"dynamic_axes gives {name} the axes {list(dims)}, but the inputs are {shapes}. "
                "Name one of them, with axes that count from 0."
            )
    axes = [list(dynamic_axes.get(name, range(min(x.ndim, 2)))) for name, x in examples.items()]
    outputs: list[str] = []

    def run(*tensors: Tensor) -> tuple[Tensor, ...]:
        named = name_outputs(call(**dict(zip(examples, tensors, strict=True))))
        outputs[:] = named
        return tuple(named.values())

    def attempt(tensors: tuple[Tensor, ...]) -> tuple[ExportedProgram, list[str], Sizes]:
        branches: Branches = set()
        exported = _export(_Flat(module, run), module, tensors, axes, branches)
        share_batch(exported, list(examples.values()))
        return exported, outputs, assumed_sizes(exported, branches)

    *hopeful, given = _widenings(list(examples.values()), axes)
    with _quietly(), torch.no_grad():
        for tensors in hopeful:
            with suppress(Exception):  # the axis of size 1 was not a batch or a sequence
                return attempt(tensors)
        try:
            return attempt(given)
        except InputError:
            raise
        except Exception as error:
            raise InputError(_explain(module, error)) from error


def _widenings(tensors: list[Tensor], axes: list[list[int]]) -> list[tuple[Tensor, ...]]:
    """The examples with dynamic axes of size 1 grown, since torch fixes those; last, as given."""
    attempts = {}
    for last in (None, 1, 0):
        attempt = []
        for tensor, dims in zip(tensors, axes, strict=True):
            shape = [
                2 + d if size == 1 and d in dims[:last] else size
                for d, size in enumerate(tensor.shape)
            ]
            # A copy, or two examples that are one tensor would become one input.
            attempt.append(tensor.expand(shape).clone(memory_format=torch.contiguous_format))
        attempts[tuple(tensor.shape for tensor in attempt)] = tuple(attempt)
    return list(attempts.values())


def _export(
    flat: _Flat,
    module: nn.Module,
    tensors: tuple[Tensor, ...],
    axes: list[list[int]],
    branches: Branches,
) -> ExportedProgram:
    shapes = tuple(dict.fromkeys(dims, Dim.AUTO) for dims in axes)
    with (
        tracing_each_kind_once(module, lambda: flat(*(tensor.clone() for tensor in tensors))),
        restoring(module),
        noting_scopes(module),
        noting_branches(branches),
        # With symbolic sizes, a cache entry costs as much to make as the call that it saves.
        dynamo_config.patch(fake_tensor_cache_enabled=False),
        patch.object(fx.config, "do_not_emit_stack_traces", True),  # Nothing reads them.
    ):
        exported = torch.export.export(flat, tensors, dynamic_shapes=(shapes,), strict=False)
    if any(map(mutates, exported.graph_module.modules())):
        return exported.run_decompositions({})
    return exported


@contextmanager
def _quietly() -> Iterator[None]:
    """torch prints partial graphs and logs tracebacks of the errors that we go on to explain."""
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(StringIO()):
            yield
    finally:
        logging.disable(level)


def _explain(module: nn.Module, error: Exception) -> str:
    libraries = Path(torch.__file__).parent, Path(__file__).parent
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not any(map(Path(frame.filename).is_relative_to, libraries))
    ]
    place = ""
    if frames:
        place = f" at {Path(frames[-1].filename).name}:{frames[-1].lineno} (`{frames[-1].line}`)"
    start = f"{type(module).__name__} cannot be traced{place}"
    if "DataDependent" in type(error).__name__:
        return (
            f"{start}: what it does next depends on a tensor's values, which one graph cannot "
            "express. Write that step with torch.where or other tensor ops."
        )
    cause = next(iter(str(error).strip().splitlines()), type(error).__name__)[:300]
    return f"{start}: {cause}. Check that forward runs on these inputs and under torch.export."
