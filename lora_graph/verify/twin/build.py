"""A bundle's twin: the same files over the same weights, but no product rounds its inputs.

Rounding grows from layer to layer until it hides a lost block. The twin has none of its own, so
it matches a reference that has the stored weights as closely as an fp32 bundle matches the model.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

import numpy as np
from onnx import TensorProto

from lora_graph.manifest.bundle import rank_folder, rank_name
from lora_graph.runtime.bundle import Bundle
from lora_graph.verify.twin.edit import Edit, module_of
from lora_graph.verify.twin.floats import Floats, use_floats
from lora_graph.verify.twin.products import RULES, TRIED

_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16)


@dataclass(frozen=True)
class Tap:
    """An output that shows a value inside the graph."""

    module: str
    number: int  # among the module's, which is the same on every rank


@dataclass
class Twin:
    bundle: Bundle
    differs: bool = False
    # Outputs [kernels, 2]: the squares of each one's error and of its result. With their modules.
    kernels: dict[str, list[str]] = field(default_factory=dict)
    # The optional inputs with which a step tries no kernel.
    untried: dict[str, np.ndarray] = field(default_factory=dict)
    taps: dict[str, Tap] = field(default_factory=dict)


@contextmanager
def twin_of(
    bundle: Bundle, staged: bool, floats: Sequence[Floats], tapped: Collection[int] = ()
) -> Iterator[Twin]:
    """The twin of one form. It also gives out the values that have a `tapped` width.

    ONNX Runtime reads weights only from a graph's own folder, so the files lie in the bundle's.
    """
    twin = Twin(Bundle(bundle.path, bundle.manifest.model_copy(deep=True)))
    manifest = twin.bundle.manifest
    numbers: Counter[tuple[int | None, str]] = Counter()
    with ExitStack() as cleanup:
        for index, graph in enumerate(manifest.graph_files(staged)):
            file = bundle.file_of(graph)
            graph.file = graph.kept_file = f"twin-{file}"
            for rank in range(manifest.ranks) if staged else [None]:
                edit = Edit(bundle.path / ("" if rank is None else rank_folder(rank)) / file)
                values = list(_values(edit, tapped))
                use_floats(edit, floats)
                edit.rewrite(RULES)
                if edit.rivals:
                    edit.expose(_squares(edit), name := f"/kernels/{index}")
                    twin.kernels[_key(rank, name)] = [module for module, _, _ in edit.rivals]
                    twin.untried[_key(rank, TRIED)] = np.zeros(1, np.int64)
                for module, value in values:
                    edit.expose(value, name := f"/tap/{len(twin.taps)}")
                    twin.taps[_key(rank, name)] = Tap(module, numbers[rank, module])
                    numbers[rank, module] += 1
                twin.differs |= edit.changed
                cleanup.callback((path := edit.path.with_name(graph.file)).unlink, missing_ok=True)
                edit.write(path)
        yield twin


def _key(rank: int | None, name: str) -> str:
    return name if rank is None else rank_name(rank, name)


def _squares(edit: Edit) -> str:
    sums = [
        edit.op("ReduceSumSquare", edit.op("Cast", x, to=TensorProto.FLOAT), keepdims=0)
        for _, rounded, exact in edit.rivals
        for x in (edit.op("Sub", rounded, exact), exact)
    ]
    row = edit.op("ConcatFromSequence", edit.op("SequenceConstruct", *sums), axis=0, new_axis=1)
    return edit.op("Reshape", row, np.array([-1, 2], np.int64))


def _values(edit: Edit, widths: Collection[int]) -> Iterator[tuple[str, str]]:
    """The program's own values of these widths, each after its module. Only they have types."""
    graph = edit.graph
    types = {x.name: x.type.tensor_type for x in (*graph.input, *graph.value_info, *graph.output)}
    for name, node in edit.makers.items() if widths else ():
        # The last block's output is only the sum inside a fused norm, which nothing reads.
        is_sum = node.op_type.startswith("Skip") and [name] == node.output[3:]
        kind = types.get(node.input[0] if is_sum else name)
        sizes = list(kind.shape.dim) if kind and kind.elem_type in _FLOATS else []
        if len(sizes) > 1 and sizes[-1].dim_value in widths:
            yield module_of(node), name
