"""What verification at export reads from a bundle's ONNX files."""

from itertools import zip_longest
from pathlib import Path

import onnx

from lora_graph.errors import VerificationError
from lora_graph.manifest.bundle import MODEL_FILE, rank_folder
from lora_graph.runtime.bundle import Bundle

_COLLECTIVES = {"AllReduce": "all_reduce", "AllGather": "all_gather"}


def read_model(path: Path) -> onnx.ModelProto:
    return onnx.load(path, load_external_data=False)


def check_collectives(bundle: Bundle) -> None:
    """Nothing runs model.onnx, so it is held to the schedule that it was cut into."""
    planned = [(c.kind, c.input, c.output) for c in bundle.manifest.every_collective]
    modules = {c.output: c.module for c in bundle.manifest.every_collective}
    for rank in range(bundle.manifest.ranks):
        found = [
            (_COLLECTIVES[node.op_type], *node.input, *node.output)
            for node in read_model(bundle.path / rank_folder(rank) / MODEL_FILE).graph.node
            if node.op_type in _COLLECTIVES
        ]
        for ours, theirs in zip_longest(planned, found):
            if ours != theirs:
                kind, *_, output = ours if ours and ours not in found else theirs or ours
                raise VerificationError(
                    f"The manifest's schedule and rank {rank}'s {MODEL_FILE} disagree on the "
                    f"{kind} of {modules.get(output, output)}. Export the bundle again."
                )


def windows(graph: onnx.GraphProto) -> set[int]:
    """Those that the attention kernels have, whatever the model's config says."""
    sizes = (x.i for node in graph.node for x in node.attribute if x.name == "local_window_size")
    return {size for size in sizes if size > 0}


def computes_in_halves(graph: onnx.GraphProto) -> bool:
    """As against only storing its weights so."""
    half = onnx.TensorProto.FLOAT16
    casts = (x.i for node in graph.node if node.op_type == "Cast" for x in node.attribute)
    return half in casts
