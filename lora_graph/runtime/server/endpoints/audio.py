"""/v1/audio/transcriptions and /v1/audio/translations."""

import html
import math
import re
from collections.abc import Sequence
from typing import Literal

from pydantic import ConfigDict, Field

from lora_graph.runtime.server import limits
from lora_graph.runtime.server.call import Call
from lora_graph.runtime.server.endpoints.forms import parse_form
from lora_graph.runtime.server.endpoints.protocol import Ask
from lora_graph.runtime.server.errors import blaming
from lora_graph.runtime.server.site import Site
from lora_graph.runtime.server.wire import Json
from lora_graph.runtime.server.work import Heard, Transcribe
from lora_graph.runtime.tasks.audio import decode_pcm
from lora_graph.runtime.tasks.transcription import Segment, Transcription


class _AudioAsk(Ask):
    model_config = ConfigDict(strict=False)  # A form's values are all text.

    file: bytes
    language: str | None = None
    prompt: str | None = None
    temperature: float = Field(default=0, ge=0, le=2)
    response_format: Literal["json", "text", "verbose_json", "srt", "vtt"] = "json"
    timestamp_granularities: list[Literal["segment"]] = Field(default_factory=list)
    chunking_strategy: Literal["auto"] = "auto"
    stream: bool = False


async def transcribe(site: Site, call: Call) -> None:
    await _hear(site, call, "transcribe")


async def translate(site: Site, call: Call) -> None:
    await _hear(site, call, "translate")


async def _hear(site: Site, call: Call, task: str) -> None:
    site.require(site.model.manifest.speech, "hear speech")

    def read(body: bytes) -> tuple[_AudioAsk, Transcribe]:
        ask = _AudioAsk.checked(parse_form(call.request.headers.get("content-type", ""), body))
        adapter = site.adapter(call, ask.model)
        with blaming("file"):
            pcm = decode_pcm(ask.file, limits.AUDIO_SECONDS)
        options = ask.model_dump(include={"language", "prompt", "temperature"})
        options |= {"task": task, "timestamps": ask.response_format not in ("json", "text")}
        order = Transcribe(
            pcm=pcm.tobytes(), adapter=adapter.name if adapter else None, options=options
        )
        return ask.model_copy(update={"file": b""}), order

    ask, order = await call.understand(read)
    news: list[Heard] = []
    job = site.submit(call, order, news.append, 1, len(order.pcm) // 2 * limits.SAMPLE_SIZE)
    sent = ""
    async for _ in job.changes():
        if ask.stream and news and (text := news[-1].text) != sent:
            call.error_event = lambda error: ({"type": "error", "error": error.error}, "")
            await call.event({"type": "transcript.text.delta", "delta": text.removeprefix(sent)})
            sent = text
    result = news[-1].transcription
    call.notes |= {"audio_seconds": round(result.duration, 2), "new_tokens": result.output_tokens}
    site.metrics.generated_tokens.inc(result.output_tokens)
    if ask.stream:
        await call.event({"type": "transcript.text.done", "text": result.text})
        await call.end_events()
    elif ask.response_format == "json":
        await call.reply({"text": result.text, "usage": _usage(result)})
    elif ask.response_format == "verbose_json":
        await call.reply(_verbose(result, task))
    else:
        is_plain = ask.response_format == "text"
        text = result.text + "\n" if is_plain else _subtitles(result.segments, ask.response_format)
        await call.reply_text(text.encode(), "text/plain; charset=utf-8")


def _usage(result: Transcription) -> Json:
    return {"type": "duration", "seconds": math.ceil(result.duration)}


def _verbose(result: Transcription, task: str) -> Json:
    return {
        "task": task,
        "language": result.language,
        "duration": result.duration,
        "text": result.text,
        "segments": [{"id": index, **x._asdict()} for index, x in enumerate(result.segments)],
        "usage": _usage(result),
    }


def _subtitles(segments: Sequence[Segment], form: str) -> str:
    def clock(seconds: float) -> str:
        minutes, millis = divmod(round(seconds * 1000), 60_000)
        whole = f"{minutes // 60:02}:{minutes % 60:02}:{millis // 1000:02}"
        return f"{whole}{',' if form == 'srt' else '.'}{millis % 1000:03}"

    cues = ["WEBVTT\n\n"] if form == "vtt" else []
    for number, segment in enumerate(segments, 1):
        # A blank line would end the cue, and an arrow start another.
        words = " ".join(segment.text.split())
        words = html.escape(words, quote=False) if form == "vtt" else re.sub("-+>", "->", words)
        times = f"{clock(segment.start)} --> {clock(segment.end)}"
        cues.append(f"{number}\n" * (form == "srt") + f"{times}\n{words}\n\n")
    return "".join(cues)
