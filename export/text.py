"""Writes a bundle's tokenizer, and notes what generation needs of it."""

from pathlib import Path

from tokenizers import Tokenizer

from lora_graph.manifest import Manifest
from lora_graph.manifest.bundle import TOKENIZER_FILE
from lora_graph.manifest.text import Text
from lora_graph.models.source import Source


def write_text(source: Source, folder: Path, manifest: Manifest) -> None:
    loaded = source.tokenizer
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
    (folder / TOKENIZER_FILE).write_text(tokenizer.to_str(), "utf-8")
    template = loaded.chat_template
    if isinstance(template, dict):
        template = template.get("default")
    manifest.text = Text(chat_template=template, special_tokens=loaded.special_tokens_map)
