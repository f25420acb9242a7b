"""Runs a list of passes, and on request checks the numbers after each."""

import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from torch import Tensor, fx

from lora_graph.errors import InputError, LoraGraphError, PassError, VerificationError
from lora_graph.graph.builder import infer_values
from lora_graph.graph.execute import difference, execute
from lora_graph.graph.program import facts, name_of, tidy
from lora_graph.passes import PASSES, Pass, quantise
from lora_graph.phrases import summary
from lora_graph.progress import progress


def run_passes(
    program: fx.GraphModule, passes: Sequence[Pass], examples: Mapping[str, Tensor] | None = None
) -> fx.GraphModule:
    """With `examples`, every pass must keep the program's outputs on them."""
    known = facts(program)
    expected = examples and execute(program, **examples)
    for one in progress("Compiling", passes):
        with _naming_a_crash(one):
            program = one(program)
            if one not in PASSES:
                if not isinstance(program, fx.GraphModule):
                    raise InputError(
                        f"The pass {pass_name(one)} returned {program!r}. "
                        "A pass returns its program."
                    )
                # It may have used fx alone, and built a new module, or nodes with no fake values.
                program.meta["facts"] = known
                infer_values(tidy(program))
        # Rounding is meant to change the numbers; the bundle's verification judges it.
        if examples and expected and (one is not quantise or known.precision == "fp32"):
            _check(pass_name(one), program, examples, expected)
    return program


def pass_name(one: Pass) -> str:
    return getattr(one, "__name__", type(one).__name__)


@contextmanager
def _naming_a_crash(one: Pass) -> Iterator[None]:
    try:
        yield
    except (LoraGraphError, MemoryError):
        raise
    except Exception as error:
        # Passes call the node that they are working on `node`.
        held = (frame.f_locals.get("node") for frame, _ in traceback.walk_tb(error.__traceback__))
        node = next((x for x in held if isinstance(x, fx.Node)), None)
        where = f" at {name_of(node)} ({node.name})" if node else ""
        remedy = (
            "Unless a pass or rule of yours came before, this is a fault in lora-graph"
            if one in PASSES
            else "Correct the pass, or leave it out"
        )
        raise PassError(
            f"The pass {pass_name(one)} crashed{where}: {type(error).__name__}: {summary(error)}. "
            f"{remedy}."
        ) from error


def _check(
    name: str,
    program: fx.GraphModule,
    examples: Mapping[str, Tensor],
    expected: Mapping[str, Tensor],
) -> None:
    try:
        results = execute(program, **examples)
    except Exception as error:
        raise VerificationError(
            f"After the pass {name}, the program fails: {summary(error)}."
        ) from error
    for output, wanted in expected.items():
        if problem := difference(results[output], wanted):
            raise VerificationError(f"The pass {name} changed the output {output}: {problem}.")
