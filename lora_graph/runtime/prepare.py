"""The graphs that a process runs, made from a bundle's stages as they load."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lora_graph.manifest import Manifest
from lora_graph.manifest.graphs import Collective
from lora_graph.runtime.bundle import Bundle
from lora_graph.runtime.filler import Sensitivity, add_fillers, sensitivity
from lora_graph.runtime.join import join_stages
from lora_graph.runtime.merge import merge_ranks
from lora_graph.runtime.onnx_schema import Model

# Merging copies the weights as they load, and a large model's step gains little by it.
MERGED_BYTES = 800_000_000


@dataclass
class Prepared:
    model: Any
    folder: Path  # that its weights are named from
    collective: Collective | None
    sensitivity: Sensitivity


def is_small(manifest: Manifest) -> bool:
    return sum(shard.weights_size for shard in manifest.shards) <= MERGED_BYTES


def prepare(bundle: Bundle, ranks: Sequence[int], fillers: bool) -> list[Prepared]:
    """One graph for all of several ranks, or a lone rank's stages."""
    if len(ranks) > 1:
        model, sums = join_stages(bundle)
        graphs = [Prepared(model, bundle.path, None, sensitivity(model.graph))]
        if is_small(bundle.manifest):
            merge_ranks(model.graph, sums)
    else:
        graphs = []
        for index, stage in enumerate(bundle.manifest.schedule):
            path = bundle.stage_path(ranks[0], index)
            model = Model.FromString(path.read_bytes())
            graphs.append(Prepared(model, path.parent, stage.collective, sensitivity(model.graph)))
    for graph in graphs if fillers else ():
        add_fillers(graph.model.graph)
    return graphs
