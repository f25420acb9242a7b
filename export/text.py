"""Writes a bundle's tokenizer, and notes what generation needs of it."""

from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from lora_graph.errors import InputError
from lora_graph.manifest import Manifest
from lora_graph.manifest.bundle import TOKENIZER_FILE
from lora_graph.manifest.text import Text
from lora_graph.models.source import Source
from lora_graph.runtime.text.chat import Chat
from lora_graph.runtime.text.codec import Codec


def write_text(source: Source, folder: Path, manifest: Manifest) -> None:
    loaded, manifest.generation = source.tokenizer, source.generation
    if manifest.decoder:
        manifest.decoder.stop_tokens = source.stop_tokens
        # A head may have rows with no token, or none in the table that would read them back.
        counts = (
            manifest.inputs[0].bound,
            loaded and max(loaded.backend_tokenizer.get_vocab().values()) + 1,
        )
        manifest.decoder.token_count = min(filter(None, counts), default=None)
    if loaded is None:
        manifest.text = None
        return
    # From the loaded object, since the file that it came from can give other ids.
    tokenizer = loaded.backend_tokenizer
    if tokenizer.truncation or tokenizer.padding:  # left over from training
        tokenizer = Tokenizer.from_str(tokenizer.to_str())
        tokenizer.no_truncation()
        tokenizer.no_padding()
    definition = tokenizer.to_str().encode()
    (folder / TOKENIZER_FILE).write_bytes(definition)
    manifest.text = text = text_settings(loaded)
    if manifest.decoder and text.chat_template:
        manifest.notes += _learn_chats(text, Codec(text, definition))


def text_settings(tokenizer: Any) -> Text:
    named = tokenizer.chat_template
    templates = named if isinstance(named, dict) else {"default": named}
    return Text(
        chat_template=templates.get("default"),
        tool_template=templates.get("tool_use"),
        special_tokens=tokenizer.special_tokens_map,
        split_special_tokens=getattr(tokenizer, "split_special_tokens", False),
        sanitize_control_tokens=getattr(tokenizer, "sanitize_control_tokens", False),
        chat_control_tokens=getattr(tokenizer, "chat_control_tokens", None),
    )


def _learn_chats(text: Text, codec: Codec) -> list[str]:
    """Returns notes."""
    try:
        text.chat_format = Chat(codec).format
    except InputError as error:
        return [f"{error} So the bundle takes no chats."]
    if text.chat_format.reply.calls:
        return []
    return ["The chat template writes no tool calls that can be read back, so `tools` is refused."]
