"""Whisper, against transformers' feature extractor and `generate`. Its window here is 0.56 s."""

import io
import wave
from types import SimpleNamespace

import av
import numpy as np
import openai
import pytest
import tiny
import transformers
from running import serving

import lora_graph
from lora_graph.errors import InputError
from lora_graph.runtime import load
from lora_graph.runtime.tasks.audio import decode_audio, spectrogram

BINS, FRAMES, END = 16, 56, 90
SETTINGS = {
    "is_multilingual": True,
    "lang_to_id": {"<|en|>": 92, "<|de|>": 93},
    "task_to_id": {"transcribe": 94, "translate": 95},
    "forced_decoder_ids": [[1, None], [2, 94]],
    "prev_sot_token_id": 96,
    "no_timestamps_token_id": 97,
    "max_initial_timestamp_index": 5,
    "return_timestamps": False,
    "suppress_tokens": [*range(0, END, 3), *range(91, 97)],
    "begin_suppress_tokens": [5, END],
    "max_length": 24,
}


def sound(count, seed=0):
    """Tones that change, and some noise, on the steps of 16-bit audio."""
    rng = np.random.default_rng(seed)
    pitches = np.repeat(rng.uniform(0.05, 2, count // 900 + 1), 900)[:count]
    samples = 0.3 * np.sin(pitches.cumsum()) + rng.normal(0, 0.01, count)
    return (samples * 32768).round().astype(np.float32) / 32768


def wav(samples, rate=16000, channels=1):
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((channels, 2, rate, 0, "NONE", ""))
        writer.writeframes((samples.repeat(channels) * 32768).astype("<i2").tobytes())
    return file.getvalue()


def features(samples, bins=BINS, frames=FRAMES):
    extractor = transformers.WhisperFeatureExtractor(feature_size=bins)
    length = max(len(samples), frames * 160)
    return extractor(samples, sampling_rate=16000, max_length=length, return_tensors="pt")


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whisper")
    sizes = {"decoder_layers": 2, "decoder_attention_heads": 8, "init_std": 0.15}
    sizes |= {"num_mel_bins": BINS, "max_source_positions": FRAMES // 2, "max_target_positions": 24}
    sizes |= {"encoder_ffn_dim": 128, "decoder_ffn_dim": 128, "decoder_start_token_id": 91}
    sizes |= dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"], END)
    base = tiny.model("whisper", transformers.AutoModelForSpeechSeq2Seq, **sizes)
    base.generation_config.update(allow_custom_entries=True, _from_model_config=False, **SETTINGS)
    tokenizer = tiny.tokenizer(chat_template=None)
    tokenizer.eos_token = tokenizer.convert_ids_to_tokens(END)
    tiny.save(base, folder / "base", tokenizer)
    adapted = tiny.adapt(base)
    tiny.save(adapted, folder / "adapter", base=folder / "base")
    lora_graph.compile(adapter=folder / "adapter", ranks=3, out=folder / "bundle")
    with load(folder / "bundle", threads=1) as model:
        yield SimpleNamespace(model=model, adapted=adapted, tokenizer=tokenizer)


@pytest.mark.parametrize(("count", "bins"), [(1, 80), (20_011, 80), (500_003, 128)])
def test_the_spectrogram_is_the_feature_extractor_s(count, bins):
    expected = features(sound(count), bins, 3000).input_features[0]
    np.testing.assert_allclose(spectrogram(sound(count), bins, 3000), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("count", "options"),
    [
        (FRAMES * 160, {}),
        (FRAMES * 160, {"language": "de", "task": "translate"}),
        (40_000, {}),
        (50_000, {"language": "en", "prompt": "ab"}),
    ],
)
def test_the_segments_are_transformers(whisper, count, options):
    samples, theirs = sound(count, count), dict(options)
    if prompt := theirs.pop("prompt", None):
        ids = whisper.tokenizer(f" {prompt}", return_tensors="pt").input_ids[0]
        theirs["prompt_ids"] = ids.new_tensor([96, *ids])
    timed = {"return_timestamps": count > FRAMES * 160, "return_segments": True}
    (expected,) = whisper.adapted.generate(**features(samples), **timed, **theirs)["segments"]
    result = whisper.model.transcript(samples, **options)
    words = [[token for token in x["tokens"].tolist() if token < END] for x in expected]
    assert [[token for token in x.tokens if token < END] for x in result.segments] == words
    ends = [min(float(x["end"]), result.duration) for x in expected]
    assert [x.end for x in result.segments] == pytest.approx(ends)
    assert (
        result.text
        == whisper.tokenizer.decode([token for own in words for token in own], True).strip()
        != ""
    )


@pytest.mark.parametrize(
    ("samples", "options", "message"),
    [
        (np.zeros((2, 100)), {}, "one channel of float"),
        (np.zeros(100, np.int16), {}, "one channel of float"),
        (np.zeros(0), {}, "empty"),
        (np.full(100, np.nan), {}, "not from -1 to 1"),
        (np.zeros(100), {"language": "fr"}, "no language 'fr'. Use de, en"),
        (np.zeros(100), {"task": "sing"}, "no task"),
    ],
)
def test_bad_input_is_refused(whisper, samples, options, message):
    with pytest.raises(InputError, match=message):
        whisper.model.transcribe(samples, **options)
    with pytest.raises(InputError, match="Call `transcribe`"):
        whisper.model.generate(["Hello"])


@pytest.mark.parametrize(
    ("form", "codec"),
    [("flac", "flac"), ("mp3", "mp3"), ("ogg", "libopus"), ("webm", "libopus"), ("mp4", "aac")],
)
def test_files_are_decoded_and_resampled(form, codec):
    tone = 0.5 * np.sin(2 * np.pi * 440 * np.arange(48000) / 48000)
    with av.open(io.BytesIO(wav(tone, 48000, 2))) as source:
        frames = list(source.decode(audio=0))
    with av.open(file := io.BytesIO(), "w", form) as container:
        stream = container.add_stream(codec, 48000)
        for frame in [*frames, None]:
            container.mux(stream.encode(frame))
    samples = decode_audio(file.getvalue())
    assert len(samples) == pytest.approx(16000, abs=1000)
    assert np.abs(np.fft.rfft(samples, 16000)).argmax() == 440
    assert samples[2000:-2000].std() == pytest.approx(tone.std(), rel=0.1)


def test_what_is_no_audio_or_too_long_is_refused(tmp_path):
    (tmp_path / "own.wav").write_bytes(file := wav(sound(32000)))
    playlist = f"ffconcat version 1.0\nfile '{tmp_path / 'own.wav'}'\n".encode()
    for content in (b"", b"Hello", file[:20], playlist):
        with pytest.raises(InputError, match="no audio"):
            decode_audio(content)
    with pytest.raises(InputError, match="longer than 1 seconds"):
        decode_audio(file, 1)


def test_mpi_ranks_serve_openai_s_client(whisper):
    samples = sound(40_000)
    expected, file = whisper.model.transcript(samples), ("sound.wav", wav(samples))
    with serving(whisper.model.bundle.path, "--model-name", "ear", ranks=3) as server:
        audio = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0).audio

        def create(**options):
            return audio.transcriptions.create(**{"model": "ear", "file": file} | options)

        for options, message in [
            ({"file": ("sound.wav", b"Hello")}, "no audio"),
            ({"language": "fr"}, "no language"),
            ({"timestamp_granularities": ["word"]}, "timestamp_granularities"),
        ]:
            with pytest.raises(openai.BadRequestError, match=message):
                create(**options)
        assert create(temperature=0).text == expected.text
        assert create(response_format="text") == expected.text + "\n"
        *deltas, whole = create(stream=True)
        assert "".join(event.delta for event in deltas) == whole.text == expected.text
        assert create(response_format="vtt").startswith("WEBVTT\n\n00:00:00.")
        verbose = create(response_format="verbose_json", timestamp_granularities=["segment"])
        assert (verbose.language, verbose.duration) == (expected.language, 2.5)
        assert [(x.start, x.end, x.text) for x in verbose.segments] == [
            segment[:3] for segment in expected.segments
        ]
        start = expected.segments[0].start
        assert create(response_format="srt").startswith(f"1\n00:00:00,{start * 1000:03.0f} --> ")
        translated = whisper.model.transcribe(samples, task="translate")
        assert audio.translations.create(model="ear", file=file).text == translated
