"""How bodies are read. A parameter that we would have to ignore is refused, unless neutral."""

from functools import cache
from typing import Annotated, Any, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import from_json

from lora_graph.manifest.schema import first_problem
from lora_graph.runtime.server.errors import ApiError, invalid

T = TypeVar("T")
# One bad item is enough: an error for each of a million would take seconds.
Items = Annotated[list[T], Field(fail_fast=True)]

# Parameters that clients send by habit, with the values that ask for nothing.
_NEUTRAL: dict[str, list[Any]] = {
    "add_generation_prompt": [True],
    "allowed_callers": [["direct"]],
    "annotations": [[]],
    "async": [False],
    "async_": [False],
    "background": [False],
    "best_of": [1],
    "caller": [{"type": "direct"}],
    "context_management": [[]],
    "continue_final_message": [False],
    "continuous_usage_stats": [False],
    "function_call": ["none", "auto"],
    "functions": [[]],
    "length_penalty": [1],
    "modalities": [["text"]],
    "priority": [0],
    "suffix": [""],
    "use_beam_search": [False],
}
# Labels, and hints that a server may pass over.
_HINTS = {
    "access_programs",
    "background_options",
    "defer_loading",
    "image",
    "include_obfuscation",
    "max_tool_calls",
    "metadata",
    "output_schema",
    "parsed",
    "parsed_arguments",
    "phase",
    "prediction",
    "prompt_cache_breakpoint",
    "prompt_cache_options",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "storage_routing",
    "store",
    "truncation",
    "user",
    "verbosity",
}


class Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_what_asks_nothing(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        known, kept = _names(cls), {}
        for name, value in fields.items():
            if value is None or (name not in known and _asks_nothing(name, value)):
                continue
            kept[name] = value
            if name not in known:  # It will be refused, and naming the first is enough.
                break
        return kept


class Ask(Strict):
    """A request's body."""

    model: str | None = None

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            fields = from_json(body.decode("utf-8-sig"))
        except ValueError as error:
            message = f"The body is not JSON in UTF-8: {error}."
            raise ApiError(400, message, "invalid_json") from error
        if not isinstance(fields, dict):
            raise ApiError(400, "The body must be a JSON object.", "invalid_json")
        return cls.checked(fields)

    @classmethod
    def checked(cls, fields: dict[str, Any]) -> Self:
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            for problem in error.errors(include_input=False):
                if problem["type"] == "extra_forbidden":
                    param = _place(problem["loc"])
                    message = f"This server does not support the parameter {param!r}. Leave it out."
                    raise ApiError(400, message, "unsupported_parameter", param) from error
            param = _place(error.errors(include_input=False)[0]["loc"])
            raise invalid(f"{first_problem(error)[:500]}.", param) from error


def texts_or_ids(given: Any, param: str, most: int) -> list[Any]:
    """OpenAI's way to give one text or several: a string or a list of ids, or a list of either."""
    several = isinstance(given, list) and given and not isinstance(given[0], int)
    items = given if several else [given]
    if len(items) > most:
        raise invalid(f"A request may have at most {most} texts in {param}.", param)
    for item in items:
        is_ids = isinstance(item, list) and all(type(token) is int for token in item)
        if not is_ids and not isinstance(item, str):
            message = f"{param} must be a string or a list of token ids, or a list of either."
            raise invalid(message, param)
    return items


@cache
def _names(kind: type[BaseModel]) -> set[str]:
    return {field.alias or name for name, field in kind.model_fields.items()}


def _asks_nothing(name: str, value: Any) -> bool:
    return name in _HINTS or value in _NEUTRAL.get(name, ())


def _place(location: tuple[int | str, ...]) -> str:
    return ".".join(map(str, location))[:200]
