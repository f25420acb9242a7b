"""A bundle's recipes.json: how each rank's weights follow from the model's parameters.

Recipes are saved as a list of nodes, each naming only earlier ones. A Parameter is saved without
its source, which refit supplies from the new model and adapter.
"""

import base64
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass
from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError

from lora_graph.errors import InputError
from lora_graph.manifest.schema import Schema, first_problem
from lora_graph.weights.read import read
from lora_graph.weights.recipes import Parameter, Recipe, Stored, Update, Values, folded
from lora_graph.weights.storage import Plan

_INLINE_BYTES = 1 << 20
_TORCH_NAMES = (torch.dtype, torch.layout, torch.memory_format)


@dataclass(frozen=True)
class Parameters:
    """A model's parameters and buffers by path, and what its adapter adds to them."""

    weights: Mapping[str, Recipe]
    updates: Mapping[str, Sequence[Update]]
    untouched: Collection[str] = ()

    def parameter(self, path: str, direct: bool) -> Parameter:
        updates = () if direct else self.updates.get(path, ())
        return Parameter(path, folded(self.weights[path], updates), direct)

    @property
    def shapes(self) -> dict[str, list[int]]:
        return {path: list(recipe.shape) for path, recipe in self.weights.items()}


class RecipeFile(Schema):
    shapes: dict[str, list[int]]  # of every parameter, used or not
    custom_passes: list[str]
    arguments: list[str]  # of `compile`, which were given and are not recorded
    notes: list[str]  # the passes' part of the manifest's
    obstacles: list[str]  # why another adapter's weights would not follow from these recipes
    nodes: list[dict[str, Any]]
    ranks: list[dict[str, int]]  # each weight's node, unless it cannot be saved
    offsets: list[dict[str, tuple[int, ...]]]
    untouched: tuple[str, ...] = ()  # the parameters that are just as the base's files have them

    @classmethod
    def read(cls, path: Path) -> "RecipeFile":
        try:
            return cls.model_validate_json(path.read_bytes())
        except (OSError, ValidationError) as error:
            problem = error.strerror if isinstance(error, OSError) else first_problem(error)
            raise InputError(
                f"Cannot read {path} ({problem}). Copy or export the bundle again."
            ) from error

    def recipes(self, model: Parameters) -> list[dict[str, Recipe]]:
        """Each rank's recipes, over the parameters of `model`."""
        built: list[Any] = []
        kinds = {_name(kind): kind for kind in (Update, *_subclasses(Recipe))}
        for node in self.nodes:
            values = {name: _decode(value, built) for name, value in node["fields"].items()}
            kind = kinds.get(node["kind"])
            if kind is None:
                raise InputError(
                    f"The bundle's weights use the recipe {node['kind']}, which is not defined "
                    "here. Import it and call lora_graph.refit from Python, or export again."
                )
            built.append(model.parameter(**values) if kind is Parameter else kind(**values))
        return [{name: built[index] for name, index in rank.items()} for rank in self.ranks]


def save(
    path: Path,
    plans: Sequence[Plan],
    model: Parameters,
    custom_passes: Sequence[str] = (),
    arguments: Sequence[str] = (),
    notes: Sequence[str] = (),
) -> None:
    encoder = _Encoder(model, bool(custom_passes))
    ranks = [dict(encoder.weights(plan)) for plan in plans]
    saved = RecipeFile(
        shapes=model.shapes,
        custom_passes=list(custom_passes),
        arguments=list(arguments),
        notes=list(notes),
        obstacles=list(dict.fromkeys(encoder.obstacles)),
        nodes=encoder.nodes,
        ranks=ranks,
        offsets=[plan.offsets for plan in plans],
        untouched=tuple(sorted(model.untouched)),
    )
    path.write_text(saved.model_dump_json() + "\n", "utf-8")


class _Unsaveable(Exception):
    pass


class _Encoder:
    def __init__(self, model: Parameters, custom: bool) -> None:
        self.model, self.custom = model, custom
        self.nodes: list[dict[str, Any]] = []
        self.indices: dict[Any, int] = {}
        self.obstacles: list[str] = []

    def weights(self, plan: Plan) -> Iterator[tuple[str, int]]:
        for name, recipe in plan.recipes.items():
            try:
                yield name, self.node(recipe)
            except _Unsaveable as error:
                self.obstacles.append(f"{name} {error}")

    def node(self, recipe: Any) -> int:
        if recipe not in self.indices:
            values = {name: self.value(value) for name, value in self.fields(recipe).items()}
            self.indices[recipe] = len(self.nodes)
            self.nodes.append({"kind": _name(type(recipe)), "fields": values})
        return self.indices[recipe]

    def fields(self, recipe: Any) -> dict[str, Any]:
        if isinstance(recipe, Parameter):
            path, direct = recipe.path, recipe.direct
            if path not in self.model.weights:
                raise _Unsaveable(f"uses {path}, which the model does not have")
            if recipe != self.model.parameter(path, direct):
                # Saved all the same, so that verification can tell a lost adapter.
                self.obstacles.append(f"{path} had its source replaced, not wrapped")
            return {"path": path, "direct": direct}
        if isinstance(recipe, Stored) or not is_dataclass(recipe):
            raise _Unsaveable(f"uses a {type(recipe).__name__} that is no parameter of the model")
        if isinstance(recipe, Values):
            if recipe.tensor.nbytes > _INLINE_BYTES:
                raise _Unsaveable("uses a constant that is too large to keep")
            if self.custom and recipe.dtype.is_floating_point:
                self.obstacles.append("a constant may have been computed from the old weights")
            return {"tensor": read(recipe)}
        return {field.name: getattr(recipe, field.name) for field in fields(recipe)}

    def value(self, value: Any) -> Any:
        match value:
            case float() if not math.isfinite(value):
                return {"float": str(value)}
            case None | bool() | int() | float() | str():
                return value
            case tuple():
                return [self.value(item) for item in value]
            case Recipe() | Update():
                return {"node": self.node(value)}
            case torch.device():
                return {"device": str(value)}
            case torch.Tensor():
                data = base64.b64encode(value.numpy().tobytes()).decode()
                return {"tensor": [data, self.value(value.dtype), list(value.shape)]}
            case _ if isinstance(value, _TORCH_NAMES):
                return {"torch": str(value).removeprefix("torch.")}
        raise _Unsaveable(f"holds a {type(value).__name__}, which is not plain data")


def _decode(value: Any, built: Sequence[Any]) -> Any:
    match value:
        case list():
            return tuple(_decode(item, built) for item in value)
        case {"float": text}:
            return float(text)
        case {"node": index}:
            return built[index]
        case {"device": name}:
            return torch.device(name)
        case {"tensor": [data, dtype, shape]}:
            raw = torch.tensor(bytearray(base64.b64decode(data)), dtype=torch.uint8)
            return raw.view(_decode(dtype, built)).view(shape)
        case {"torch": name}:
            return getattr(torch, name)
    return value


def _name(kind: type) -> str:
    ours = kind.__module__.startswith("lora_graph.")
    return kind.__name__ if ours else f"{kind.__module__}.{kind.__qualname__}"


def _subclasses(kind: type) -> Iterator[type]:
    subclass: type
    for subclass in kind.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)
