"""Names a trace's dynamic axes, and finds the sizes for which its graph holds."""

from itertools import product
from pathlib import Path
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram

from lora_graph.errors import InputError
from lora_graph.graph.program import dim_of

_AXIS_NAMES = {0: "batch", 1: "seq"}
_TRIAL_SIZES = (2, 3, 4, 5, 7, 8, 12, 16, 33, 64, 129, 1000, 1024)
_UNBOUNDED = 1 << 30  # torch's own guards keep sizes within an int32 or int64


def example_values(exported: ExportedProgram) -> list[Any]:
    """The fake tensors of the model's own inputs."""
    names = exported.graph_signature.user_inputs
    return [
        node.meta["val"]
        for node in exported.graph.find_nodes(op="placeholder")
        if node.name in names
    ]


def name_axes(exported: ExportedProgram) -> dict[sympy.Symbol, str]:
    names: dict[sympy.Symbol, str] = {}
    for tensor in example_values(exported):
        for dim, size in enumerate(tensor.shape):
            name = _AXIS_NAMES.get(dim, f"axis{dim}")
            for symbol in getattr(dim_of(size), "free_symbols", ()):
                taken = sum(other.startswith(name) for other in names.values())
                names.setdefault(symbol, f"{name}_{taken}" if taken else name)
    return names


def size_limits(exported: ExportedProgram) -> tuple[dict[str, int], dict[str, int]]:
    """The least and greatest sizes by axis. Refuses a graph that holds for only some between."""
    axes, env = name_axes(exported), example_values(exported)[0].fake_mode.shape_env
    ranges = {symbol: env.var_to_range[symbol] for symbol in axes}
    checks = [check.expr for checks in env.deferred_runtime_asserts.values() for check in checks]
    conditions = {*checks, *(guard.expr for guard in env.guards if not _is_about_layout(guard))}
    for condition in map(env.replace, conditions):
        symbols = list(condition.free_symbols)
        if not symbols or not set(symbols) <= set(axes):
            continue
        trials = [[size for size in _TRIAL_SIZES if size in ranges[symbol]] for symbol in symbols]
        for sizes in product(*trials):
            if not condition.xreplace(dict(zip(symbols, map(sympy.Integer, sizes), strict=True))):
                named = {axes[symbol]: size for symbol, size in zip(symbols, sizes, strict=True)}
                case = " and ".join(f"{name} is {size}" for name, size in sorted(named.items()))
                raise InputError(
                    f"The model's forward takes another path when {case}, so one graph cannot "
                    "serve every input size. Write that step without a branch on the size."
                )
    # torch assumes that a dynamic size is at least 2; verification tries 1.
    least = {axes[s]: int(bounds.lower) for s, bounds in ranges.items() if bounds.lower > 2}
    most = {axes[s]: int(bounds.upper) for s, bounds in ranges.items() if bounds.upper < _UNBOUNDED}
    return least, most


def _is_about_layout(guard: Any) -> bool:
    """torch's own code compares sizes and strides to choose between a view and a copy."""
    place = guard.sloc.framework_loc
    in_torch = Path(getattr(place, "filename", "")).is_relative_to(Path(torch.__file__).parent)
    return in_torch and isinstance(guard.expr, sympy.Ne)
