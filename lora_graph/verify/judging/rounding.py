"""Judges what a bundle's rounding does, once its graph is known to be right."""

from collections.abc import Sequence

import numpy as np

from lora_graph.errors import VerificationError
from lora_graph.manifest import Manifest
from lora_graph.manifest.verdict import Verdict
from lora_graph.runtime.record.measure import divergence
from lora_graph.runtime.record.probe import Outputs
from lora_graph.verify.judging.compare import Comparison, column, worst_errors
from lora_graph.verify.judging.limits import COARSE, KERNEL_ERROR, ROUNDED_INPUTS, UNRELATED
from lora_graph.verify.twin.build import Twin


def judge_kernels(twin: Twin, totals: Outputs) -> None:
    """Each kernel that the twin has replaced, alone, on the inputs that it would rightly get."""
    for name, modules in twin.kernels.items():
        for module, (error, size) in zip(modules, totals[name], strict=True):
            if error > KERNEL_ERROR**2 * size or (np.isnan(error) and np.isfinite(size)):
                raise VerificationError(
                    f"The integer product of {module or 'the model'} is off by "
                    f"{(error / size) ** 0.5:.2g} of its size (limit {KERNEL_ERROR}). Export with "
                    "a higher --precision."
                )


def judge_rounded_inputs(
    comparison: Comparison, actual: Sequence[Outputs], steady: Sequence[Outputs]
) -> None:
    manifest = comparison.manifest
    limit = ROUNDED_INPUTS[manifest.precision]
    found = worst_errors(manifest, actual, steady, "rms")
    for index in np.flatnonzero(~(found <= limit)).tolist():
        raise VerificationError(
            f"{manifest.precision} is too coarse for this model: on "
            f"{comparison.probes[index].name}, rounding the products' inputs moves the outputs by "
            f"{found[index]:.2g} of their size (limit {limit}). Export with a higher --precision."
        )


def measure_loss(
    manifest: Manifest, actual: Sequence[Outputs], expected: Sequence[Outputs]
) -> Verdict:
    """How far the bundle, as it runs, is from the model as it was trained, on the first probes."""
    probes, actual = len(actual), actual[: len(expected)]
    largest = float(worst_errors(manifest, actual, expected, "largest").max())
    verdict = Verdict(probes=probes, max_error=largest)
    verdict.rms_error = float(worst_errors(manifest, actual, expected, "rms").max())
    verdict.rms_limit = UNRELATED
    if decoder := manifest.decoder:
        logits = (column(outputs, decoder.logits) for outputs in (actual, expected))
        verdict.kl, verdict.top1 = divergence(*logits)
    if not verdict.rms_error <= COARSE:
        coarse = (
            f"{manifest.precision} is coarse for this model: the rms error is "
            f"{verdict.rms_error:.2g} of the outputs' size. Prefer a higher --precision."
        )
        if not verdict.rms_error <= UNRELATED:
            raise VerificationError(f"Nothing is left of the model's outputs. {coarse}")
        verdict.notes.append(coarse)
    return verdict
