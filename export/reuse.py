"""What refit takes over from an old bundle: its graphs and recipes, or its very files."""

import sys
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import onnx

from lora_graph.errors import InputError
from lora_graph.export.bundle import publish, seal
from lora_graph.export.copying import copy_without
from lora_graph.export.format1 import with_slots
from lora_graph.export.graphs import RankGraphs
from lora_graph.export.kept import pooling, split_kept, write_kept
from lora_graph.layout import VocabLayout
from lora_graph.manifest import Manifest
from lora_graph.manifest.bundle import (
    MODEL_FILE,
    RECIPES_FILE,
    SLOTTED_FILE,
    WEIGHTS_FILE,
    rank_folder,
)
from lora_graph.models.source import Source
from lora_graph.phrases import some
from lora_graph.runtime.bundle import Bundle
from lora_graph.verify.files import is_intact
from lora_graph.weights.copied import Copied, copying
from lora_graph.weights.recipes import Folded, Parameter, Recipe, parameters, walk
from lora_graph.weights.serial import Parameters, RecipeFile
from lora_graph.weights.storage import Plan, plan


class _Unfit(Exception):
    """The old graphs do not suit the new weights."""


def replace_folded(
    old: Bundle, out: Path, source: Source, kept: Mapping[str, Source], verify: bool
) -> Manifest | None:
    """Write `source`'s weights under the old graphs. None if only a full export will do."""
    saved = RecipeFile.read(old.path / RECIPES_FILE)
    try:
        plans = _plans(saved, source)
        if pooling(source.task) != pooling(old.manifest.task):
            raise _Unfit("the adapter's model pools its tokens otherwise")
    except _Unfit as reason:
        if saved.custom_passes:
            raise InputError(
                f"Cannot refit: {reason}, and a full export would lose the custom passes "
                f"({some(saved.custom_passes)}). Call lora_graph.compile with them again."
            ) from None
        print(f"Exporting afresh, since {reason}.", file=sys.stderr)
        return None
    manifest = old.manifest.model_copy(deep=True)
    manifest.model, manifest.adapter, manifest.task = source.model, source.adapter, source.task
    manifest.folded, manifest.notes = _folded(plans), [*source.notes, *saved.notes]
    manifest.kept_adapters, manifest.verdict = {}, None
    manifest.encoder_decoder = source.encoder_decoder
    for stage in manifest.graph_files(staged=True):
        stage.kept_file = None
    return publish(
        out,
        manifest,
        _graphs(old, plans),
        plans,
        source,
        kept=kept,
        verify=verify,
        custom_passes=saved.custom_passes,
        shortcuts=_shortcuts(old, plans, source.untouched.intersection(saved.untouched)),
    )


def _shortcuts(old: Bundle, plans: Sequence[Plan], unchanged: set[str]) -> list[Plan] | None:
    """Copy the rounded weights that neither adapter touches, unless one of them is damaged."""
    shortcuts = []
    for rank, each in enumerate(plans):
        file = old.path / rank_folder(rank) / WEIGHTS_FILE
        shortcuts.append(copying(each, file, unchanged))
        copies = (x for x in shortcuts[-1].recipes.values() if isinstance(x, Copied))
        offsets = {part.offset for copy in copies for part in copy.stored}
        weights = (x for x in old.manifest.shards[rank].weights if x.offset in offsets)
        if not all(is_intact(file, weight) for weight in weights):
            return None
    return shortcuts


def add_kept(
    old: Bundle,
    out: Path,
    source: Source,
    kept: Mapping[str, Source],
    dropped: Collection[str],
    verify: bool,
) -> Manifest:
    """Copy the bundle, and write only the files of `kept`."""
    try:
        plans = _plans(RecipeFile.read(old.path / RECIPES_FILE), source)
    except _Unfit as reason:
        raise InputError(f"Cannot refit: {reason}. Export again, with --keep-adapter.") from None
    graphs = _graphs(old, plans)
    split = split_kept(source, kept, graphs, plans)
    with copy_without(old, out, {*dropped, *kept}) as (folder, manifest):
        manifest.model, manifest.verdict = source.model, None
        write_kept(folder, manifest, kept, split, graphs)
        seal(folder, manifest, source, kept, plans, verify)
    return manifest


def chosen_layout(old: Bundle, source: Source) -> Sequence[int] | None:
    """The old widths, if the user chose them; the last rank takes any rows that they lack."""
    layout = old.manifest.vocab_layout
    if layout is None or layout == VocabLayout.even(layout.vocab_size, layout.ranks):
        return None
    shapes = RecipeFile.read(old.path / RECIPES_FILE).shapes
    tables = [path for path in source.weights if shapes.get(path, [])[:1] == [layout.vocab_size]]
    rows = max((source.weights[path].shape[0] for path in tables), default=0)
    return (*layout.widths[:-1], layout.widths[-1] + max(0, rows - layout.storage_size))


def _plans(saved: RecipeFile, source: Source) -> list[Plan]:
    model = Parameters(source.weights, source.updates)
    if saved.arguments:
        raise InputError(
            f"The bundle was compiled with {some(saved.arguments)}, which a refit would lose. "
            "Call lora_graph.compile again."
        )
    if saved.obstacles:
        raise _Unfit(saved.obstacles[0])
    shapes = model.shapes
    if changed := [
        path for path in shapes | saved.shapes if shapes.get(path) != saved.shapes.get(path)
    ]:
        raise _Unfit(f"the adapter adds, removes or resizes {some(changed)}")
    plans = [plan(recipes) for recipes in saved.recipes(model)]
    if [each.offsets for each in plans] != saved.offsets:
        raise _Unfit("the adapter ties or unties weights")
    return plans


def _graphs(old: Bundle, plans: Sequence[Plan]) -> list[RankGraphs]:
    graphs = []
    for rank, (shard, each) in enumerate(zip(old.manifest.shards, plans, strict=True)):
        folder = old.path / rank_folder(rank)
        plain = onnx.load(folder / MODEL_FILE, load_external_data=False)
        if SLOTTED_FILE in shard.files:
            slotted = onnx.load(folder / SLOTTED_FILE, load_external_data=False)
        else:
            slotted = with_slots(plain, each)
        graphs.append(RankGraphs(plain, slotted))
    old.check_unchanged()
    return graphs


def _folded(plans: Sequence[Plan]) -> list[str]:
    """The parameters that hold an update, or that one is folded into."""
    parts = {part for each in plans for recipe in each.recipes.values() for part in walk(recipe)}
    targets = (part.source if isinstance(part, Folded) else part for part in parts if _folds(part))
    return sorted({found.path for target in targets for found in parameters(target)[:1]})


def _folds(part: Recipe) -> bool:
    return isinstance(part.source if isinstance(part, Parameter) else part, Folded)
