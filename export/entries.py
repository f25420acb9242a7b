"""Parts an encoder-decoder's program into two entry points: `encode`, and the decoder's `step`.

    remember(x)  ->  x as an output of `encode`, and a write-once input of `step`

Both stay in a rank's one model, over one weights file. An entry point is the part of that model
which its outputs need.
"""

import onnx_ir as ir
import torch
from torch import fx

from lora_graph.errors import InputError
from lora_graph.graph import meta
from lora_graph.graph.builder import Builder
from lora_graph.graph.program import ancestors, args, calls, facts, inputs, outputs, shape_of, tidy
from lora_graph.manifest.bundle import Rank
from lora_graph.manifest.graphs import Entry
from lora_graph.passes.state.cross_attention import remember

aten = torch.ops.aten


def detach_encoder(program: fx.GraphModule) -> None:
    """Of one rank's finished program. Leaves `meta.ENCODER` on what `encode` computes."""
    decoder, (ids, source) = facts(program).decoder, inputs(program)[:2]
    results = outputs(program)
    written = [node.all_input_nodes[0] for node in calls(program, remember)]
    for index, node in enumerate(calls(program, remember)):
        value = node.meta["val"]
        past = Builder(node).input(f"past_source_{index}", value.shape, value.dtype)
        past.meta[meta.STATE] = meta.Carried("write_once", len(results) + index)
        past.meta[meta.IN_PLACE] = False
        node.replace_all_uses_with(past)
    program.graph.output_node().args = ((*results, *written),)

    encoder = ancestors(written)
    for size in calls(program, aten.sym_size.int):  # Each side counts the rows of its own input.
        counted, axis = args(size)
        if shape_of(counted)[axis] == shape_of(ids)[0]:
            for user in list(size.users):
                own = source if user in encoder else ids
                user.replace_input_with(size, Builder(user).call(aten.sym_size.int, own, 0))
    encoder = ancestors(written)
    if (
        not (decoder and decoder.cached and written)
        or ids in encoder
        or source in ancestors(results)
    ):
        raise InputError(
            "This model's decoder reads its encoder, or its own earlier tokens, by more than plain "
            "attention, so no cache can hold them. Pass its encoder alone to lora_graph.compile."
        )
    for node in encoder:
        node.meta[meta.ENCODER] = True
    tidy(program)


def keep_only(model: ir.Model, entry: Entry, shard: Rank) -> None:
    """Take from one rank's model all that `entry` does not need."""
    graph, written = model.graph, {state.present for state in shard.written_once}
    if not written:
        return
    kept = [x for x in graph.outputs if (x.name in written) == (entry.entry == "encode")]
    graph.outputs.clear()
    graph.outputs.extend(kept)
    for node in reversed(graph):
        if not any(x.uses() or x.is_graph_output() for x in node.outputs):
            graph.remove(node, safe=True)
    for value in [x for x in graph.inputs if not x.uses()]:
        graph.inputs.remove(value)
    for value in [x for x in graph.initializers.values() if not x.uses()]:
        del graph.initializers[str(value.name)]
