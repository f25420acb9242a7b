"""Traces one block of each kind, where a ModuleList repeats it.

Symbolic tracing is slow, and a model's blocks are nearly all alike. A quick run on fake tensors
of fixed size logs each block's calls. While tracing, a block whose log equals an earlier one's
leaves only a `repeat_block` node, which `trace` replaces with a copy of the earlier block.

That run sees one size, and so no branch on a size. So the log also holds each attribute that the
block reads: the same code, on the same settings and arguments, takes the same path at every size.
"""

from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from lora_graph.graph.builder import signature
from lora_graph.graph.ops import define
from lora_graph.graph.scopes import intercepting
from lora_graph.graph.settings import noting_reads, outline
from lora_graph.private.torch import (
    FakeTensor,
    FakeTensorMode,
    TorchDispatchMode,
    compiling_state_context,
    disable_current_modes,
    no_dispatch,
    pytree,
    schema_of,
    version_of,
)

_CONTAINERS = (dict, OrderedDict, defaultdict, list, set)  # a subclass may be read-only


def _clones(tensors: list[Tensor]) -> list[Tensor]:
    return [tensor.clone() for tensor in tensors]


def _blanks(tensors: list[Tensor], *_: Any) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in tensors]  # A clone's strides are slow.


@define(_blanks)
def enter_block(tensors: list[Tensor], path: str) -> list[Tensor]:
    return _clones(tensors)


@define(_blanks)
def leave_block(tensors: list[Tensor], path: str) -> list[Tensor]:
    return _clones(tensors)


@define(_blanks)
def repeat_block(like: list[Tensor], tensors: list[Tensor], path: str, first: str) -> list[Tensor]:
    """The block at `path` on `tensors`. It works as `first` does, which gave `like`."""
    return _clones(like)


@contextmanager
def tracing_each_kind_once(module: nn.Module, run: Callable[[], Any]) -> Iterator[None]:
    """`run` calls `module` on its examples."""
    blocks = dict(_blocks(module))
    kinds = _kinds(module, blocks, run) if len(blocks) > 1 else {}
    traced: dict[Any, tuple[str, Any]] = {}

    def forward(path: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        tensors = _tensors((args, kwargs))
        kind = kinds[path], outline(args), outline(kwargs)
        if kind in traced:
            first, result = traced[kind]
            return _with_tensors(result, repeat_block(_tensors(result), tensors, path, first))
        args, kwargs = _with_tensors((args, kwargs), enter_block(tensors, path))
        result = original(*args, **kwargs)
        result = _with_tensors(result, leave_block(_tensors(result), path))
        traced[kind] = path, result
        return result

    with intercepting({path: blocks[path] for path in kinds}, forward):
        yield


def _blocks(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The children of the outermost lists, where two or more are of one class."""
    classes = Counter(map(type, module.children()))
    for name, child in module.named_children():
        repeated = isinstance(module, nn.ModuleList | nn.Sequential) and classes[type(child)] > 1
        if repeated and next(child.children(), None) is not None:
            yield prefix + name, child
        else:
            yield from _blocks(child, f"{prefix}{name}.")


def _kinds(module: nn.Module, blocks: dict[str, nn.Module], run: Any) -> dict[str, int]:
    """A number for each block that makes the same calls as some other."""
    log = _CallLog(blocks)
    try:
        with (
            restoring(module),
            intercepting(blocks, log.forward),
            noting_reads(log.read),
            compiling_state_context(),
            FakeTensorMode(allow_non_fake_inputs=True),
            log,
        ):
            run()
    except Exception:
        return {}  # torch.export meets the same fault, and explains it better
    calls = {path: tuple(call.entries) for path, call in log.calls.items() if call.self_contained}
    counts = Counter(calls.values())
    numbers = {entries: number for number, entries in enumerate(counts)}
    return {path: numbers[entries] for path, entries in calls.items() if counts[entries] > 1}


@contextmanager
def restoring(module: nn.Module) -> Iterator[None]:
    """Forget what forward leaves on a module, such as a fake tensor or a hook."""
    stores: list[Any] = [vars(part) for part in module.modules()]
    stores += [x for store in stores for x in store.values() if type(x) in _CONTAINERS]
    saved = list(map(copy, stores))
    try:
        yield
    finally:
        for store, content in zip(stores, saved, strict=True):
            store.clear()
            (store.extend if isinstance(store, list) else store.update)(content)


@dataclass
class _Call:
    names: dict[int, Any]  # by tensor id: an input, a weight of the block, or a result so far
    entries: list[Any] = field(default_factory=list)
    # Reads only its arguments and its own weights, and affects only its result.
    self_contained: bool = True


class _CallLog(TorchDispatchMode):
    def __init__(self, blocks: dict[str, nn.Module]) -> None:
        super().__init__()
        self.blocks = blocks
        self.calls: dict[str, _Call] = {}
        self.current: _Call | None = None
        self.private: dict[int, _Call] = {}
        self.results: dict[Any, FakeTensor] = {}
        self.alive: list[Tensor] = []  # so that no id is used twice

    def forward(self, path: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        tensors = _tensors((args, kwargs))
        self._check_for_leaks(tensors)
        block = self.blocks[path]
        weights = [*block.named_parameters(), *block.named_buffers()]
        call = _Call({id(tensor): name for name, tensor in chain(enumerate(tensors), weights)})
        call.entries.append((signature(tensors), tuple(call.names[id(t)] for t in tensors)))
        call.entries.append((type(block), outline(original)))
        call.entries += [(name, signature(weight)) for name, weight in weights]
        call.self_contained = bool(tensors) and path not in self.calls and not self.current
        if outer := self.current:
            outer.self_contained = False
        self.calls[path] = self.current = call
        versions = [version_of(tensor) for tensor in tensors]
        result = original(*args, **kwargs)
        call.self_contained &= versions == [version_of(tensor) for tensor in tensors]
        leaves, structure = pytree.tree_flatten(result)
        call.entries.append((str(structure), self._describe(call, leaves)))
        for leaf in leaves:
            self.private.pop(id(leaf), None)
        self.current = outer
        return result

    def read(self, module: nn.Module, name: str, value: Any) -> None:
        if call := self.current:
            self.current = None  # an outline reads from modules and tensors too
            call.entries.append((type(module), name, outline(value)))
            self.current = call

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is torch.ops.prim.device.default:
            return args[0].fake_device if isinstance(args[0], FakeTensor) else op(*args)
        leaves = pytree.arg_tree_leaves(*args, **(kwargs or {}))
        result = self._run(op, args, kwargs or {}, leaves)
        self._check_for_leaks(leaves)
        if call := self.current:
            if op is torch.ops.aten.lift_fresh.default and not isinstance(args[0], FakeTensor):
                with disable_current_modes():
                    leaves = [repr(args[0].tolist()), args[0].dtype]  # a literal torch.tensor
            call.entries.append((op, self._describe(call, leaves)))
            for index, tensor in enumerate(_tensors(result)):
                call.names.setdefault(id(tensor), (len(call.entries), index))
                self.private[id(tensor)] = call
                self.alive.append(tensor)
        return result

    def _run(self, op: Any, args: Any, kwargs: Any, leaves: list[Any]) -> Any:
        """A call that was seen before gets a twin of its result, which is five times as quick."""
        key = (
            op,
            *((x.shape, x.stride(), x.dtype) if isinstance(x, Tensor) else repr(x) for x in leaves),
        )
        if (seen := self.results.get(key)) is None:
            result = op(*args, **kwargs)
            if (
                isinstance(result, FakeTensor)
                and result.constant is None
                and not schema_of(op).is_mutable
            ):
                self.results[key] = result
            return result
        with no_dispatch():
            twin = torch.empty_strided(seen.shape, seen.stride(), dtype=seen.dtype, device="meta")
            return FakeTensor(seen.fake_mode, twin, seen.fake_device)

    def _describe(self, call: _Call, leaves: list[Any]) -> tuple[Any, ...]:
        call.self_contained &= all(id(x) in call.names for x in leaves if isinstance(x, Tensor))
        return tuple(
            (call.names.get(id(x)), x.shape, x.dtype) if isinstance(x, Tensor) else repr(x)
            for x in leaves
        )

    def _check_for_leaks(self, leaves: list[Any]) -> None:
        for leaf in leaves:
            maker = self.private.get(id(leaf))
            if maker and maker is not self.current:
                maker.self_contained = False


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]


def _with_tensors(tree: Any, tensors: list[Tensor]) -> Any:
    remaining = iter(tensors)
    return pytree.tree_map_only(Tensor, lambda _: next(remaining), tree)
