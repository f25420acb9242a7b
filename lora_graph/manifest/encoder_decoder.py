"""How the decoder of an encoder-decoder starts its answer, and how it hears speech."""

from lora_graph.manifest.schema import Schema

# Whisper's spectrogram: a frame of FRAME samples after every HOP.
SAMPLE_RATE, FRAME, HOP = 16_000, 400, 160


class Speech(Schema):
    """The tokens that steer a transcript. Those after `no_timestamps` are times."""

    no_timestamps: int
    previous: int | None = None  # opens a prompt
    languages: dict[str, int] = {}  # by code, such as "en"; empty if the model knows only one
    tasks: dict[str, int] = {}
    language: str | None = None  # if None, it is detected
    task: str = "transcribe"
    latest_first_time: int | None = None  # counted in time tokens


class EncoderDecoder(Schema):
    """Present when the bundle has an `encode` entry point."""

    start: int  # the decoder's first token, which is no part of the answer
    speech: Speech | None = None
