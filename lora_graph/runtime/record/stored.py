"""The record: probes and sketches of the reference's outputs, kept for hosts with no torch."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from lora_graph.errors import VerificationError
from lora_graph.manifest import Manifest
from lora_graph.runtime.record.measure import centred, errors
from lora_graph.runtime.record.probe import Outputs, Probe
from lora_graph.runtime.record.sketch import sketch

BUCKETS = 512  # numbers kept of each compared place, however large the vocabulary
TRAIL_BUCKETS = 16


@dataclass
class Record:
    probes: list[Probe]
    expected: list[Outputs]  # sketches of the reference's outputs
    limit: float  # on `errors`
    trail: Outputs  # the bundle's all-reduces on the first probe, when it passed at export

    def errors(self, actual: Sequence[Outputs]) -> list[float]:
        """For sketches of the first probes: the root mean square error of each's worst output."""
        padded = [*actual, *self.expected[len(actual) :]]  # so that the scale is that of all
        by_output = [
            errors([outputs[name] for outputs in padded], [e[name] for e in self.expected]).rms
            for name in actual[0]
        ]
        return np.max(by_output, axis=0)[: len(actual)].tolist()

    def write(self, path: Path) -> None:
        tensors = {f"trail/{name}": value for name, value in self.trail.items()}
        for index, (probe, outputs) in enumerate(zip(self.probes, self.expected, strict=True)):
            tensors |= {f"{index}/input/{name}": value for name, value in probe.inputs.items()}
            tensors |= {f"{index}/output/{name}": value for name, value in outputs.items()}
            if probe.real is not None:
                tensors[f"{index}/real"] = probe.real
        probes = [
            {"name": probe.name, "new_lengths": probe.new_lengths, "first": probe.first}
            for probe in self.probes
        ]
        metadata = {"record": json.dumps({"probes": probes, "limit": self.limit})}
        path.write_bytes(save({k: np.asarray(v, order="C") for k, v in tensors.items()}, metadata))

    @classmethod
    def read(cls, path: Path) -> "Record":
        try:
            with safe_open(path, "numpy") as file:
                header = json.loads(file.metadata()["record"])
                tensors = {name: file.get_tensor(name) for name in file.offset_keys()}
        except (OSError, SafetensorError) as error:
            raise VerificationError(
                f"Cannot read the stored probes in {path}: {error}. Copy the bundle again."
            ) from error

        def under(prefix: str) -> Outputs:
            return {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}

        probes = [
            Probe(inputs=under(f"{index}/input/"), real=tensors.get(f"{index}/real"), **fields)
            for index, fields in enumerate(header["probes"])
        ]
        expected = [under(f"{index}/output/") for index in range(len(probes))]
        return cls(probes, expected, header["limit"], under("trail/"))


Records = dict[str | None, Record]  # by the kept adapter, if any, that the probes run with


def record_file(manifest: Manifest, adapter: str | None = None) -> str:
    """A kept adapter has a record of its own, so that replacing it leaves the others alone."""
    if adapter is None:
        return "probes.safetensors"
    return f"probes-{PurePosixPath(manifest.kept_adapters[adapter].file).stem}.safetensors"


def sketches(manifest: Manifest, outputs: Outputs) -> Outputs:
    return {
        name: sketch(centred(rows) if is_logits(manifest, name) else rows, BUCKETS)
        for name, rows in outputs.items()
    }


def is_logits(manifest: Manifest, output: str) -> bool:
    return manifest.decoder is not None and output == manifest.decoder.logits
