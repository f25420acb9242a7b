"""How to generate."""

import json
import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)

from lora_graph.errors import InputError
from lora_graph.manifest.schema import Schema, first_problem
from lora_graph.runtime.text.tools import NAME, Json

MOST_JSON_BYTES = 256 << 10  # of a schema, of all tools, or of a template's variables
DEEPEST_JSON = 64
_TEMPLATE_ARGUMENTS = {"messages", "tools", "add_generation_prompt"}

StopStrings = Annotated[
    list[Annotated[str, Field(min_length=1, max_length=1024)]],
    Field(max_length=64),
    BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else [] if stop is None else stop),
]
_TokenId = Annotated[int, Field(ge=0, lt=2**31)]


def _bounded(value: Any) -> Any:
    level = [value]
    for _ in range(DEEPEST_JSON):
        groups = [
            x.values() if isinstance(x, dict) else x for x in level if type(x) in (dict, list)
        ]
        level = [item for group in groups for item in group]
        if len(level) > MOST_JSON_BYTES:
            break
    try:
        size = (
            None if level else len(json.dumps(value, ensure_ascii=False, allow_nan=False).encode())
        )
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"it is not JSON ({error})") from error
    if size is None or size > MOST_JSON_BYTES:
        raise ValueError(f"it may have {MOST_JSON_BYTES >> 10} KiB of JSON, {DEEPEST_JSON} deep")
    return value


def _tool(tool: Json) -> Json:
    function = tool.get("function")
    if tool.get("type", "function") != "function" or not isinstance(function, dict):
        raise ValueError('a tool is {"type": "function", "function": {"name": ..., ...}}')
    name = function.get("name")
    if not (isinstance(name, str) and re.fullmatch(f"{NAME}{{1,128}}", name)):
        raise ValueError("a tool's name has 1 to 128 letters, digits, dots, dashes or underscores")
    if not isinstance(function.get("parameters"), dict | None):
        raise ValueError("a tool's parameters are a JSON schema")
    return tool


_Bounded = Annotated[Json, AfterValidator(_bounded)]
_Tools = Annotated[list[Annotated[Json, AfterValidator(_tool)]], AfterValidator(_bounded)]


class Options(Schema):
    """How to generate. The defaults give greedy decoding."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    max_new_tokens: int = Field(default=256, ge=0)
    min_new_tokens: int | None = Field(default=None, ge=0)  # None: the model's own
    temperature: float = Field(default=0.0, ge=0)
    top_k: int = Field(default=0, ge=0)  # 0 keeps every token
    top_p: float = Field(default=1.0, ge=0, le=1)
    min_p: float = Field(default=0.0, ge=0, le=1)
    seed: int | None = None

    repetition_penalty: float | None = Field(default=None, ge=1e-3, le=1e3)  # None: the model's own
    presence_penalty: float = Field(default=0.0, ge=-2, le=2)
    frequency_penalty: float = Field(default=0.0, ge=-2, le=2)
    logit_bias: dict[_TokenId, Annotated[float, Field(ge=-100, le=100)]] = Field(
        default={}, max_length=1024
    )
    use_generation_config: bool = True  # the model's own penalties, bans and stop strings

    stop: StopStrings = Field(default_factory=list)
    stop_token_ids: list[_TokenId] = Field(default=[], max_length=1024)
    ignore_eos: bool = False
    skip_special_tokens: bool = True

    json_schema: _Bounded | None = None
    json_object: bool = False
    regex: str | None = Field(default=None, max_length=16384)
    tools: _Tools = Field(default=[], max_length=512)
    tool_choice: Literal["auto", "none", "required"] | _Bounded = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: _Bounded = {}

    logprobs: int | None = Field(default=None, ge=0, le=100)  # how many of the likeliest to list
    prompt_logprobs: bool = False  # score the prompt's tokens too
    speculate: bool = True
    adapter: str | None = None

    @classmethod
    def checked(cls, **options: Any) -> "Options":
        """An option that is None has its default."""
        known = cls.model_fields
        try:
            return cls(**{x: v for x, v in options.items() if v is not None or x not in known})
        except ValidationError as error:
            problem = first_problem(error).replace("Value error, ", "")
            raise InputError(f"Cannot generate with the option {problem}.") from error

    @property
    def greedy(self) -> bool:
        return self.temperature == 0 or self.top_k == 1

    @property
    def callable_tools(self) -> list[Json]:
        """Those that `tool_choice` lets the model call."""
        if isinstance(self.tool_choice, str):
            return [] if self.tool_choice == "none" else self.tools
        chosen = self.tool_choice.get("function")
        name = chosen.get("name") if isinstance(chosen, dict) else None
        return [tool for tool in self.tools if tool["function"]["name"] == name]

    @property
    def must_call(self) -> bool:
        return self.tool_choice not in ("auto", "none")

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if (self.json_schema is not None) + self.json_object + (self.regex is not None) > 1:
            raise ValueError("json_schema, json_object or regex: give only one of them")
        if self.must_call and not self.callable_tools:
            raise ValueError("tool_choice: it asks for a tool that `tools` does not hold")
        if len({tool["function"]["name"] for tool in self.tools}) < len(self.tools):
            raise ValueError("tools: two of them have one name")
        if taken := _TEMPLATE_ARGUMENTS & self.chat_template_kwargs.keys():
            raise ValueError(f"chat_template_kwargs: {min(taken)} is not the caller's to set")
        return self
