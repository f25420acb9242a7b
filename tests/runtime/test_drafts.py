"""Drafts from examples and from a smaller model save steps, and change no token."""

import json
import sys

import pytest
import tiny
from running import MPIEXEC, finished

import lora_graph
from lora_graph import InputError
from lora_graph.manifest.text import Text
from lora_graph.runtime import load
from lora_graph.runtime.engine.drafters import Draft
from lora_graph.runtime.engine.drafters.costs import StepCosts
from lora_graph.runtime.engine.drafters.examples import Examples
from lora_graph.runtime.text.tokenizer import Tokenizer

OPTIONS = {"max_new_tokens": 40, "ignore_eos": True}
CHATS = [[{"role": "user", "content": text}] for text in ("Hi", "Who are you?", "Count to 3.")]


@pytest.fixture(autouse=True)
def costs_without_a_clock(monkeypatch):
    """A draft model's step is cheap, and a wider step hardly dearer."""

    def measured(runner):
        first = 1 if runner.manifest.kept_adapters else 0.05
        return StepCosts((1, 2), (first, first * 1.05))

    monkeypatch.setattr(StepCosts, "measured", measured)


@pytest.fixture(scope="module")
def examples(loaded, tmp_path_factory):
    answers = loaded.complete(CHATS, **OPTIONS)
    lines = [
        json.dumps({"messages": [*chat, {"role": "assistant", "content": answer.text}]})
        for chat, answer in zip(CHATS, answers, strict=True)
    ]
    file = tmp_path_factory.mktemp("drafts") / "examples.jsonl"
    file.write_text("\n".join(lines * 3))
    return file


@pytest.fixture(scope="module")
def twin(llama, tmp_path_factory):
    out = tmp_path_factory.mktemp("drafts") / "twin"
    lora_graph.compile(llama.bundle.with_name("base"), ranks=1, out=out, verify=False)
    return out


@pytest.mark.parametrize("source", ["draft_examples", "draft_model"])
def test_drafts_save_steps_and_change_no_token(llama, loaded, examples, twin, source):
    given = {source: examples if source == "draft_examples" else twin}
    # This model is unsure of every token, but its twin's guesses are right all the same.
    with load(llama.bundle, threads=1, **given) as model:
        for options in ({}, {"temperature": 0.05, "seed": 1}, {"adapter": "pirate"}):
            expected = loaded.generate(CHATS, speculate=False, **OPTIONS | options)
            steps = model.runner.steps
            assert [model.generate([x], **OPTIONS | options)[0] for x in CHATS] == expected
            assert options or model.runner.steps - steps < 3 * 40 / 1.5
            assert model.generate(CHATS, **OPTIONS | options) == expected


def test_under_mpi_only_the_first_rank_needs_the_files(llama, loaded, examples, twin):
    script = (
        "import json, os, sys; from lora_graph.runtime import load;"
        "files = sys.argv[2:4] if os.environ['PMI_RANK'] == '0' else ['none', 'none'];"
        "model = load(sys.argv[1], 'mpi', 1, draft_examples=files[0], draft_model=files[1]);"
        "tokens = model.generate(json.loads(sys.argv[4]), 40, ignore_eos=True);"
        "model.transport.process and print(tokens)"
    )
    arguments = llama.bundle, examples, twin, json.dumps(CHATS)
    result = finished(MPIEXEC, "-n", 2, sys.executable, "-c", script, *arguments)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout) == loaded.generate(CHATS, **OPTIONS)


def test_examples_give_the_frame_and_the_prompt_the_values():
    tokenizer = Tokenizer(Text(), tiny.tokenizer().backend_tokenizer.to_str().encode())

    def ids(text):
        return tokenizer.encode(text, add_special_tokens=False)

    pairs = [("ab", "12"), ("cde", "345"), ("fg", "67"), ("hij", "890")]
    examples = Examples([(f"{x} is {y}. ", ids(f"{{N={x};V={y}}}")) for x, y in pairs], tokenizer)
    prompt, answer = ids("wxyz is 2468. Not 2 or 24 of them."), "{N=wxyz;V=2468}"
    drafter = examples.drafter(prompt)
    for written in (0, 4, 11):
        draft = drafter.draft(prompt + ids(answer[:written]), 15)
        assert tokenizer.decode(draft.tokens) == answer[written:]


def test_a_dearer_token_shortens_the_draft():
    draft = Draft([1] * 8, [0.8**count for count in range(1, 9)])
    lengths = [StepCosts((1, 2), (1, 1 + token)).lengths([draft])[0] for token in (0.01, 0.2, 1)]
    assert lengths[0] == 8 > lengths[1] > lengths[2] == 0


def test_unfit_sources_are_refused(llama, tmp_path):
    (tmp_path / "prompts.txt").write_text("Hi\n")
    with pytest.raises(InputError, match="holds no answer"):
        load(llama.bundle, draft_examples=tmp_path / "prompts.txt")
    lora_graph.compile(out=tmp_path / "built-in", ranks=1, verify=False)
    with pytest.raises(InputError, match="--draft-model"):
        load(llama.bundle, draft_model=tmp_path / "built-in")
