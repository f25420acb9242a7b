"""The input sizes for which a graph is right."""

import math
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from pydantic import field_validator

from lora_graph.manifest.schema import Schema

_DEEPEST = 64
_INFIX: dict[str, Callable[..., Any]] = {
    "==": operator.eq, "!=": operator.ne, "<": operator.lt, "<=": operator.le,
    ">": operator.gt, ">=": operator.ge, "/": operator.truediv, "//": operator.floordiv,
    "%": operator.mod,
    "**": math.pow,  # in floats, so that no manifest can ask for a number that fills the memory
    "+": lambda *terms: sum(terms), "*": lambda *factors: math.prod(factors),
    "and": lambda *parts: all(parts), "or": lambda *parts: any(parts),
}  # fmt: skip
_OPERATORS: dict[str, Callable[..., Any]] = _INFIX | {
    "not": operator.not_, "min": min, "max": max, "abs": abs, "float": float, "round": round,
    "floor": math.floor, "ceil": math.ceil, "trunc": math.trunc, "sqrt": math.sqrt,
    "log2": math.log2,
}  # fmt: skip


class Condition(Schema):
    """Something that tracing assumed of the dynamic axes."""

    # A number, an axis, or [operator, *operands], as in ["!=", ["%", "seq", 2048], 0].
    holds: Any

    @field_validator("holds")
    @classmethod
    def _well_formed(cls, expression: Any) -> Any:
        list(_axes(expression))
        return expression

    @property
    def axes(self) -> list[str]:
        return list(dict.fromkeys(_axes(self.holds)))

    def allows(self, sizes: Mapping[str, int]) -> bool:
        """True too if `sizes` lacks one of its axes."""
        try:
            return bool(_value(self.holds, sizes))
        except KeyError:
            return True
        except (ArithmeticError, ValueError, TypeError):
            return False

    def __str__(self) -> str:
        return _spelt(self.holds, outermost=True)


class Sizes(Schema):
    max_sizes: dict[str, int] = {}  # the graph is wrong or fails on a longer axis
    min_sizes: dict[str, int] = {}  # likewise on a shorter one; 1 if absent
    conditions: list[Condition] = []  # and where one of these does not hold

    def refusal(self, sizes: Mapping[str, int]) -> str | None:
        """Why the graph cannot take these sizes of its dynamic axes; None if it can."""
        for axis, size in sizes.items():
            least, most = self.min_sizes.get(axis, 1), self.max_sizes.get(axis, size)
            if not least <= size <= most:
                limit = f"at least {least}" if size < least else f"at most {most}"
                return f"The axis {axis!r} has the size {size}, but the model takes {limit}."
        for condition in self.conditions:
            if not condition.allows(sizes):
                named = [f"{axis} is {sizes[axis]}" for axis in condition.axes if axis in sizes]
                return (
                    f"The model takes another path when {' and '.join(named)}: the bundle is right "
                    f"only while {condition}. Use other sizes, or export with examples of these."
                )
        return None


def _axes(expression: Any, depth: int = 0) -> Iterator[str]:
    match expression:
        case str():
            yield expression
        case [str(name), _, *_] if name in _OPERATORS and depth < _DEEPEST:
            for operand in expression[1:]:
                yield from _axes(operand, depth + 1)
        case _ if not isinstance(expression, int | float):
            raise ValueError(f"{expression!r:.60} is no expression of sizes")


def _value(expression: Any, sizes: Mapping[str, int]) -> Any:
    if isinstance(expression, list):
        return _OPERATORS[expression[0]](*[_value(operand, sizes) for operand in expression[1:]])
    return sizes[expression] if isinstance(expression, str) else expression


def _spelt(expression: Any, outermost: bool = False) -> str:
    if not isinstance(expression, list):
        return str(expression)
    name, *operands = expression
    if name not in _INFIX:
        return f"{name}({', '.join(_spelt(operand, True) for operand in operands)})"
    text = f" {name} ".join(map(_spelt, operands))
    return text if outermost else f"({text})"
