"""How a model reads and writes text."""

from lora_graph.manifest.schema import Schema


class Text(Schema):
    """Present when the bundle has a tokenizer."""

    chat_template: str | None = None
    special_tokens: dict[str, str | list[str]] = {}  # the template's variables, such as eos_token


class GenerationSettings(Schema):
    """The model's own generation_config.json."""
