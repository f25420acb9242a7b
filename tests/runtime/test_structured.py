import json
import re

import pytest
import tiny
from running import LIGHT_CLI, MPIEXEC, finished
from styles import scripted, whole

import lora_graph
from lora_graph import InputError
from lora_graph.runtime import Options, load

ASK = [{"role": "user", "content": "Who?"}]
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "pets": {"type": "array", "items": {"enum": ["cat", "犬"]}, "maxItems": 3},
    },
    "required": ["name", "age", "pets"],
    "additionalProperties": False,
}


def assert_person(text):
    person = json.loads(text)
    assert person.keys() == {"name", "age", "pets"} and len(person["name"]) <= 6
    assert person["age"] in range(121) and set(person["pets"]) <= {"cat", "犬"}


@pytest.mark.parametrize("temperature", [0, 1.5])
def test_a_batch_meets_its_schema_with_drafts_or_without(talker, temperature):
    prompts = ['{"name": "Ann", "age": 7, "pets": ["cat"]} ' * count for count in range(1, 6)]
    options = {"json_schema": SCHEMA, "temperature": temperature, "seed": 1, "max_new_tokens": 900}
    answers = talker.complete(prompts, **options)
    for answer in answers:
        assert answer.finish_reason == "stop"
        assert_person(answer.text)
    assert talker.generate(prompts, speculate=False, **options) == [x.tokens for x in answers]


@pytest.mark.parametrize("pattern", [r"^\d{3}-[a-f]{2,4}$", " (yes|no)/é\n", r"<\|shut\|>!"])
def test_an_answer_matches_its_regex(talker, pattern):
    options = {"regex": pattern, "temperature": 1, "seed": 0, "ignore_eos": True}
    for answer in talker.complete(["a", "b", "c"], **options):
        assert re.fullmatch(pattern, answer.text, re.ASCII) and answer.finish_reason == "stop"


def test_json_is_laid_out_as_the_model_likes_but_white_space_ends(talker):
    for indent, separators in [(2, None), (None, None), (None, (",", ":"))]:
        text = json.dumps({"a": [1, {"b": None}]}, indent=indent, separators=separators)
        assert whole(scripted(talker, "x", text, json_object=True)).text == text
    assert "\n" * 9 not in whole(scripted(talker, "x", "{" + "\n" * 40, json_object=True)).text


def test_a_model_may_reason_before_its_json(talker):
    done = whole(scripted(talker, ASK, '<muse>\nso {\n</muse>\n\n{"a": 1}', json_object=True))
    assert (done.reasoning, done.text) == ("so {", '{"a": 1}')


def test_forced_tokens_take_no_step_of_their_own(talker):
    before = talker.runner.steps
    [answer] = talker.complete(["x"], regex="[ab]qwertyuiopzxcv[ab]mlkjhgfdsQWERT")
    assert len(answer.tokens) == 30 and talker.runner.steps - before <= 4


def test_a_grammar_outranks_bans(talker):
    [answer] = talker.complete(["x"], regex="a{1,2}", min_new_tokens=9, logit_bias={64: -100})
    assert answer.text == "aa"


def test_a_tokenizer_of_letters_follows_a_grammar_and_fails_alone_where_it_cannot(loaded):
    assert_person(loaded.complete(["x"], json_schema=SCHEMA, max_new_tokens=999)[0].text)
    with pytest.raises(InputError, match="cannot be followed"):
        loaded.complete(["x"], regex="[ab]犬")


def test_json_is_refused_where_the_tokenizer_has_no_brace(tmp_path):
    """As T5's has none."""
    tokenizer = tiny.tokenizer(vocab_size=90)
    assert "{" not in tokenizer.vocab and '"' in tokenizer.vocab
    model, out = tiny.model(num_hidden_layers=1), tmp_path / "bundle"
    lora_graph.compile(model, tokenizer=tokenizer, ranks=1, out=out, verify=False)
    objects = {"type": "array", "items": {"type": "object"}, "minItems": 1}
    for form in ({"json_object": True}, {"json_schema": objects}):
        with pytest.raises(InputError, match="cannot be followed"):
            load(out).complete(["A"], **form)


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"json_schema": {"type": "thing"}}, "cannot be compiled"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {"not": {"type": "null"}, "x-guidance": {"lenient": True}}}, "compiled"),
        ({"json_schema": {"$ref": "other.json"}}, "cannot be compiled"),
        ({"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "cannot be"),
        ({"json_schema": {"enum": [str(x) for x in range(50000)]}}, "256 KiB"),
        ({"json_schema": nested(70)}, "64 deep"),
        ({"json_schema": {"const": float("nan")}}, "not JSON"),
        ({"regex": "(a"}, "cannot be compiled"),
        ({"regex": "(?=a)"}, "cannot be compiled"),
        ({"regex": "a", "json_object": True}, "only one"),
    ],
)
def test_a_bad_schema_is_refused_before_the_engine_sees_it(talker, options, cause):
    with pytest.raises(InputError, match=cause):
        talker.prepare("x", Options.checked(**options))


def test_ranks_in_processes_give_the_local_answers(talker, tmp_path):
    options = {"json_schema": SCHEMA, "temperature": 1, "seed": 3, "repetition_penalty": 1.5}
    options |= {"frequency_penalty": 1, "max_new_tokens": 900}
    (schema := tmp_path / "schema.json").write_text(json.dumps(SCHEMA, indent=1), "utf-8-sig")
    flags = [
        f"--{name.replace('_', '-')}={x}" for name, x in (options | {"json_schema": schema}).items()
    ]
    ran = finished(
        MPIEXEC, "-n", 2, *LIGHT_CLI, "generate", talker.bundle.path, "--transport", "mpi",
        "--threads", 1, "--prompt", "Who?", *flags,
    )  # fmt: skip
    assert ran.stdout == talker.complete(["Who?"], **options)[0].text + "\n", ran.stderr
