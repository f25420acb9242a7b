"""The user's file of prompts: one to a line, as plain text or as JSON."""

import io
from pathlib import Path
from typing import Any

from pydantic import BaseModel, TypeAdapter, ValidationError

from lora_graph.errors import InputError

MAX_BYTES = 16_000_000
MAX_PROMPTS = 1000
_MOST_TURNS = 32  # of a chat whose answers are read, since each brings all the turns before it

Prompt = str | list[dict[str, Any]]  # text, or a chat's messages


class _Text(BaseModel):
    prompt: str
    completion: Any = None


class _Chat(BaseModel):
    messages: list[dict[str, Any]]


_ENTRY = str | _Text | _Chat
_FORMS = 'a string, {"prompt": "..."} or {"messages": [...]}'


def read_prompts(path: Path, chat: bool = False) -> list[Prompt]:
    """With `chat`, each text is a user's turn."""
    entries = _entries(path)
    if not 0 < len(entries) <= MAX_PROMPTS:
        raise InputError(
            f"{path} holds {len(entries):,} prompts. Give it 1 to {MAX_PROMPTS:,}, one to a line."
        )
    return [_prompt(entry, chat) for entry in entries]


def read_answers(path: Path) -> list[tuple[Prompt, Any]]:
    """Each assistant's turn after the messages before it, and each completion after its prompt."""
    answers: list[tuple[Prompt, Any]] = []
    for entry in _entries(path):
        if isinstance(entry, _Text) and isinstance(entry.completion, str):
            answers.append((entry.prompt, entry.completion))
        for at, turn in enumerate(entry.messages[:_MOST_TURNS] if isinstance(entry, _Chat) else ()):
            if at and turn.get("role") == "assistant":
                answers.append((entry.messages[:at], turn))  # type: ignore[union-attr]
    if not answers:
        raise InputError(
            f'{path} holds no answer. Give a .jsonl or .json file of {{"messages": [...]}} with an '
            'assistant\'s turn, or of {"prompt": "...", "completion": "..."}.'
        )
    return answers


def _entries(path: Path) -> list[str | _Text | _Chat]:
    text = _read(path)
    lines = [(n, line.rstrip("\n")) for n, line in enumerate(io.StringIO(text, None), 1)]
    lines = [(number, line) for number, line in lines if line.strip()]
    if path.suffix.lower() == ".json":
        return _parse(TypeAdapter(list[_ENTRY]), text, f"{path} must be a list, each item")
    if path.suffix.lower() == ".jsonl":
        reader: TypeAdapter[Any] = TypeAdapter(_ENTRY)
        return [_parse(reader, line, f"Line {n} of {path} must be") for n, line in lines]
    return [line for _, line in lines]


def _read(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise InputError(f"{path} is larger than {MAX_BYTES:,} bytes. Keep fewer prompts.")
        text = data.decode("utf-8-sig")
    except OSError as error:
        raise InputError(
            f"Cannot read {path}: {error.strerror}. Name a file with one prompt to a line."
        ) from error
    except UnicodeDecodeError as error:
        raise InputError(
            f"{path} is not UTF-8 text (at byte {error.start}). Save it as UTF-8."
        ) from error
    if "\0" in text:  # UTF-16 of plain letters is valid UTF-8 too.
        raise InputError(f"{path} is not UTF-8 text: it holds zero bytes. Save it as UTF-8.")
    return text


def _parse(reader: TypeAdapter[Any], text: str, rule: str) -> Any:
    try:
        return reader.validate_json(text)
    except ValidationError as error:
        problem = error.errors()[0]
        detail = f" ({problem['msg']})" if problem["type"] == "json_invalid" else ""
        raise InputError(f"{rule} {_FORMS}{detail}.") from error


def _prompt(entry: str | _Text | _Chat, chat: bool) -> Prompt:
    if isinstance(entry, _Chat):
        # A line of a training set ends with the answer, which is for the models to give.
        answered = len(entry.messages) > 1 and entry.messages[-1].get("role") == "assistant"
        return entry.messages[:-1] if answered else entry.messages
    text = entry if isinstance(entry, str) else entry.prompt
    return [{"role": "user", "content": text}] if chat else text
