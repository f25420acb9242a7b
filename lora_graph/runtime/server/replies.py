"""What clients get back, in OpenAI's shapes."""

import time
import uuid
from collections import Counter
from typing import Any

from lora_graph.runtime.engine.request import Completion
from lora_graph.runtime.engine.sampling import Logprob
from lora_graph.runtime.text.tokenizer import Tokenizer

Json = dict[str, Any]


class CompletionReply:
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, model_name: str, export_id: str, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._offsets: Counter[int] = Counter()  # of each choice's next token, in its text
        self._head = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model_name,
            "system_fingerprint": export_id,
        }

    def whole(self, completions: list[Completion], usage: Json) -> Json:
        choices = [
            self._choice(index, completion, self._content(completion.text, streamed=False))
            for index, completion in enumerate(completions)
        ]
        return self._head | {"object": self.whole_object, "choices": choices, "usage": usage}

    def opening(self, count: int) -> list[Json]:
        """The chunks that come before any text."""
        return []

    def chunk(self, index: int, piece: Completion) -> Json:
        return self._chunk([self._choice(index, piece, self._content(piece.text, streamed=True))])

    def usage_chunk(self, usage: Json) -> Json:
        return self._chunk([]) | {"usage": usage}

    def _chunk(self, choices: list[Json]) -> Json:
        return self._head | {"object": self.chunk_object, "choices": choices}

    def _choice(self, index: int, piece: Completion, content: Json) -> Json:
        logprobs = self._logprobs(index, piece.logprobs) if piece.logprobs else None
        return {
            "index": index,
            **content,
            "logprobs": logprobs,
            "finish_reason": piece.finish_reason,
        }

    def _content(self, text: str, streamed: bool) -> Json:
        return {"text": text}

    def _logprobs(self, index: int, logprobs: list[Logprob]) -> Json:
        text_of = self._tokenizer.token_text
        tokens, offsets = [text_of(entry.token) for entry in logprobs], []
        for token in tokens:
            offsets.append(self._offsets[index])
            self._offsets[index] += len(token)
        tops: list[Json] = [{} for _ in logprobs]
        for top, entry in zip(tops, logprobs, strict=True):
            for token_id, logprob in (entry.top | {entry.token: entry.logprob}).items():
                top.setdefault(text_of(token_id), logprob)  # Parts of characters read alike.
        return {
            "tokens": tokens,
            "token_logprobs": [entry.logprob for entry in logprobs],
            "top_logprobs": tops,
            "text_offset": offsets,
        }


class ChatReply(CompletionReply):
    id_prefix = "chatcmpl"
    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"

    def opening(self, count: int) -> list[Json]:
        delta = {"delta": {"role": "assistant", "content": ""}}
        return [self._chunk([self._choice(index, Completion(), delta)]) for index in range(count)]

    def _content(self, text: str, streamed: bool) -> Json:
        if streamed:
            return {"delta": {"content": text}}
        return {"message": {"role": "assistant", "content": text}}

    def _logprobs(self, index: int, logprobs: list[Logprob]) -> Json:
        content = [
            self._entry(entry.token, entry.logprob)
            | {"top_logprobs": [self._entry(*pair) for pair in entry.top.items()]}
            for entry in logprobs
        ]
        return {"content": content}

    def _entry(self, token: int, logprob: float) -> Json:
        text = self._tokenizer.token_text(token)
        whole = "\ufffd" not in text
        return {"token": text, "logprob": logprob, "bytes": list(text.encode()) if whole else None}
