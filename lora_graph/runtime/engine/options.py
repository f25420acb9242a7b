"""How to generate."""

from typing import Annotated, Any

from pydantic import BeforeValidator, ConfigDict, Field, ValidationError

from lora_graph.errors import InputError
from lora_graph.manifest.schema import Schema, first_problem

StopStrings = Annotated[
    list[Annotated[str, Field(min_length=1, max_length=1024)]],
    Field(max_length=64),
    BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else [] if stop is None else stop),
]


class Options(Schema):
    """How to generate. The defaults give greedy decoding."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    max_new_tokens: int = Field(256, ge=0)
    temperature: float = Field(0.0, ge=0)
    top_k: int = Field(0, ge=0)  # 0 keeps every token
    top_p: float = Field(1.0, ge=0, le=1)
    min_p: float = Field(0.0, ge=0, le=1)
    seed: int | None = None
    stop: StopStrings = Field(default_factory=list)
    ignore_eos: bool = False
    logprobs: int | None = Field(None, ge=0, le=100)  # how many of the likeliest tokens to list
    prompt_logprobs: bool = False  # score the prompt's tokens too
    speculate: bool = True
    adapter: str | None = None

    @classmethod
    def checked(cls, **options: Any) -> "Options":
        try:
            return cls(**options)
        except ValidationError as error:
            raise InputError(f"Cannot generate with the option {first_problem(error)}.") from error

    @property
    def greedy(self) -> bool:
        return self.temperature == 0 or self.top_k == 1
