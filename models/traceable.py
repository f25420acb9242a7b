"""How a source's model is called while it is traced."""

import inspect
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode

from lora_graph.errors import InputError
from lora_graph.graph import ops
from lora_graph.graph.program import Facts, facts
from lora_graph.graph.trace import trace_module
from lora_graph.models import stand_ins
from lora_graph.models.encoder_decoder import decoder_call
from lora_graph.models.source import Source
from lora_graph.private.torch import check
from lora_graph.private.transformers import use_interfaces

_EVERYDAY_LENGTH = 256


def trace_source(source: Source, axes: Mapping[str, Sequence[int]] | None = None) -> fx.GraphModule:
    _use_our_interfaces(source)
    # Tensors made in inference mode keep no count of writes, by which tracing tells a mutation.
    with torch.inference_mode(False), stand_ins.standing_in(source.module, source.causal_lm):
        call = _causal_call if source.causal_lm else _plain_call
        call = decoder_call if source.encoder_decoder else call
        program = trace_module(
            source.module, call(source), source.examples, axes or {}, source.weights, source.updates
        )
    facts(program).causal_lm = source.causal_lm or bool(source.encoder_decoder)
    facts(program).has_encoder = bool(source.encoder_decoder)
    _report_sizes(source, facts(program))
    return program


def _report_sizes(source: Source, known: Facts) -> None:
    for condition in known.conditions if known.causal_lm else ():
        for length in range(1, min(_EVERYDAY_LENGTH, known.max_sizes.get("seq", sys.maxsize))):
            if not condition.allows({"batch": 1, "seq": length}):
                raise InputError(
                    f"The model's forward takes another path when seq is {length}, and generating "
                    "passes through every length. Write that step without a branch on the size."
                )
    context = source.context or math.inf
    limits = [f"{axis} >= {size}" for axis, size in known.min_sizes.items()]
    limits += [f"{axis} <= {size}" for axis, size in known.max_sizes.items() if size < context]
    limits += map(str, known.conditions)
    if limits:
        known.notes.append(
            f"The bundle takes only inputs where {', and '.join(limits)}. At other sizes the "
            "model takes another path, or fails."
        )


def _use_our_interfaces(source: Source) -> None:
    if "transformers" not in sys.modules:
        return
    from transformers import PreTrainedConfig

    from lora_graph.models import interfaces

    masks = interfaces.UNPADDED if source.causal_lm or source.encoder_decoder else interfaces.PADDED
    for module in source.module.modules():
        if isinstance(config := getattr(module, "config", None), PreTrainedConfig):
            use_interfaces(config, masks, interfaces.EXPERTS)
            config.use_cache = False


def _plain_call(source: Source) -> Callable[..., Any]:
    def call(**tensors: Tensor) -> Any:
        # An input that is left out is filled in at the first input's shape.
        first = next(iter(tensors.values()))
        for name in source.defaults:
            for size, expected in zip(tensors[name].shape, first.shape, strict=False):
                check(size == expected)
        return source.module(**tensors, **source.constants)

    return call


def _causal_call(source: Source) -> Callable[..., Any]:
    def run(ids: Tensor, **given: Tensor) -> Any:
        # Without a mask, transformers would search the positions for packed sequences.
        given["attention_mask"] = torch.ones_like(ids)
        return source.module(input_ids=ids, **given, **source.constants | {"use_cache": False})

    takes_positions = _counts_from_zero(source.module, run, source.examples["input_ids"])

    def call(input_ids: Tensor) -> dict[str, Tensor]:
        given = {"position_ids": ops.positions(input_ids)} if takes_positions else {}
        return {"logits": run(input_ids, **given).logits}

    return call


def _counts_from_zero(module: nn.Module, run: Callable[..., Any], ids: Tensor) -> bool:
    """Whether passing position_ids 0, 1, 2... looks up the same table rows as passing none."""
    if "position_ids" not in inspect.signature(module.forward).parameters:
        return False
    lookups = []
    for given in ({}, {"position_ids": ops.positions(ids)}):
        with torch.no_grad(), suppress(Exception), _Lookups() as seen:
            run(ids, **given)
        lookups.append(seen.rows)
    return lookups[0] == lookups[1]


class _Lookups(TorchFunctionMode):
    """Notes the table rows that are read, and stops at the first product."""

    def __init__(self) -> None:
        super().__init__()
        self.rows: list[set[int]] = []

    def __torch_function__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is F.embedding:
            self.rows.append(set(args[0].flatten().tolist()))
        elif op in (F.linear, torch.addmm):
            raise StopIteration
        return op(*args, **(kwargs or {}))
