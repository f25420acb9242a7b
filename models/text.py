"""A model's tokenizer and stop tokens. An adapter's folder may bring its own."""

import codecs
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from tokenizers import Tokenizer

from lora_graph.errors import InputError
from lora_graph.models.folders import Folder
from lora_graph.phrases import summary

_FAST = "tokenizer.json"
_VOCABULARIES = [
    "vocab.json", "merges.txt", "vocab.txt", "tokenizer.model", "spiece.model",
    "sentencepiece.bpe.model", "spm.model",
]  # fmt: skip
_SETTINGS = ["tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"]
_TEMPLATE = "chat_template.jinja"
_PROCESSOR_TEMPLATE = "chat_template.json"
GENERATION_FILE = "generation_config.json"
TEXT_FILES = [_FAST, *_VOCABULARIES, *_SETTINGS, _TEMPLATE, _PROCESSOR_TEMPLATE, GENERATION_FILE]


@dataclass
class PlainTokenizer:
    """A tokenizers.Tokenizer with what we use of a transformers tokenizer, but not its import."""

    backend_tokenizer: Any
    chat_template: str | None = None
    special_tokens_map: dict[str, str] = field(default_factory=dict)

    def __len__(self) -> int:
        return self.backend_tokenizer.get_vocab_size()

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return self.backend_tokenizer.encode(text, add_special_tokens=add_special_tokens).ids

    def decode(self, ids: list[int], skip_special_tokens: bool = False) -> str:
        return self.backend_tokenizer.decode(ids, skip_special_tokens)


def given_tokenizer(tokenizer: Any) -> Any:
    if isinstance(tokenizer, Tokenizer):
        copy = Tokenizer.from_str(tokenizer.to_str())
        copy.no_truncation()
        copy.no_padding()
        return PlainTokenizer(copy)
    if tokenizer is not None and not hasattr(tokenizer, "backend_tokenizer"):
        raise InputError(
            f"The tokenizer is a {type(tokenizer).__name__}. Pass a tokenizers.Tokenizer, or a "
            "transformers tokenizer that is built on one."
        )
    return tokenizer


def has_vocabulary(folder: Folder) -> bool:
    return not folder.files.isdisjoint([_FAST, *_VOCABULARIES])


def run_folder(adapter: Folder) -> Folder | None:
    """PEFT saves a named adapter, and a Trainer a checkpoint, one folder below the tokenizer."""
    if has_vocabulary(adapter) or (above := adapter.parent) is None:
        return None
    is_model = above.has_any("model.safetensors", "pytorch_model.bin")
    has_text = has_vocabulary(above) or _TEMPLATE in above.files
    return above if has_text and not is_model else None


def load_tokenizer(config: Any, folders: list[Folder]) -> Any:
    """From the last folder that has a vocabulary, under the settings of the later ones."""
    files: dict[str, Folder] = {}
    for folder in folders:
        vocabulary = {_FAST} & folder.files or folder.files.intersection(_VOCABULARIES)
        if vocabulary:
            files = {}
        if folder.json(_SETTINGS[0]).get("chat_template"):
            files.pop(_TEMPLATE, None)
        files |= dict.fromkeys(vocabulary | folder.files & {*_SETTINGS, _TEMPLATE}, folder)
    if not any(map(has_vocabulary, folders)):
        return None
    tokenizer = _load(config, {name: folder.fetch(name) for name, folder in files.items()})
    tokenizer.model_max_length = sys.maxsize  # the model's context is the limit that counts
    for folder in reversed(folders):
        tokenizer.chat_template = tokenizer.chat_template or _template(folder)
    return tokenizer


def _load(config: Any, files: dict[str, Path]) -> Any:
    from transformers import AutoTokenizer

    with TemporaryDirectory() as joined:
        try:
            for name, path in files.items():
                Path(joined, name).write_bytes(path.read_bytes().removeprefix(codecs.BOM_UTF8))
            return AutoTokenizer.from_pretrained(joined, config=config, trust_remote_code=False)
        except Exception as error:  # the tokenizers library raises plain Exceptions
            places = " and ".join(dict.fromkeys(str(path.parent) for path in files.values()))
            raise InputError(
                f"Cannot load the tokenizer in {places} ({summary(error)}). Save it again with "
                f"save_pretrained, or remove {', '.join(sorted(files))} to work on ids."
            ) from error


def _template(folder: Folder) -> Any:
    if _TEMPLATE in folder.files:
        return folder.fetch(_TEMPLATE).read_text("utf-8-sig")
    settings = folder.json(_PROCESSOR_TEMPLATE) | folder.json(_SETTINGS[0])
    template = settings.get("chat_template")
    return template if isinstance(template, str) else None


def stop_tokens(model: Any, rows: int, tokenizer: Any, folders: Iterable[Folder]) -> list[int]:
    holders = (getattr(model, "generation_config", None), model.config.get_text_config(), tokenizer)
    found = [getattr(holder, "eos_token_id", None) for holder in holders]
    found += [folder.json(GENERATION_FILE).get("eos_token_id") for folder in folders]
    tokens = [token for one in found for token in (one if isinstance(one, list) else [one])]
    if wrong := [token for token in tokens if not isinstance(token, int | None)]:
        raise InputError(f"The eos_token_id {wrong[0]!r} is no token's id. Mend {GENERATION_FILE}.")
    return sorted({token for token in tokens if token is not None and 0 <= token < rows})
