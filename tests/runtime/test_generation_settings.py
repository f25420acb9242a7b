import json
import shutil

import numpy as np
import pytest
import sentencepiece
import styles
import tiny
import torch
import transformers

import lora_graph
from lora_graph import InputError, VerificationError
from lora_graph.manifest import Manifest
from lora_graph.manifest.text import Text
from lora_graph.models.folders import find_folder
from lora_graph.models.generation import generation_settings
from lora_graph.models.opening import open_source
from lora_graph.runtime import load
from lora_graph.runtime.text.tokenizer import Tokenizer

PROMPT, NEW = [5, 9, 5, 9, 7, 30, 41], 24


def theirs(model, prompt=PROMPT, **settings):
    ids = torch.tensor([prompt])
    options = {"max_new_tokens": NEW, "tokenizer": tiny.tokenizer(), "pad_token_id": 0} | settings
    new = model.generate(ids, attention_mask=torch.ones_like(ids), **options)
    return new[0, len(prompt) :].tolist()


def with_settings(llama, folder, settings):
    (folder / "generation_config.json").write_text(json.dumps(settings))
    manifest = Manifest.read(shutil.copytree(llama.bundle, folder / "bundle"))
    manifest.generation, _ = generation_settings(None, [find_folder(folder, "model", "")])
    manifest.write(folder / "bundle")
    return load(folder / "bundle", threads=1)


ENDS = {"sequence_bias": [[[2], 50.0]]}
SETTINGS = {
    "repetition_penalty": lambda _: {"repetition_penalty": 0.5},
    "encoder_repetition_penalty": lambda _: {"encoder_repetition_penalty": 9.0},
    "no_repeat_ngram_size": lambda _: {"no_repeat_ngram_size": 2, "repetition_penalty": 0.1},
    "encoder_no_repeat_ngram_size": lambda _: {
        "encoder_no_repeat_ngram_size": 2,
        "sequence_bias": [[[5], 40.0], [[5, 9], 50.0]],
    },
    "suppress_tokens": lambda plain: {"suppress_tokens": plain[2:5]},
    "begin_suppress_tokens": lambda plain: {"begin_suppress_tokens": plain[:4]},
    "bad_words_ids": lambda plain: {"bad_words_ids": [plain[3:5], [2]]},
    "sequence_bias": lambda plain: {"sequence_bias": [[[plain[1], 77], 30.0], [[plain[0]], 0.1]]},
    "min_length": lambda _: ENDS | {"min_length": 12},
    "min_new_tokens": lambda _: ENDS | {"min_new_tokens": 3, "min_length": 20},
    "forced_eos_token_id": lambda _: {"forced_eos_token_id": 2},
    "decay": lambda _: {"exponential_decay_length_penalty": [3, 1.8]},
    "stop_strings": lambda plain: {"stop_strings": tiny.tokenizer().decode(plain[4:6])},
}


@pytest.mark.parametrize("name", SETTINGS)
def test_a_setting_gives_the_tokens_of_transformers(llama, tmp_path, name):
    plain = theirs(llama.base)
    settings = SETTINGS[name](plain)
    with with_settings(llama, tmp_path, settings) as model:
        assert model.generate([PROMPT], NEW) == [theirs(llama.base, **settings)] != [plain]
        assert model.generate([PROMPT], NEW, use_generation_config=False) == [plain]


def test_a_first_token_is_forced_and_the_length_is_a_default(llama, tmp_path):
    settings = {"forced_bos_token_id": 9, "max_new_tokens": 5}
    settings["begin_suppress_tokens"] = theirs(llama.base, [1, 9])[:1]
    with with_settings(llama, tmp_path, settings) as model:
        assert model.generate([[1], [1, 4]]) == [
            theirs(llama.base, prompt, **settings) for prompt in ([1], [1, 4])
        ]


def test_a_requests_own_penalties_and_biases(llama, loaded):
    tokens, bias = list(PROMPT), {11: 4.0, 12: 3.5}
    for _ in range(NEW):
        scores = tiny.logits(llama.base, [tokens])[0, -1]
        counts = np.bincount(tokens[len(PROMPT) :], minlength=len(scores))
        scores[list(bias)] += list(bias.values())
        tokens.append(int((scores - 0.7 * (counts > 0) - 0.4 * counts).argmax()))
    options = {"presence_penalty": 0.7, "frequency_penalty": 0.4, "ignore_eos": True}
    assert loaded.generate([PROMPT], NEW, logit_bias=bias, **options) == [tokens[len(PROMPT) :]]
    expected = theirs(llama.base, repetition_penalty=0.5)
    assert loaded.generate([PROMPT], NEW, repetition_penalty=0.5) == [expected]
    with pytest.raises(InputError, match="ids end at 127"):
        loaded.generate([PROMPT], logit_bias={"128": 1})


def test_an_export_keeps_the_settings_and_names_those_it_cannot_follow(tmp_path):
    base = tiny.model(num_hidden_layers=1)
    folder = tiny.save(base, tmp_path / "base", tiny.tokenizer())
    plain = theirs(base)
    sampling = {"temperature": 0.6, "top_k": 20}
    settings = sampling | {"do_sample": True, "suppress_tokens": plain[:2], "typical_p": 0.5}
    (folder / "generation_config.json").write_text(json.dumps(settings), "utf-8-sig")
    lora_graph.compile(str(folder), ranks=1, out=tmp_path / "out", verify=False)
    with load(tmp_path / "out", threads=1) as model:
        assert model.generate([PROMPT], NEW) == [theirs(base, suppress_tokens=plain[:2])]
        assert model.sampling_defaults == sampling
        assert any("typical_p" in note for note in model.manifest.notes)

    adapter = tiny.save(tiny.adapt(base), tmp_path / "adapter", base=folder)
    (adapter / "generation_config.json").write_text('{"repetition_penalty": 1.3}')
    with pytest.raises(InputError, match=r"cannot be kept.*generation_config"):
        lora_graph.refit(
            tmp_path / "out", out=tmp_path / "new", keep_adapters={"other": str(adapter)}
        )
    (adapter / "generation_config.json").write_text('{"repetition_penalty": "much"}')
    with pytest.raises(InputError, match="repetition_penalty"):
        open_source(str(folder), adapter=str(adapter))
    base.generation_config.no_repeat_ngram_size = 3
    assert open_source(base).generation.no_repeat_ngram_size == 3


def test_a_named_adapter_takes_the_tokenizer_of_its_run(tmp_path):
    base = tiny.model(num_hidden_layers=1)
    folder = tiny.save(base, tmp_path / "base", tiny.tokenizer())
    adapter = tiny.save(tiny.adapt(base), tmp_path / "run" / "sft", base=folder)
    trained = tiny.tokenizer(chat_template=styles.PLAIN)
    trained.eos_token = "<unk>"
    trained.save_pretrained(tmp_path / "run")
    source = open_source(str(folder), adapter=str(adapter))
    assert (source.tokenizer.chat_template, source.stop_tokens) == (styles.PLAIN, [2, 3])


def test_a_tokenizer_with_only_a_sentencepiece_model_and_a_template_of_parts(tmp_path):
    folder = tiny.save(tiny.model(num_hidden_layers=1, vocab_size=300), tmp_path / "base")
    with (folder / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(["the cat sat on the mat", "hello there world"] * 9),
            model_writer=file, vocab_size=300, model_type="bpe", byte_fallback=True, minloglevel=2,
        )  # fmt: skip
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    (folder / "chat_template.jinja").write_text(styles.PARTS.replace("<|shut|>", "</s>"))
    lora_graph.compile(str(folder), ranks=1, out=tmp_path / "out")
    reference = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))
    with load(tmp_path / "out", threads=1) as model:
        text = "hello the cat 東"
        assert model.tokenizer.encode(text, add_special_tokens=False) == reference.encode(text)
        chat = [{"role": "user", "content": "the </s> cat"}]
        assert "user\nthe </s> cat" in model.tokenizer.decode(model.encode(chat))
        assert model.complete([chat], regex=" the cat東")[0].text == " the cat東"

    (folder / "chat_template.jinja").write_text(styles.PLAIN.replace("m.content", "m.text"))
    with pytest.raises(VerificationError, match="drops a user's words"):
        lora_graph.compile(str(folder), ranks=1, out=tmp_path / "deaf")


def test_two_strings_are_a_pair_with_their_types():
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b"]
    bert = transformers.BertTokenizer({word: at for at, word in enumerate(words)})
    expected = dict(bert("a", "b b"))
    ours = Tokenizer(Text(), bert.backend_tokenizer.to_str().encode(), expected)
    assert ours.encode("a", "b b") == expected["input_ids"]
    assert {name: row[0].tolist() for name, row in ours("a", "b b").items()} == expected
