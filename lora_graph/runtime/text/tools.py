"""The tools that a request offers, and what their schemas say of an argument."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

Json = dict[str, Any]

NAME = r"[\w.-]"  # a character of a tool's name
_DEFINITIONS = ("$defs", "definitions")
_DEEPEST_REFERENCE = 4


@dataclass(frozen=True)
class Tool:
    parameters: Json
    strict: bool = False

    @property
    def properties(self) -> Json:
        return _mapping(self.parameters.get("properties"))

    def standalone(self, schema: Json) -> Json:
        """Part of the parameters, with the definitions that it may refer to."""
        return {
            key: self.parameters[key] for key in _DEFINITIONS if key in self.parameters
        } | schema

    def choices(self, key: str) -> list[Json]:
        """The schemas of which an argument must meet one, each with at most one type."""
        choices = [_mapping(self.properties.get(key))]
        for _ in range(_DEEPEST_REFERENCE):
            choices = [one for schema in choices for one in self._open(schema)][:256]
        return choices

    def _open(self, schema: Json) -> list[Json]:
        if isinstance(path := schema.get("$ref"), str):
            _, group, name = [*path.split("/"), "", ""][:3]
            return [_mapping(_mapping(self.parameters.get(group)).get(name)) or schema]
        if isinstance(options := schema.get("anyOf") or schema.get("oneOf"), list):
            return [_mapping(option) for option in options]
        if isinstance(kinds := schema.get("type"), list):
            return [schema | {"type": kind} for kind in kinds]
        listed = schema.get("enum", [schema.get("const")])
        if "type" not in schema and isinstance(listed, list) and {*map(type, listed)} == {str}:
            return [schema | {"type": "string"}]
        return [schema]


def by_name(tools: list[Json]) -> dict[str, Tool]:
    """From definitions in OpenAI's form."""
    functions = [tool["function"] for tool in tools]
    return {x["name"]: Tool(x.get("parameters") or {}, bool(x.get("strict"))) for x in functions}


def _mapping(value: Any) -> Json:
    return dict(value) if isinstance(value, Mapping) else {}
