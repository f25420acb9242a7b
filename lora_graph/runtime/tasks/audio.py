"""From an audio file to samples, and from samples to Whisper's spectrogram."""

from collections.abc import Iterator
from functools import cache
from io import BytesIO

import numpy as np
from numpy.typing import ArrayLike

from lora_graph.errors import InputError
from lora_graph.manifest.encoder_decoder import FRAME, HOP, SAMPLE_RATE
from lora_graph.runtime.inputs import as_array

# FFmpeg also reads playlists, which would have it open the files or addresses that they name.
_FORMATS = {"format_whitelist": "wav,flac,mp3,ogg,aac,mov,matroska", "protocol_whitelist": "none"}
FULL_SCALE = np.float32(1 << 15)  # of a 16-bit sample
_BLOCK = 512  # frames that are transformed at once, which stay in the processor's cache
_RANGE = 8  # powers of ten under the loudest value, below which all is silence


def decode_audio(file: bytes, max_seconds: float | None = None) -> np.ndarray:
    """A file's first audio stream as 16 kHz mono samples, from -1 to 1."""
    return decode_pcm(file, max_seconds) / FULL_SCALE


def decode_pcm(file: bytes, max_seconds: float | None = None) -> np.ndarray:
    """The same, as 16-bit integers."""
    import av  # It takes a while, and only speech needs it.

    def pieces() -> Iterator[np.ndarray]:
        # In integers, as Whisper was trained: only then are the channels averaged.
        resampler = av.AudioResampler("s16", "mono", SAMPLE_RATE)
        with av.open(BytesIO(file), "r", container_options=_FORMATS) as container:
            for frame in container.decode(audio=0):
                yield from (piece.to_ndarray()[0] for piece in resampler.resample(frame))
        yield from (piece.to_ndarray()[0] for piece in resampler.resample(None))

    samples, count = [np.empty(0, np.int16)], 0
    try:
        for piece in pieces():
            samples.append(piece)
            if (count := count + len(piece)) > (max_seconds or np.inf) * SAMPLE_RATE:
                raise InputError(f"The audio is longer than {max_seconds:g} seconds. Split it.")
    except InputError:
        raise
    except (av.FFmpegError, IndexError, ValueError) as error:
        raise InputError(
            "The file holds no audio that can be read. Send WAV, FLAC, MP3, Ogg, M4A, MP4 or WebM."
        ) from error
    return np.concatenate(samples)


def check_samples(samples: ArrayLike) -> np.ndarray:
    array = as_array("The audio", samples)
    if array.ndim != 1 or array.dtype.kind != "f":
        raise InputError(
            f"The audio is {array.dtype} of shape {list(array.shape)}. Give one channel of float "
            "samples at 16 kHz, as `decode_audio` makes of a file's bytes."
        )
    if not array.size or not np.abs(array).max() < 1 << 32:
        raise InputError("The audio is empty, or holds values that are not from -1 to 1.")
    return array.astype(np.float32, copy=False)


def spectrogram(samples: np.ndarray, bins: int, least_frames: int) -> np.ndarray:
    """[bins, frames] of log-mel power. Silence fills short audio up to `least_frames`."""
    padded = np.pad(samples, (0, max(0, least_frames * HOP - len(samples))))
    frames = np.lib.stride_tricks.sliding_window_view(np.pad(padded, FRAME // 2, "reflect"), FRAME)
    frames, window = frames[::HOP][:-1], np.hanning(FRAME + 1)[:-1].astype(np.float32)
    power = np.zeros((bins, len(frames)), np.float32)
    for start in range(0, min(len(frames), (len(samples) + FRAME) // HOP + 1), _BLOCK):
        spectrum = np.square(np.abs(np.fft.rfft(frames[start : start + _BLOCK] * window)))
        for own, (first, weights) in zip(power, _mel_filters(bins), strict=True):
            # Not one product: numpy's threads would then spin on the cores that the encoder needs.
            own[start : start + _BLOCK] = spectrum[:, first : first + len(weights)] @ weights
    levels = np.log10(power.clip(min=1e-10))
    return (levels.clip(min=levels.max() - _RANGE) + 4) / 4


@cache
def _mel_filters(bins: int) -> list[tuple[int, np.ndarray]]:
    """Slaney's triangles of equal area, each as its first frequency's place and its weights.

    The scale is even up to 1 kHz, which is 15 mel, and then grows 6.4 times in each 27 mel.
    """
    mels = np.linspace(0, 15 + 27 * np.log(SAMPLE_RATE / 2000) / np.log(6.4), bins + 2)
    edges = np.where(mels < 15, mels * 200 / 3, 1000 * 6.4 ** ((mels - 15) / 27))
    hertz, filters = np.fft.rfftfreq(FRAME, 1 / SAMPLE_RATE), []
    for corners in np.lib.stride_tricks.sliding_window_view(edges, 3):
        weights = np.interp(hertz, corners, [0, 2 / (corners[2] - corners[0]), 0])
        filters.append((int((weights > 0).argmax()), weights[weights > 0].astype(np.float32)))
    return filters
