"""`lora-graph verify --prompts`, and the files that it reads."""

import json

import pytest
import tiny

import lora_graph
from lora_graph import InputError
from lora_graph.cli import main
from lora_graph.prompt_file import MAX_PROMPTS, read_prompts
from lora_graph.runtime import Model

PROMPTS = ["Hello there", "Why?"]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prompts")
    base = tiny.model(num_hidden_layers=1, vocab_size=136)
    adapted = tiny.adapt(base)
    tiny.save(base, folder / "base", tiny.tokenizer())
    tiny.save(adapted, folder / "adapter", base=folder / "base")
    (folder / "prompts.txt").write_text("\n".join(PROMPTS))
    lora_graph.compile(adapter=folder / "adapter", out=folder / "bundle")
    return folder, base, adapted


def greedy(model, prompt, count):
    tokenizer = tiny.tokenizer()
    ids, new = tokenizer.encode(prompt), []
    while len(new) < count and tokenizer.eos_token_id not in new:
        new.append(int(tiny.logits(model, [ids + new])[0, -1, : len(tokenizer)].argmax()))
    return tokenizer.decode(new)


def verify(folder, bundle, *options):
    return main(
        ["verify", str(folder / bundle), "--prompts", str(folder / "prompts.txt"), *options]
    )


def test_it_shows_the_three_texts(saved, capsys):
    folder, base, adapted = saved
    assert verify(folder, "bundle", "--json", "--max-new-tokens", "12") == 0
    answers = json.loads(capsys.readouterr().out)["answers"]
    assert [found["prompt"] for found in answers] == PROMPTS
    for found in answers:
        assert found["base"] == greedy(base, found["prompt"], 12)
        assert found["bundle"] == found["adapted"] == greedy(adapted, found["prompt"], 12)
        assert found["difference"] is None
    assert any(found["base"] != found["adapted"] for found in answers)


def test_another_token_in_fp32_is_named_and_fails(saved, capsys, monkeypatch):
    generate = Model.generate

    def wrong_third_token(*arguments, **options):
        first, second = generate(*arguments, **options)
        return [first, [*second[:2], 50, *second[3:]]]

    monkeypatch.setattr(Model, "generate", wrong_third_token)
    assert verify(saved[0], "bundle", "--chat") == 1
    out, err = capsys.readouterr()
    assert out.count("No token differs") == 1
    assert "first token that differs is number 3" in out
    assert 'the bundle "M" (id 50' in out
    assert "prompt 2" in err


def test_int4_may_differ_and_says_where(saved, capsys):
    folder = saved[0]
    lora_graph.compile(adapter=folder / "adapter", out=folder / "int4", precision="int4")
    assert verify(folder, "int4", "--json", "--max-new-tokens", "60") == 0
    differing = [a for a in json.loads(capsys.readouterr().out)["answers"] if a["difference"]]
    assert differing
    for found in differing:
        theirs, ours = found["difference"]["adapted"], found["difference"]["bundle"]
        assert theirs["probability"] > ours["probability"]


def test_a_kept_adapter_is_verified_and_answers(saved, capsys):
    folder, _, adapted = saved
    lora_graph.compile(
        folder / "base", out=folder / "kept", keep_adapters={"a": folder / "adapter"}
    )
    assert verify(folder, "kept", "--json", "--adapter", "a", "--max-new-tokens", "6") == 0
    result = json.loads(capsys.readouterr().out)
    assert result["probes"] == 6
    assert result["answers"][0]["bundle"] == greedy(adapted, PROMPTS[0], 6)
    assert result["answers"][0]["difference"] is None
    assert verify(folder, "kept", "--adapter", "b") == 2


def test_the_built_in_model_answers(tmp_path, capsys):
    lora_graph.compile(out=tmp_path / "bundle")
    (tmp_path / "prompts.txt").write_text("abc")
    assert verify(tmp_path, "bundle", "--max-new-tokens", "4") == 0
    assert "No token differs" in capsys.readouterr().out


USER = {"role": "user", "content": "é"}


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.txt", "\ufeffé one\r\n\r\n  two \r\n", ["é one", "  two "]),
        ("a.txt", 'one\r{"prompt": "x"}\x0c!', ["one", '{"prompt": "x"}\x0c!']),
        ("a.JSONL", '\ufeff"a\\nb"\r\n\n{"id": 1, "prompt": "c"}', ["a\nb", "c"]),
        ("a.jsonl", json.dumps({"messages": [USER, {"role": "assistant"}]}), [[USER]]),
        ("a.json", json.dumps(["a", {"messages": [USER]}], indent=2), ["a", [USER]]),
    ],
)
def test_files_as_people_save_them(tmp_path, name, content, expected):
    (tmp_path / name).write_bytes(content.encode())
    assert read_prompts(tmp_path / name) == expected


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.txt", b" \n\n", "holds 0 prompts"),
        ("a.txt", b"a\n" * (MAX_PROMPTS + 1), "1,001 prompts"),
        ("a.txt", "é".encode("utf-16"), "not UTF-8"),
        ("a.txt", "text".encode("utf-16-le"), "not UTF-8"),
        ("a.jsonl", b'"a"\n\n{"text": "b"}', "Line 3"),
        ("a.jsonl", b'{"prompt": ', "Invalid JSON"),
        ("a.json", b'{"prompt": "a"}', "must be a list"),
        ("a.json", b"[" * 10_000, "Invalid JSON"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_files_that_are_refused(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=cause):
        read_prompts(tmp_path / name)
