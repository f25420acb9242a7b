"""Give a base the table and head sizes that its adapter was trained with.

Base, tokenizer and saved table can have three sizes. The adapter's tensors decide.
"""

import re
from collections.abc import Mapping
from typing import Any

import torch
from peft.peft_model import CLASSIFIER_MODULE_NAMES
from torch import nn

from lora_graph.weights.lazy import Lazy, Missing, lazy_parameter, recipe_of, replace_parameters
from lora_graph.weights.recipes import ZEROS, select

_WRAPPERS = re.compile(r"\.(base_layer|token_adapter|original_module|modules_to_save)(?=\.)")


def fit_tables(model: Any, state: Mapping[str, Lazy], trainable_tokens: Any) -> None:
    if not hasattr(model, "get_output_embeddings"):
        return
    saved = {_WRAPPERS.sub("", key): tensor for key, tensor in state.items()}
    linears = {p: m for p, m in model.named_modules() if isinstance(m, nn.Linear | nn.Embedding)}
    weights = {
        m: saved[f"{path}.weight"] for path, m in linears.items() if f"{path}.weight" in saved
    }
    for path, layer in linears.items():
        is_head = not set(CLASSIFIER_MODULE_NAMES).isdisjoint(path.split("."))
        if is_head and layer in weights and len(weights[layer]) != len(layer.weight):
            model.config.num_labels = len(weights[layer])
            _resize(model, [layer], len(weights[layer]))
    if model.main_input_name == "input_ids":
        _fit_vocabulary(model, weights, trainable_tokens)


def _fit_vocabulary(model: Any, weights: Mapping[Any, Lazy], trainable_tokens: Any) -> None:
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    tables = [table for table in (embedding, head) if table is not None]
    saved = [weights[table] for table in tables if table in weights]
    lists = trainable_tokens.values() if isinstance(trainable_tokens, dict) else [trainable_tokens]
    trained = max((token for tokens in lists for token in tokens or ()), default=0)
    rows = len(saved[0]) if saved else max(len(embedding.weight), trained + 1)
    if rows != len(embedding.weight):
        model.config.get_text_config().vocab_size = rows
        _resize(model, tables, rows)
    # Tables that were untied for training would be loaded over each other.
    if len(saved) == 2 and head.weight is embedding.weight and not torch.equal(*saved):
        head.weight = lazy_parameter(head.weight.recipe)


def _resize(model: nn.Module, layers: list[Any], rows: int) -> None:
    resized = {}
    for layer in layers:
        setattr(
            layer, "num_embeddings" if isinstance(layer, nn.Embedding) else "out_features", rows
        )
    wanted = {parameter for layer in layers for parameter in layer.parameters(recurse=False)}
    for path, parameter in model.named_parameters():
        if parameter in wanted:
            old, shape = recipe_of(parameter), (rows, *parameter.shape[1:])
            grows = rows > len(parameter) or isinstance(old, Missing)
            new = Missing(path, shape, fewer_rows=old) if grows else select(old, 0, range(rows))
            resized[parameter] = lazy_parameter(new)
    replace_parameters(model, lambda _, parameter: resized.get(parameter, parameter))


def cover_added_tokens(table: Lazy, tokens: list[int]) -> None:
    """A grown table need not be saved if every new row of it is a trained token."""
    if isinstance(table.recipe, Missing) and (base := table.recipe.fewer_rows):
        added = range(base.shape[0], len(table))
        if set(tokens).issuperset(added):
            table.recipe = select(base, 0, [*range(base.shape[0]), *[ZEROS] * len(added)])
