"""einsum("bti,ri,or->bto", x, A, B)  ->  (x @ Aᵀ) @ Bᵀ

Expects a traced program. Leaves products that the later passes know. An einsum with a repeated
index, a broadcast, or an index that one operand alone sums over stays as it is.
"""

import math
from string import ascii_uppercase
from typing import Any

import torch
from torch import fx

from lora_graph.graph.builder import Builder, is_buildable
from lora_graph.graph.program import args, calls, shape_of, tidy

aten = torch.ops.aten


def expand_einsum(program: fx.GraphModule) -> fx.GraphModule:
    for node in calls(program, aten.einsum.default):
        equation, operands = args(node)
        if not (parsed := _parse(equation, operands, node)):
            continue
        build, (terms, output, sizes) = Builder(node), parsed
        x, axes = operands[0], terms[0]
        for place in range(1, len(operands)):
            later = output + "".join(terms[place + 1 :])
            x, axes = _contract(build, (x, axes), (operands[place], terms[place]), later, sizes)
        build.replace(build.permute(x, [axes.index(letter) for letter in output]))
    return tidy(program)


def _parse(equation: str, operands: list[fx.Node], node: fx.Node) -> Any:
    """Each operand's letters, the output's, and each letter's size; None if it must stay."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    spare = "".join(letter for letter in ascii_uppercase if letter not in equation)

    def spelt(term: str, x: fx.Node) -> str:
        return term.replace("...", spare[: len(shape_of(x)) + 3 - len(term)][::-1])

    terms = [spelt(term, x) for term, x in zip(left.split(","), operands, strict=True)]
    output = spelt(right, node)
    pairs = {
        pair
        for term, x in zip(terms, operands, strict=True)
        for pair in zip(term, shape_of(x), strict=True)
    }
    sizes, every = dict(pairs), [*terms, output]
    is_plain = len(sizes) == len(pairs) and all(len(set(term)) == len(term) for term in terms)
    is_shared = all(sum(letter in term for term in every) > 1 for letter in sizes)
    if arrow and is_plain and is_shared and all(map(is_buildable, sizes.values())):
        return terms, output, sizes
    return None


def _contract(
    build: Builder,
    a: tuple[fx.Node, str],
    b: tuple[fx.Node, str],
    later: str,
    sizes: dict[str, Any],
) -> tuple[fx.Node, str]:
    """[batch..., rows, summed] @ [batch..., summed, columns]"""
    batch = [letter for letter in a[1] if letter in b[1] and letter in later]
    summed = [letter for letter in a[1] if letter in b[1] and letter not in later]
    rows = [letter for letter in a[1] if letter not in b[1]]
    columns = [letter for letter in b[1] if letter not in a[1]]

    def arranged(operand: tuple[fx.Node, str], first: list[str], second: list[str]) -> fx.Node:
        x = build.permute(
            operand[0], [operand[1].index(letter) for letter in batch + first + second]
        )
        merged = (math.prod(sizes[letter] for letter in group) for group in (first, second))
        return build.reshape(x, [*(sizes[letter] for letter in batch), *merged])

    product = build.call(
        aten.matmul.default, arranged(a, rows, summed), arranged(b, summed, columns)
    )
    axes = "".join(batch + rows + columns)
    return build.reshape(product, [sizes[letter] for letter in axes]), axes
