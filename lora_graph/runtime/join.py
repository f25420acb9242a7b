"""Join every rank's stages into one graph, for ranks that share a process.

    all_reduce(x0, x1)  ->  Add(x0, x1)
    all_gather(x0, x1)  ->  Concat(x0, x1)

One session then runs a whole step on one thread pool, with no Python between the stages. What all
ranks compute alike, such as a norm, is computed once.
"""

from collections.abc import Hashable
from typing import Any

from lora_graph.manifest.bundle import rank_folder
from lora_graph.manifest.graphs import Collective
from lora_graph.runtime.bundle import Bundle
from lora_graph.runtime.onnx_schema import INT_ATTRIBUTE, Model


def joined_name(rank: int, name: str) -> str:
    """What the joined graph calls a rank's state or adapter slot."""
    return f"{rank_folder(rank)}/{name}"


def join_stages(bundle: Bundle) -> tuple[Any, list[tuple[str, ...]]]:
    """The model, and the terms of each all-reduce.

    Its weights stay in the ranks' files, named from the bundle's root.
    """
    manifest = bundle.manifest
    joined = _Joined()
    ranks = [_Rank(bundle, rank, joined) for rank in range(manifest.ranks)]
    for index, stage in enumerate(manifest.schedule):
        for rank in ranks:
            rank.add_stage(index)
        if collective := stage.collective:
            result = joined.add_collective(collective, [r.names[collective.input] for r in ranks])
            for rank in ranks:
                rank.names[collective.output] = result
    for output in manifest.outputs:
        joined.graph.node.add(
            op_type="Identity", input=[ranks[0].names[output.name]], output=[output.name]
        )
        joined.graph.output.add(name=output.name)
    return joined.model, joined.sums


class _Joined:
    def __init__(self) -> None:
        self.model = Model()
        self.graph = self.model.graph
        self.graph.name = "ranks"
        self.inputs: set[str] = set()
        self.tensors: dict[Hashable, str] = {}  # content -> name
        self.nodes: dict[Hashable, list[str]] = {}  # operation and inputs -> outputs
        self.sums: list[tuple[str, ...]] = []

    def add_header(self, stage: Any) -> None:
        self.model.ir_version = stage.ir_version
        for field in ("opset_import", "functions"):
            known = getattr(self.model, field)
            known.extend([entry for entry in getattr(stage, field) if entry not in known])

    def add_collective(self, collective: Collective, pieces: list[str]) -> str:
        result = f"all/{collective.output}"
        if collective.kind == "all_gather":
            node = self.graph.node.add(op_type="Concat", input=pieces, output=[result])
            node.attribute.add(name="axis", i=collective.axis, type=INT_ATTRIBUTE)
            return result
        total = pieces[0]
        for count, piece in enumerate(pieces[1:]):
            self.graph.node.add(op_type="Add", input=[total, piece], output=[f"{result}/{count}"])
            total = f"{result}/{count}"
        self.sums.append(tuple(pieces))
        return total


class _Rank:
    """Copies one rank's stages into the joined graph."""

    def __init__(self, bundle: Bundle, rank: int, joined: _Joined) -> None:
        self.bundle, self.rank, self.joined = bundle, rank, joined
        shard = bundle.manifest.shards[rank]
        self.checksums = {(weight.offset, weight.size): weight.checksum for weight in shard.weights}
        self.pasts = {state.past for state in shard.states}
        self.presents = {state.present for state in shard.states}
        self.names = {"": ""}  # the rank's name for a value -> the joined graph's

    def add_stage(self, index: int) -> None:
        stage = Model.FromString(self.bundle.stage_path(self.rank, index).read_bytes())
        self.joined.add_header(stage)
        graph, prefix = stage.graph, joined_name(self.rank, f"{index}/")
        tensors = {tensor.name: tensor for tensor in graph.initializer}
        for value in graph.input:
            self._add_input(value, tensors.pop(value.name, None))
        for tensor in tensors.values():
            self._add_tensor(tensor, index, prefix)
        for node in graph.node:
            self._add_node(node, prefix)
        for value in graph.output:
            if value.name in self.presents:
                value.name = self.names[value.name]
                self.joined.graph.output.append(value)

    def _add_input(self, value: Any, default: Any | None) -> None:
        if value.name in self.names:
            return
        own = default is not None or value.name in self.pasts
        name = self.names[value.name] = joined_name(self.rank, value.name) if own else value.name
        if name not in self.joined.inputs:
            self.joined.inputs.add(name)
            value.name = name
            self.joined.graph.input.append(value)
        if default is not None:
            default.name = name
            self.joined.graph.initializer.append(default)

    def _add_tensor(self, tensor: Any, index: int, prefix: str) -> None:
        name, tensor.name = tensor.name, ""
        content = self._relocate(tensor)
        # Each stage maps a weight anew. A tied table that the head has repacked then stays on
        # disk, but for the rows that are looked up.
        key = (index, content) if tensor.external_data else content
        if key not in self.joined.tensors:
            tensor.name = self.joined.tensors[key] = prefix + name
            self.joined.graph.initializer.append(tensor)
        self.names[name] = self.joined.tensors[key]

    def _relocate(self, tensor: Any) -> Hashable:
        """Name the tensor's file from the bundle's root. Returns what identifies its values."""
        entries = {entry.key: entry for entry in tensor.external_data}
        if "location" in entries:
            entries["location"].value = joined_name(self.rank, entries["location"].value)
        place = tuple(int(entries[key].value) for key in ("offset", "length") if key in entries)
        if place in self.checksums:
            return self.checksums[place], tensor.data_type, *tensor.dims
        return tensor.SerializeToString()

    def _add_node(self, node: Any, prefix: str) -> None:
        label, outputs = node.name, list(node.output)
        self._rename_inputs(node, self.names, prefix)
        for field in ("name", "output", "doc_string", "metadata_props"):
            node.ClearField(field)
        key = (node.SerializeToString(), *map(bool, outputs))
        if key not in self.joined.nodes or not self.presents.isdisjoint(outputs):
            self.joined.nodes[key] = [
                joined_name(self.rank, name) if name in self.presents else name and prefix + name
                for name in outputs
            ]
            node.name = label and prefix + label
            node.output.extend(self.joined.nodes[key])
            self.joined.graph.node.append(node)
        self.names.update(zip(outputs, self.joined.nodes[key], strict=True))

    def _rename_inputs(self, node: Any, names: dict[str, str], prefix: str) -> None:
        node.input[:] = [names[name] for name in node.input]
        for attribute in node.attribute:
            if attribute.HasField("g"):
                self._rename_body(attribute.g, dict(names), prefix)

    def _rename_body(self, body: Any, names: dict[str, str], prefix: str) -> None:
        """A branch or a loop's body reads the values around it by name."""
        for tensor in body.initializer:
            self._relocate(tensor)
        for value in [*body.input, *body.initializer]:
            names[value.name] = prefix + value.name
            value.name = prefix + value.name
        for node in body.node:
            self._rename_inputs(node, names, prefix)
            names.update({name: prefix + name for name in node.output if name})
            node.output[:] = [names[name] for name in node.output]
        for value in body.output:
            value.name = names[value.name]
        body.ClearField("value_info")
