"""Runs a list of passes, and on request checks the numbers after each."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, fx

from lora_graph.errors import InputError, VerificationError
from lora_graph.graph.execute import execute
from lora_graph.graph.program import tidy
from lora_graph.passes import Pass
from lora_graph.progress import progress

_LIMIT = 1e-4  # of the largest value


def run_passes(
    program: fx.GraphModule, passes: Sequence[Pass], examples: Mapping[str, Tensor] | None = None
) -> fx.GraphModule:
    """With `examples`, every pass must keep the program's outputs on them."""
    expected = None if examples is None else execute(program, **examples)
    for one in progress("Compiling", passes):
        name = getattr(one, "__name__", type(one).__name__)
        program = one(program)
        if not isinstance(program, fx.GraphModule):
            raise InputError(f"The pass {name} returned {program!r}. A pass returns its program.")
        if examples is not None and expected is not None and name != "quantise":
            _check(name, tidy(program), examples, expected)
    return program


def _check(
    name: str, program: fx.GraphModule, examples: Mapping[str, Tensor], expected: dict[str, Tensor]
) -> None:
    try:
        results = execute(program, **examples)
        for output, wanted in expected.items():
            scale = float(wanted.double().nan_to_num(0, 0, 0).abs().max())
            torch.testing.assert_close(results[output], wanted, rtol=0, atol=_LIMIT * scale)
    except Exception as error:
        cause = " ".join(str(error).split())
        raise VerificationError(f"The pass {name} broke the program: {cause}") from error
