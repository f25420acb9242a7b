"""How a model reads and writes text."""

from typing import Annotated, Literal

from pydantic import ConfigDict, Field, NonNegativeInt

from lora_graph.manifest.schema import Schema

# Stands for a call's id in a `CallFormat`.
CALL_ID = "\0"

ContentForm = Literal["string", "parts", "either"]
_Tokens = Annotated[list[int], Field(min_length=1)]


class Tags(Schema):
    """Each argument is `key_open` KEY `key_close` VALUE `value_close`. Strings have no quotes."""

    key_open: str
    key_close: str
    value_close: str


class CallFormat(Schema):
    """`start` CALL (`next` CALL)* `end`, where a CALL is NAME `middle` ARGUMENTS `close`."""

    start: str
    middle: str
    close: str
    next: str | None = None  # None: a turn holds one call.
    end: str = ""
    tags: Tags | None = None  # None: the arguments are a JSON object.

    @property
    def bare(self) -> bool:
        """Nothing but JSON announces a call, so one can stand only at the start of an answer."""
        return self.start.lstrip("[{ \n").startswith('"')


class ReplyFormat(Schema):
    """A turn is reasoning, if any, then `answer` and its content, or tool calls."""

    reasoning: tuple[str, str] | None = None  # what opens it, and what closes it
    answer: str = ""
    calls: CallFormat | None = None


class ChatFormat(Schema):
    """What rendering trial chats showed of a template."""

    content: dict[str, ContentForm] = {}  # what it takes as a message's content, by role
    arguments_as_text: bool = False  # It takes a call's arguments as JSON text, not as a mapping.
    short_ids: bool = False  # It takes only ids of nine letters and digits for calls.
    reply: ReplyFormat = Field(default_factory=ReplyFormat)


class Text(Schema):
    """Present when the bundle has a tokenizer."""

    chat_template: str | None = None
    tool_template: str | None = None  # takes the place of `chat_template` in a chat with tools
    special_tokens: dict[str, str | list[str]] = {}  # the template's variables, such as eos_token
    chat_format: ChatFormat | None = None  # If absent, it is learnt on first use.
    # These are transformers' settings of the same names.
    split_special_tokens: bool = False
    sanitize_control_tokens: bool = False
    chat_control_tokens: list[str] | None = None


class GenerationSettings(Schema):
    """The model's own generation_config.json, with transformers' names and meanings."""

    model_config = ConfigDict(allow_inf_nan=False)

    # Defaults, for a caller that asks for them.
    do_sample: bool | None = None
    temperature: float | None = Field(default=None, ge=0)
    top_k: int | None = None
    top_p: float | None = Field(default=None, ge=0, le=1)
    min_p: float | None = Field(default=None, ge=0, le=1)
    max_new_tokens: NonNegativeInt | None = None

    # These shape every answer, greedy or sampled.
    repetition_penalty: float = Field(default=1.0, gt=0)
    encoder_repetition_penalty: float = Field(default=1.0, gt=0)
    no_repeat_ngram_size: NonNegativeInt = 0
    encoder_no_repeat_ngram_size: NonNegativeInt = 0
    sequence_bias: list[tuple[_Tokens, float]] = []
    bad_words_ids: list[_Tokens] = []
    suppress_tokens: list[int] = []
    begin_suppress_tokens: list[int] = []
    min_length: NonNegativeInt = 0
    min_new_tokens: NonNegativeInt | None = None
    forced_bos_token_id: int | None = None
    forced_eos_token_id: list[int] = []
    exponential_decay_length_penalty: tuple[int, float] | None = None
    remove_invalid_values: bool = False
    stop_strings: list[Annotated[str, Field(min_length=1)]] = []

    @property
    def sampling(self) -> dict[str, float]:
        """Options that sample as the file says, and plainly where it says nothing."""
        given = self.model_dump(include={"temperature", "top_k", "top_p", "min_p"})
        options = {name: max(value, 0) for name, value in given.items() if value is not None}
        greedy = {"temperature": 0.0} if self.do_sample is False else {}
        return {"temperature": 1.0} | options | greedy
