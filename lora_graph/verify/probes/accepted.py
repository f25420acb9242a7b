"""Settles on the probes that the model itself takes, and finds its outputs on them."""

from collections.abc import Sequence

from lora_graph.errors import LoraGraphError, VerificationError
from lora_graph.phrases import summary
from lora_graph.runtime.record.probe import Outputs, Probe
from lora_graph.verify.probes.draw import example_probe, milder
from lora_graph.verify.reference.eager import Eager


def accepted(eager: Eager, drawn: Sequence[Probe]) -> tuple[list[Probe], list[Outputs], list[str]]:
    """The probes, their outputs, and notes. A probe that is refused gives way to a milder one."""
    # A decoder's probes share their passes over the weights.
    if eager.manifest.decoder and isinstance(together := _attempt(eager, drawn), list):
        return list(drawn), together, []
    probes, expected, notes, refusal = [], [], [], ""
    for first in drawn:
        for probe in (first, *milder(eager.source, eager.manifest, first)):
            if isinstance(result := _attempt(eager, [probe]), list):
                probes.append(probe)
                expected += result
                break
            refusal = result
        else:
            if eager.manifest.decoder and not first.first:
                raise VerificationError(f"The model itself fails in eager torch: {refusal}.")
            notes.append(f"The model itself refuses {first.name} ({refusal}).")
    if probes:
        return probes, expected, notes
    probes = [example_probe(eager.source)]
    return probes, eager.run(probes), [f"Only the example inputs ran in the model ({refusal})."]


def _attempt(eager: Eager, probes: Sequence[Probe]) -> list[Outputs] | str:
    try:
        return eager.run(probes, side_by_side=True)
    except (LoraGraphError, MemoryError):
        raise
    except Exception as error:  # The user's forward may raise anything.
        return summary(error)
