"""Builds a response's output items from an answer's pieces, and the events that tell of them."""

import itertools
import time

from lora_graph.runtime.engine.request import Completion
from lora_graph.runtime.engine.sampling import Logprob
from lora_graph.runtime.server.endpoints.generation import Generation
from lora_graph.runtime.server.endpoints.logprobs import as_entries
from lora_graph.runtime.server.errors import ApiError
from lora_graph.runtime.server.wire import Json
from lora_graph.runtime.text.tokenizer import Tokenizer

# For each type of item: its id's prefix, and the name of its events.
_ITEMS = {
    "reasoning": ("rs", "reasoning_text"),
    "message": ("msg", "output_text"),
    "function_call": ("fc", "function_call_arguments"),
}


class ResponseEvents:
    """Events are written after they are made, so nothing that one holds is changed later."""

    def __init__(self, call_id: str, parameters: Json, tokenizer: Tokenizer) -> None:
        self.response: Json = {
            "id": f"resp_{call_id}",
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "store": False,
            "output": [],
            **parameters,
        }
        self._call_id, self._tokenizer, self._numbers = call_id, tokenizer, itertools.count()
        self._events: list[Json] = []
        self._output: list[Json] = []  # the items that are done
        self._item: Json = {}  # the one that is open, as it was added
        self._text, self._logprobs = list[str](), list[Logprob]()
        self._unplaced: list[Logprob] = []
        self._reasoning_tokens, self._cut_short = 0, False

    def opening(self) -> list[Json]:
        self._emit("created", response=self.response)
        self._emit("in_progress", response=self.response)
        return self._take_events()

    def take(self, piece: Completion) -> list[Json]:
        for tool_call in piece.tool_calls:
            if not tool_call.id:  # the rest of the call that is open
                self._grow("function_call", tool_call.arguments)
        if piece.reasoning:
            self._reasoning_tokens += 0 if piece.text or piece.tool_calls else len(piece.tokens)
            self._grow("reasoning", piece.reasoning)
        # A token that holds part of a character has no text yet, but it has its logprob.
        unplaced, self._unplaced = self._unplaced + piece.logprobs, []
        if piece.text or (unplaced and self._item.get("type") == "message"):
            self._grow("message", piece.text, unplaced)
        elif not (piece.reasoning or piece.tool_calls):
            self._unplaced = unplaced
        for tool_call in piece.tool_calls:
            if tool_call.id:
                self._open("function_call", call_id=tool_call.id, name=tool_call.name, arguments="")
                self._grow("function_call", tool_call.arguments)
        self._cut_short = piece.finish_reason == "length"
        return self._take_events()

    def closing(self, generation: Generation) -> list[Json]:
        if not self._item:
            self._grow("message", "")
        self._close(status := "incomplete" if self._cut_short else "completed")
        cached = {"cached_tokens": generation.cached_tokens, "cache_write_tokens": 0}
        self.response = self.response | {
            "status": status,
            "incomplete_details": {"reason": "max_output_tokens"} if self._cut_short else None,
            "output": self._output,
            "usage": {
                "input_tokens": generation.prompt_tokens,
                "input_tokens_details": cached,
                "output_tokens": generation.new_tokens,
                "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
                "total_tokens": generation.prompt_tokens + generation.new_tokens,
            },
        }
        self._emit(status, response=self.response)
        return self._take_events()

    def failed(self, error: ApiError) -> Json:
        cause = {"code": "server_error", "message": error.error["message"]}
        self._emit("failed", response=self.response | {"status": "failed", "error": cause})
        return self._take_events()[-1]

    def _grow(self, kind: str, text: str, logprobs: list[Logprob] | None = None) -> None:
        if self._item.get("type") != kind:
            own: Json = {"role": "assistant"} if kind == "message" else {"summary": []}
            self._open(kind, **own, content=[])
            self._emit("content_part.added", **self._place(), part=self._part(""))
        self._text.append(text)
        self._logprobs += logprobs or []
        scores = self._scores(logprobs or [])
        self._emit(f"{_ITEMS[kind][1]}.delta", **self._place(), delta=text, **scores)

    def _open(self, kind: str, **fields: object) -> None:
        self._close("completed")
        name = f"{_ITEMS[kind][0]}_{self._call_id}{len(self._output):02x}"
        self._item = {"id": name, "type": kind, "status": "in_progress", **fields}
        self._emit("output_item.added", output_index=len(self._output), item=self._item)

    def _close(self, status: str) -> None:
        if not self._item:
            return
        events, text = _ITEMS[self._item["type"]][1], "".join(self._text)
        item, scores = self._item | {"status": status}, self._scores(self._logprobs)
        if "content" in item:
            item["content"] = [part := self._part(text) | scores]
            self._emit(f"{events}.done", **self._place(), text=text, **scores)
            self._emit("content_part.done", **self._place(), part=part)
        else:
            item["arguments"] = text
            self._emit(f"{events}.done", **self._place(), name=item["name"], arguments=text)
        self._emit("output_item.done", output_index=len(self._output), item=item)
        self._output.append(item)
        self._item, self._text, self._logprobs = {}, [], []

    def _part(self, text: str) -> Json:
        notes: Json = {"annotations": []} if self._item["type"] == "message" else {}
        return {"type": _ITEMS[self._item["type"]][1], "text": text, **notes}

    def _scores(self, logprobs: list[Logprob]) -> Json:
        is_message = self._item["type"] == "message"
        return {"logprobs": as_entries(self._tokenizer, logprobs)} if is_message else {}

    def _place(self) -> Json:
        place = {"item_id": self._item["id"], "output_index": len(self._output)}
        return place | ({"content_index": 0} if "content" in self._item else {})

    def _emit(self, kind: str, **fields: object) -> None:
        number = next(self._numbers)
        self._events.append({"type": f"response.{kind}", "sequence_number": number, **fields})

    def _take_events(self) -> list[Json]:
        events, self._events = self._events, []
        return events
