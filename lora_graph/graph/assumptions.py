"""All that a trace assumed of its dynamic sizes, as plain data for the manifest."""

import sys
from bisect import bisect_left
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import sympy
import torch
from torch.export import ExportedProgram

from lora_graph.errors import InputError
from lora_graph.graph.axes import axis_name, example_values, name_axes
from lora_graph.graph.program import dim_of
from lora_graph.manifest.sizes import Condition, Sizes
from lora_graph.private.torch import ValueRanges, bound_sympy

# What held at each branch on a size, and the least size to which that applies.
Branches = set[tuple[Any, int]]
Spans = dict[sympy.Symbol, Any]

_UNBOUNDED = 1 << 30  # torch's own guards keep sizes within an int32 or int64
# Their branches for size 1 are short cuts to the same result, which verification tries.
_LIBRARIES = {"transformers", "peft", "lora_graph"}
# By the names of sympy's and torch's classes.
_OPERATORS = {
    "Equality": "==", "Unequality": "!=", "StrictLessThan": "<", "LessThan": "<=",
    "StrictGreaterThan": ">", "GreaterThan": ">=", "And": "and", "Or": "or", "Not": "not",
    "Add": "+", "Mul": "*", "FloorDiv": "//", "CleanDiv": "//", "Mod": "%", "PythonMod": "%",
    "IntTrueDiv": "/", "FloatTrueDiv": "/", "Pow": "**", "PowByNatural": "**", "FloatPow": "**",
    "Min": "min", "Max": "max", "Abs": "abs", "ToFloat": "float", "RoundToInt": "round",
    "FloorToInt": "floor", "floor": "floor", "CeilToInt": "ceil", "ceiling": "ceil",
    "TruncToInt": "trunc", "TruncToFloat": "trunc", "OpaqueUnaryFn_sqrt": "sqrt",
    "OpaqueUnaryFn_log2": "log2",
}  # fmt: skip


@contextmanager
def noting_branches(branches: Branches) -> Iterator[None]:
    """torch keeps no guard for what it takes as known, such as that no size is 1."""
    decide = torch.SymBool.__bool__

    # A property, which has returned when torch decides: it reads its caller to spot an `assert`.
    def noting(value: Any) -> Any:
        taken, frame = value.node.hint, sys._getframe(1)
        if frame.f_code is torch.SymInt.__bool__.__code__:
            frame = frame.f_back or frame
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package != "torch" and taken is not None:
            held = value.node.expr if taken else sympy.Not(value.node.expr)
            branches.add((held, 2 if package in _LIBRARIES else 1))
        return decide.__get__(value)

    with patch.object(torch.SymBool, "__bool__", property(noting)):
        yield


def assumed_sizes(exported: ExportedProgram, branches: Branches) -> Sizes:
    values = example_values(exported)
    axes, env = name_axes(exported), values[0].fake_mode.shape_env
    ranges = {symbol: env.var_to_range[symbol] for symbol in axes}
    least = {s: int(bounds.lower) for s, bounds in ranges.items() if bounds.lower > 2}
    most = {s: int(bounds.upper) for s, bounds in ranges.items() if bounds.upper < _UNBOUNDED}

    def spans(floor: int) -> Spans:
        return {s: ValueRanges(least.get(s, floor), most.get(s, _UNBOUNDED)) for s in axes}

    guards = [guard for guard in env.guards if not _is_about_layout(guard.expr)]
    guards += [check for checks in env.deferred_runtime_asserts.values() for check in checks]
    conditions = {}
    for assumed, floor in sorted({*branches, *((guard.expr, 2) for guard in guards)}, key=str):
        held = env.replace(assumed)
        symbols = held.free_symbols
        if not symbols or not symbols <= axes.keys():
            continue  # settled by now, or about a tensor's values
        plain = _plain(held, axes)
        if _always(held, spans(floor)):
            continue
        if len(symbols) == 1 and _always(held, spans(2)):
            least |= dict.fromkeys(symbols, 2)
        elif len(symbols) == 1 and (cap := _cap(held, spans(floor))):
            most |= dict.fromkeys(symbols, cap)
        else:
            conditions[held] = plain
    for size in (dim_of(size) for value in values for size in value.shape):
        if not isinstance(size, int) and size not in axes:
            conditions[size] = ["==", axis_name(size, axes), _plain(size, axes)]
    return Sizes(
        min_sizes={axes[symbol]: size for symbol, size in least.items()},
        max_sizes={axes[symbol]: size for symbol, size in most.items()},
        conditions=[Condition(holds=plain) for plain in conditions.values()],
    )


def _is_about_layout(guard: Any) -> bool:
    """Ops ask these to choose between a view and a copy. The model's own asking is a branch."""
    return isinstance(guard, sympy.Ne) or "IsNonOverlappingAndDense" in str(guard)


def _always(held: Any, spans: Spans) -> bool:
    def settled(extreme: Any) -> Any:
        """The argument of a min or max that wins at every size, if one does."""
        sign = 1 if type(extreme).__name__ == "Min" else -1
        for winner in extreme.args:
            if all(bound_sympy(sign * (x - winner), spans).lower >= 0 for x in extreme.args):
                return winner
        return extreme

    simpler = held.replace(lambda part: type(part).__name__ in ("Min", "Max"), settled)
    forms = [simpler]
    if simpler.is_Relational:  # torch orders strides by such as seq < batch * seq
        forms.append(simpler.func(sympy.factor(simpler.lhs - simpler.rhs), 0))
    return any(bound_sympy(form, spans).lower for form in forms)


def _cap(held: Any, spans: Spans) -> int | None:
    """The size up to which a condition on one axis holds, if it holds at none beyond."""
    (symbol,) = held.free_symbols
    low, high = int(spans[symbol].lower), int(spans[symbol].upper)
    sizes = range(low, high + 1)
    count = bisect_left(sizes, True, key=lambda n: not _always(held, {symbol: ValueRanges(low, n)}))
    if not 0 < count < len(sizes):
        return None
    beyond = {symbol: ValueRanges(sizes[count], high)}
    return sizes[count - 1] if _always(sympy.Not(held), beyond) else None


def _plain(expression: Any, axes: Mapping[sympy.Symbol, str]) -> Any:
    if expression in axes:
        return axes[expression]
    if expression.is_Number:
        return int(expression) if expression.is_Integer else float(expression)
    name = type(expression).__name__
    if name not in _OPERATORS:
        raise InputError(
            f"The model's forward branches on {axis_name(expression, axes)}, which a bundle cannot "
            "check. Write that step without the branch, or fix that axis with dynamic_axes."
        )
    return [_OPERATORS[name], *(_plain(operand, axes) for operand in expression.args)]
