"""Kept adapters: left unfolded, split over the ranks, and chosen per call.

Each is one small file a rank, whose tensors feed the slots of `add_slots`. It means the base with
that adapter alone, so its factors also take a folded adapter back out.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import torch
import xxhash
from safetensors.torch import save

from lora_graph.errors import InputError
from lora_graph.export.graphs import RankGraphs, write_runnable
from lora_graph.export.heads import head_of, head_tensors
from lora_graph.export.text import text_settings
from lora_graph.manifest import Manifest
from lora_graph.manifest.bundle import KeptAdapter, rank_folder, stamp
from lora_graph.manifest.task import Task
from lora_graph.models.source import Source
from lora_graph.passes.add_slots import slot_names
from lora_graph.phrases import some
from lora_graph.weights.factors import Changes, NotLowRank, changed_paths, factors
from lora_graph.weights.read import blocks, read_block, sharing
from lora_graph.weights.recipes import Recipe
from lora_graph.weights.storage import Plan

Slots = dict[str, torch.Tensor]


def split_kept(
    source: Source,
    kept: Mapping[str, Source],
    graphs: Sequence[RankGraphs],
    plans: Sequence[Plan],
) -> dict[str, list[Slots]]:
    """Each kept adapter's tensors on each rank. Refuses one that slots cannot express exactly."""
    slotted = [{slot.name for slot in rank.slotted.graph.input} for rank in graphs]
    split = {}
    for name, adapter in kept.items():
        try:
            head = head_of(source, adapter)
            changes = _changes(source, adapter, head)
            split[name] = [
                _fill(changes, *rank) | head_tensors(head, adapter, *rank)
                for rank in zip(plans, slotted, strict=True)
            ]
        except NotLowRank as obstacle:
            against = " from the folded adapter" if source.updates or source.adapter else ""
            raise InputError(
                f"The adapter {name!r} cannot be kept: it differs{against} in {obstacle}, and a "
                "kept adapter can differ only by plain LoRA on linear layers, and by a head with "
                "no more labels. Fold it, with --adapter, into this bundle or one of its own."
            ) from None
    return split


def write_kept(
    folder: Path,
    manifest: Manifest,
    kept: Mapping[str, Source],
    split: Mapping[str, list[Slots]],
    graphs: Sequence[RankGraphs],
) -> None:
    """Add or replace the adapters' files, and with the first of them the stages that have slots."""
    if kept and not manifest.schedule[0].kept_file:
        write_runnable(folder, manifest, [rank.slotted for rank in graphs], slotted=True)
    for name, adapter in kept.items():
        assert adapter.adapter is not None
        # Any text can be a name, so the file's name holds only its hash.
        file = f"adapter-{xxhash.xxh3_64_hexdigest(name.encode())}.safetensors"
        for rank, slots in enumerate(split[name]):
            metadata = {"stamp": stamp(manifest.export_id, rank)}
            (folder / rank_folder(rank) / file).write_bytes(save(slots, metadata))
        manifest.kept_adapters[name] = KeptAdapter(
            source=adapter.adapter, file=file, modules=len(adapter.updates), task=adapter.task
        )


def _changes(source: Source, adapter: Source, head: Collection[str]) -> Changes:
    """The updates that turn `source` into `adapter`, but for the parameters in `head`."""
    if _text(source) != _text(adapter):
        raise NotLowRank("its tokens, stop tokens or chat template")
    if (source.generation, source.encoder_decoder) != (adapter.generation, adapter.encoder_decoder):
        raise NotLowRank("the settings of its generation_config.json")
    if pooling(source.task) != pooling(adapter.task):
        raise NotLowRank("its pooling")
    paths = sorted((source.weights.keys() | adapter.weights.keys()) - set(head))
    if other := [p for p in paths if not _equal(source.weights.get(p), adapter.weights.get(p))]:
        raise NotLowRank(f"the values of {some(other)}")
    changes = {}
    for path in paths:
        added, removed = adapter.updates.get(path, ()), source.updates.get(path, ())
        if added != removed:
            changes[path] = [*added, *(replace(update, scale=-update.scale) for update in removed)]
            if any(update.magnitude for update in changes[path]):
                raise NotLowRank(f"DoRA's magnitudes on {path}")
    return changes


def pooling(task: Task | None) -> tuple[list[str], bool]:
    """What a task puts into the graph."""
    return (task.steps, task.include_prompt) if task else ([], True)


def _text(source: Source) -> tuple[object, ...]:
    if (loaded := source.tokenizer) is None:
        return (sorted(source.stop_tokens),)
    vocabulary, settings = loaded.backend_tokenizer.get_vocab(), text_settings(loaded)
    # Trainers pick a padding token, which generation never uses.
    settings.special_tokens.pop("pad_token", None)
    return sorted(source.stop_tokens), vocabulary, settings, loaded.encode("a")


def _equal(first: Recipe | None, second: Recipe | None) -> bool:
    """By value, since PEFT saves unchanged copies of some tables."""
    if first is None or second is None or first.shape != second.shape:
        return False
    with sharing():
        return first == second or all(
            torch.equal(read_block(first, block), read_block(second, block))
            for block in blocks(first.shape)
        )


def _fill(changes: Changes, plan: Plan, slotted: set[str]) -> Slots:
    slots: Slots = {}
    for weight, recipe in plan.recipes.items():
        if not (paths := changed_paths(recipe, changes)):
            continue
        try:
            if slot_names(weight)[0] not in slotted:
                raise NotLowRank
            rows, columns = factors(recipe, changes)
        except NotLowRank:
            raise NotLowRank(f"{some(paths)}, which is not just a linear layer's weight") from None
        a, b = slot_names(weight)
        slots |= {a: columns.contiguous(), b: rows.T.contiguous()}
    return slots
