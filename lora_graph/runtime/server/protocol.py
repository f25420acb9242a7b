"""What clients send. A parameter that we would have to ignore is refused, unless it is neutral."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import from_json

from lora_graph.manifest.schema import first_problem
from lora_graph.runtime.api import Prompt
from lora_graph.runtime.engine.options import StopStrings

MOST_SEQUENCES = 128  # prompts times n, in one request

# Parameters that clients send by habit, with the values that ask for nothing.
_NEUTRAL: dict[str, list[Any]] = {
    "best_of": [1],
    "echo": [False],
    "frequency_penalty": [0],
    "logit_bias": [{}],
    "modalities": [["text"]],
    "presence_penalty": [0],
    "repetition_penalty": [1],
    "response_format": [{"type": "text"}],
    "store": [False],
    "suffix": [""],
    "tool_choice": ["none", "auto"],
    "tools": [[]],
    # In an answer that is sent back as a message.
    "annotations": [[]],
    "tool_calls": [[]],
}
# These have no bearing on the answer.
_LABELS = {
    "include_obfuscation",
    "metadata",
    "parallel_tool_calls",
    "prompt_cache_key",
    "safety_identifier",
    "service_tier",
    "user",
}


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, code: str | None = None, param: str | None = None
    ) -> None:
        self.status = status
        kind = "server_error" if status >= 500 else "invalid_request_error"
        kind = "rate_limit_error" if status == 429 else kind
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_what_asks_nothing(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {
            name: value
            for name, value in fields.items()
            if value is not None and name not in _LABELS and value not in _NEUTRAL.get(name, ())
        }


class StreamOptions(_Strict):
    include_usage: bool = False


class Ask(_Strict):
    """What both endpoints take. The defaults are OpenAI's."""

    model: str | None = None
    max_tokens: int | None = Field(None, ge=0)
    temperature: float = Field(1.0, ge=0, le=2)
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: int = Field(0, ge=-1, le=2**31)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop: StopStrings = Field(default_factory=list)
    n: int = Field(1, ge=1, le=MOST_SEQUENCES)
    ignore_eos: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            fields = from_json(body.decode("utf-8-sig"))
        except ValueError as error:
            raise ApiError(
                400, f"The body is not JSON in UTF-8: {error}.", "invalid_json"
            ) from error
        if not isinstance(fields, dict):
            raise ApiError(400, "The body must be a JSON object.", "invalid_json")
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            problem = error.errors()[0]
            param = ".".join(map(str, problem["loc"]))[:200]
            if problem["type"] == "extra_forbidden":
                message = f"This server does not support the parameter {param!r}. Leave it out."
                raise ApiError(400, message, "unsupported_parameter", param) from error
            raise ApiError(400, f"{first_problem(error)}.", "invalid_value", param) from error

    def prompts(self) -> list[Prompt]:
        raise NotImplementedError

    def token_limit(self) -> int | None:
        raise NotImplementedError

    def listed_logprobs(self) -> int | None:
        raise NotImplementedError


class CompletionAsk(Ask):
    prompt: Any
    logprobs: int | None = Field(None, ge=0, le=20)

    def prompts(self) -> list[Prompt]:
        if isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int):
            prompts = self.prompt
        else:
            prompts = [self.prompt]
        for prompt in prompts:
            is_ids = isinstance(prompt, list) and all(type(token) is int for token in prompt)
            if not is_ids and not isinstance(prompt, str):
                message = "prompt must be a string or a list of token ids, or a list of either."
                raise ApiError(400, message, "invalid_value", "prompt")
        return prompts

    def token_limit(self) -> int | None:
        return self.max_tokens

    def listed_logprobs(self) -> int | None:
        return self.logprobs


class _TextPart(_Strict):
    type: Literal["text"]
    text: str


class _Message(_Strict):
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[list[_TextPart], Field(fail_fast=True)]
    name: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _text_as_part(cls, fields: Any) -> Any:
        if isinstance(fields, dict) and isinstance(text := fields.get("content"), str):
            return fields | {"content": [{"type": "text", "text": text}]}
        return fields

    def for_template(self) -> dict[str, str]:
        role = "system" if self.role == "developer" else self.role
        content = "\n".join(part.text for part in self.content)
        return {"role": role, "content": content} | ({"name": self.name} if self.name else {})


class ChatAsk(Ask):
    messages: Annotated[list[_Message], Field(min_length=1, fail_fast=True)]
    max_completion_tokens: int | None = Field(None, ge=0)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)

    def prompts(self) -> list[Prompt]:
        return [[message.for_template() for message in self.messages]]

    def token_limit(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens

    def listed_logprobs(self) -> int | None:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(
                400, "top_logprobs needs logprobs: true.", "invalid_value", "top_logprobs"
            )
        return self.top_logprobs if self.logprobs else None
