"""Speech to text, a window at a time. Each window is one request to the engine.

Past one window, the model writes times around its sentences, and the next window starts where the
last whole sentence ended.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from lora_graph.errors import InputError, LoraGraphError
from lora_graph.manifest.encoder_decoder import HOP, SAMPLE_RATE, Speech
from lora_graph.manifest.text import GenerationSettings
from lora_graph.runtime.cache.memory import Memory
from lora_graph.runtime.engine.engine import Engine
from lora_graph.runtime.engine.options import Options
from lora_graph.runtime.engine.processors import Shaping
from lora_graph.runtime.engine.request import Request
from lora_graph.runtime.engine.sampling import Vocabulary
from lora_graph.runtime.execute.factors import Adapter
from lora_graph.runtime.tasks.audio import check_samples, spectrogram
from lora_graph.runtime.text.tokenizer import Tokenizer

_TICK = 2  # frames from one time token to the next
_MOST_HEARINGS = 30  # of the audio, which a model that is lost would go through a tick at a time
_FRAME_RATE = SAMPLE_RATE / HOP


class Segment(NamedTuple):
    start: float  # in seconds
    end: float
    text: str
    tokens: list[int]  # with its times, if the model wrote any


class Transcription:
    """Call `poll` before each turn of the engine, until it is `done`."""

    def __init__(
        self,
        engine: Engine,
        tokenizer: Tokenizer,
        samples: ArrayLike,
        adapter: Adapter | None,
        language: str | None = None,
        task: str | None = None,
        prompt: str | None = None,
        timestamps: bool = False,
        temperature: float = 0.0,
    ) -> None:
        """`prompt` is text that came before, or that spells the audio's rare words."""
        manifest = engine.runner.manifest
        assert manifest.speech and manifest.encoder_decoder
        self._engine, self._tokenizer, self._adapter = engine, tokenizer, adapter
        self._speech, self._start = manifest.speech, manifest.encoder_decoder.start
        self._stops, self._samples = engine.runner.decoder.stop_tokens, check_samples(samples)
        self._bins, self._width = map(int, manifest.entries["encode"].inputs[0].shape[1:])
        self._settings = manifest.generation or GenerationSettings()
        self._options = Options.checked(temperature=temperature)
        self.language, self._task = _settled(self._speech, language, task)
        self._before = self._prompt(prompt)
        self._timed = timestamps or len(self._samples) // HOP > self._width
        self.duration = len(self._samples) / SAMPLE_RATE
        self.segments: list[Segment] = []
        self.input_tokens = self.output_tokens = 0  # the encoder's positions, and the decoder's
        self.done = False
        self.error: LoraGraphError | None = None
        self._request: Request | None = None
        self._requests = self._windows()
        engine.check_fit(Request([self._start], Options(), engine.context))

    @property
    def tokens(self) -> list[int]:
        return [token for segment in self.segments for token in segment.tokens]

    @property
    def text(self) -> str:
        return self._words(self.tokens).strip()

    def poll(self) -> None:
        if self.done or (self._request and not self._request.finish_reason):
            return
        self.error = self._request.error if self._request else None
        self._request = None if self.error else next(self._requests, None)
        if self._request:
            self._engine.add(self._request)
        else:
            self.cancel()

    def cancel(self) -> None:
        if self._request:
            self._request.finish("cancelled")
        self.done, self._request, self._requests = True, None, iter(())

    def _windows(self) -> Iterator[Request]:
        """Each is finished when this goes on."""
        speech, width, seek, count = self._speech, self._width, 0, 0
        features = spectrogram(self._samples, self._bins, width)
        while seek < max(len(self._samples) // HOP, 1):
            part = features[:, seek : seek + width]
            memory = Memory(np.pad(part, [(0, 0), (0, width - part.shape[1])]))
            if speech.languages and self.language is None:
                yield (request := self._detection(memory))
                self.language = {v: k for k, v in speech.languages.items()}[request.tokens[-1]]
            yield (request := self._window(memory))
            tokens = request.tokens[request.prompt_length :]
            self.input_tokens += width // _TICK
            self.output_tokens += len(tokens)
            frames = self._read(tokens[: -1 if tokens[-1] in self._stops else None], seek, width)
            count += 1
            creeps = frames < 1 or count * width > _MOST_HEARINGS * features.shape[1]
            seek += width if creeps else frames

    def _detection(self, memory: Memory) -> Request:
        def languages(_: list[int], scores: np.ndarray, ids: range) -> None:
            known = list(self._speech.languages.values())
            scores[~np.isin(np.arange(ids.start, ids.stop), known)] = -np.inf

        return Request(
            [self._start],
            Options(),
            2,
            adapter=self._adapter,
            processors=[languages],
            memory=memory,
        )

    def _window(self, memory: Memory) -> Request:
        speech = self._speech
        steering = speech.languages.get(self.language or ""), speech.tasks.get(self._task)
        tokens = [*self._before, self._start, *(token for token in steering if token is not None)]
        tokens += [] if self._timed else [speech.no_timestamps]
        longest, stops = self._engine.context, self._stops
        request = (_Timed if self._timed else Request)(
            tokens, self._options, longest, stop_tokens=stops, adapter=self._adapter, memory=memory
        )
        request.processors = [Shaping(self._settings, self._options, tokens, longest, stops)]
        if isinstance(request, _Timed):
            request.zero = speech.no_timestamps + 1
            request.processors = [*request.processors, _Times(speech, len(tokens), min(stops))]
        return request

    def _read(self, tokens: list[int], seek: int, width: int) -> int:
        """Keep a window's whole sentences. Returns how many of its frames they cover."""
        zero = self._speech.no_timestamps + 1
        is_time = [token >= zero for token in tokens]
        cuts = [at for at in range(1, len(tokens)) if is_time[at - 1] and is_time[at]]

        def keep(own: list[int], start: int, end: int) -> None:
            times = (min((seek + frame) / _FRAME_RATE, self.duration) for frame in (start, end))
            self.segments.append(Segment(next(times), next(times), self._words(own), own))

        if not cuts:
            last = max([zero, *tokens]) - zero
            keep(tokens, 0, last * _TICK or width)
            return width
        whole = is_time[-2:] == [False, True]  # Nothing is said after its last sentence.
        for first, stop in pairwise([0, *cuts, *[len(tokens)] * whole]):
            start, end = (max(tokens[at] - zero, 0) * _TICK for at in (first, stop - 1))
            keep(tokens[first:stop], start, end)
        return width if whole else end

    def _words(self, tokens: list[int]) -> str:
        return self._tokenizer.decode([token for token in tokens if token < min(self._stops)])

    def _prompt(self, text: str | None) -> list[int]:
        """Its end, in at most half of the context."""
        if text is not None and not isinstance(text, str):
            raise InputError("The prompt of a transcript must be a string.")
        if not (text := (text or "").strip()):
            return []
        if self._speech.previous is None:
            raise InputError("This model takes no prompt. Leave it out.")
        room = self._engine.context // 2 - 1
        ids = self._tokenizer.encode(" " + text[-64 * room :], add_special_tokens=False)
        return [self._speech.previous, *[x for x in ids if x < min(self._stops)][-room:]]


def _settled(speech: Speech, language: str | None, task: str | None) -> tuple[str | None, str]:
    """A model with no tokens for languages knows only English."""
    languages, tasks = list(speech.languages) or ["en"], list(speech.tasks) or ["transcribe"]
    language = language or speech.language or (None if speech.languages else "en")
    for name, given, known in (("language", language, languages), ("task", task, tasks)):
        if given is not None and given not in known:
            raise InputError(f"The model has no {name} {given!r:.40}. Use {', '.join(known)}.")
    return language, task or speech.task


@dataclass
class _Times:
    """A processor. Times come in pairs, but for the first and the last, and never fall."""

    speech: Speech
    prompt_length: int
    first_special: int

    def __call__(self, tokens: list[int], scores: np.ndarray, ids: range) -> None:
        def forbid(first: int, stop: int) -> None:
            scores[max(first - ids.start, 0) : max(stop - ids.start, 0)] = -np.inf

        written, zero = tokens[self.prompt_length :], self.speech.no_timestamps + 1
        if not written:
            forbid(0, zero)
            if (latest := self.speech.latest_first_time) is not None:
                forbid(zero + latest + 1, ids.stop)
            return
        is_time = [token >= zero for token in written[-2:]]
        closes = is_time == [False, True]
        forbid(zero - 1, max(zero, ids.stop if all(is_time) else max(written) + (not closes)))
        forbid(0, self.first_special * closes)


class _Timed(Request):
    zero: int  # the first time token

    def choose(self, logits: np.ndarray, vocabulary: Vocabulary) -> int | None:
        """A time comes next if all times together are likelier than any one other token.

        No processor can say that, since it sees only one rank's scores.
        """
        logits, own = vocabulary.columns(logits).copy(), vocabulary.own
        self.process([], scores := logits.copy(), own)
        words, times = np.split(scores, [max(self.zero - own.start, 0)])
        best = np.array([words.max(initial=-np.inf), np.logaddexp.reduce(times)], np.float32)
        word, time = vocabulary.transport.gather(best).T
        if np.logaddexp.reduce(time) > word.max():
            logits[: len(words)] = -np.inf
        return super().choose(logits, vocabulary)
