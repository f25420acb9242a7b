import numpy as np
import pytest
import tiny
import tokenizers
from tokenizers import decoders, models

from lora_graph import InputError
from lora_graph.manifest.text import Text
from lora_graph.runtime.text.stream import TextStream
from lora_graph.runtime.text.template import ChatTemplate
from lora_graph.runtime.text.tokenizer import Tokenizer

CHAT = [{"role": "user", "content": "a <b> & {{ 7 * 7 }} é"}, {"role": "assistant", "content": "c"}]
WORDS = ["▁the", "▁cat", "s", "▁"]


@pytest.fixture(scope="module")
def pieces(tmp_path_factory):
    """A tokenizer in SentencePiece's style: ids 0 to 255 are bytes, and a word owns its space."""
    tokens = [*(f"<0x{byte:02X}>" for byte in range(256)), *WORDS]
    backend = tokenizers.Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, []))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    folder = tmp_path_factory.mktemp("pieces")
    backend.save(str(folder / "tokenizer.json"))
    return Tokenizer(Text(), (folder / "tokenizer.json").read_bytes())


def streamed(tokenizer, tokens, context=(), stop=()):
    stream, texts = TextStream(tokenizer, context, stop), []
    for token in tokens:
        if not stream.stopped:
            texts.append(stream.push(token).text)
    return [*texts, stream.flush().text]


def test_a_stream_holds_back_half_a_character(pieces):
    assert streamed(pieces, [256, *"🐈".encode(), 257]) == ["the", "", "", "", "🐈", " cat", ""]
    assert streamed(pieces, [256, 0xF0]) == ["the", "", "\ufffd"]


def test_a_continuation_keeps_its_leading_space(pieces):
    assert streamed(pieces, [257], context=[256]) == [" cat", ""]
    assert pieces.token_text(257) == " cat"


def test_a_stream_equals_the_whole_text_cut_at_the_first_stop(pieces):
    random = np.random.default_rng(0)
    units = [[256], [257], [258], [259], [*"é".encode()], [*"🐈".encode()]]
    for _ in range(300):
        tokens = [token for unit in random.integers(6, size=12) for token in units[unit]]
        stop = str(random.choice(["cats the", "t t", "sé", "ss", "🐈🐈"]))
        assert (
            "".join(streamed(pieces, tokens, stop=[stop])) == pieces.decode(tokens).split(stop)[0]
        )


def test_chat_ids_equal_those_of_transformers(loaded):
    expected = tiny.tokenizer().apply_chat_template(CHAT, add_generation_prompt=True)
    assert loaded.tokenizer.encode_chat(CHAT) == expected["input_ids"]


def test_templates_have_the_dialect_of_transformers():
    template = """
        {% for message in messages %}
            {% if loop.index > 5 %}{% break %}{% endif %}
            {% generation %}{{ message | tojson(indent=1) }}{% endgeneration %}
        {% endfor %}
        {{ eos_token }} {{ strftime_now("%%") }} {{ tools is none }} {{ add_generation_prompt }}
    """
    ours = ChatTemplate(Text(chat_template=template, special_tokens={"eos_token": "</s>"}))
    theirs = tiny.tokenizer(chat_template=template)
    expected = theirs.apply_chat_template(CHAT, add_generation_prompt=True, tokenize=False)
    assert ours.render(CHAT) == expected


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (None, "no chat template"),
        ("{% if %}", "cannot be read"),
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.pop() }}", "unsafe"),
    ],
)
def test_a_template_that_fails_or_leaves_the_sandbox_is_refused(template, cause):
    with pytest.raises(InputError, match=cause):
        ChatTemplate(Text(chat_template=template)).render(CHAT)


def test_an_answer_after_characters_in_bytes_is_its_decoded_ids(pieces):
    for answer in ([257], [*"京".encode(), 257], [*"é🐈".encode()]):
        prompt = [256, *"東京都".encode()]
        text = "".join(streamed(pieces, answer, context=prompt))
        assert pieces.decode(prompt) + text == pieces.decode(prompt + answer)
    assert (pieces.token_bytes(0xE6), pieces.token_bytes(257)) == (b"\xe6", b" cat")
    assert pieces.spell([256, *"東京".encode(), 257])[1] == [0, 3, 3, 3, 4, 4, 4, 5]
