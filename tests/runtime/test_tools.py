import json

import pytest
from styles import PLAIN, STYLES, restyled, scripted, whole

from lora_graph import InputError
from lora_graph.runtime import Options, load

ASK = [{"role": "user", "content": "Rain?"}]
PROPERTIES = {
    "city": {"type": "string", "maxLength": 12},
    "zip": {"type": "string", "pattern": "^[0-9]{2}$"},
    "days": {"type": "integer", "minimum": 0, "maximum": 9},
    "hourly": {"type": "boolean"},
    "units": {"type": "array", "items": {"$ref": "#/$defs/Unit"}, "maxItems": 2},
    "main": {"anyOf": [{"$ref": "#/$defs/Unit"}, {"type": "null"}]},
}
PARAMETERS = {
    "type": "object",
    "properties": PROPERTIES,
    "required": ["city", "days"],
    "$defs": {"Unit": {"type": "string", "enum": ["mm", "°C"]}},
}
TOOLS = [
    {"type": "function", "function": {"name": "look", "parameters": PARAMETERS}},
    {"type": "function", "function": {"name": "look_up"}},
]
STRICT = [{"type": "function", "function": x["function"] | {"strict": True}} for x in TOOLS]
LOOK = {"city": ' 東 "}\\\n', "zip": "07", "days": 3, "hourly": True, "units": ["°C"], "main": "mm"}


@pytest.fixture(scope="module")
def styled(talker, tmp_path_factory):
    folder, templates = tmp_path_factory.mktemp("styles"), STYLES | {"plain": PLAIN}
    return {
        name: load(restyled(talker.bundle.path, folder / name, template), threads=1)
        for name, template in templates.items()
    }


@pytest.fixture(params=STYLES)
def model(request, styled):
    return styled[request.param]


def turn(*calls, **fields):
    functions = [
        {"name": name, "arguments": json.dumps(x, ensure_ascii=False)} for name, x in calls
    ]
    listed = [{"id": "call_1", "type": "function", "function": function} for function in functions]
    return {"role": "assistant", "content": None, "tool_calls": listed} | fields


def written(model, message):
    """What a model trained on its template would say."""
    prompt = model.tokenizer.render_chat(ASK, TOOLS)
    text = model.tokenizer.render_chat([*ASK, message], TOOLS, add_generation_prompt=False)
    assert text.startswith(prompt)
    return text.removeprefix(prompt).removesuffix("<|shut|>")


def calls_of(completion):
    return [(call.name, json.loads(call.arguments)) for call in completion.tool_calls]


@pytest.mark.parametrize(
    "options", [{"tools": TOOLS}, {"tools": STRICT}, {"tools": TOOLS, "tool_choice": "required"}]
)
def test_calls_are_read_as_the_template_writes_them(model, options):
    form = model.tokenizer.chat.format.reply
    calls = [("look", LOOK), ("look_up", {})][: 2 if form.calls.next else 1]
    answer = written(model, turn(*calls, reasoning_content="Let me see."))
    pieces = scripted(model, ASK, answer, **options)
    done = whole(pieces)
    assert (calls_of(done), done.text, done.finish_reason) == (calls, "", "tool_calls")
    assert done.reasoning == ("Let me see." if form.reasoning else "")
    streamed = [call for piece in pieces for call in piece.tool_calls]
    assert len(streamed) > 8
    assert [(x.index, x.name) for x in streamed if x.id] == list(enumerate(dict(calls)))
    assert len({call.id for call in done.tool_calls}) == len(calls)


def test_what_each_style_is_learnt_to_have(styled):
    forms = {name: model.tokenizer.chat.format.reply for name, model in styled.items()}
    assert {name for name, x in forms.items() if not x.calls} == {"plain"}
    assert {name for name, x in forms.items() if x.calls and not x.calls.next} == {"bare", "lanes"}
    silent = {name for name, form in forms.items() if not form.reasoning}
    assert silent == {"plain", "bare", "listed", "as text"}


@pytest.mark.parametrize("tools", [None, TOOLS, STRICT])
def test_an_answer_with_no_call_is_content(model, tools):
    said = "It may <c rain, or {not}. \n"
    answer = written(model, turn(content=said, reasoning_content="Hm."))
    done = whole(scripted(model, ASK, answer, tools=tools))
    assert (done.text, done.tool_calls, done.finish_reason) == (said, [], "stop")
    assert done.reasoning == ("Hm." if model.tokenizer.chat.format.reply.reasoning else "")


@pytest.mark.parametrize("style", ["wrapped", "tagged in text", "listed"])
def test_content_before_calls_and_one_call_at_a_time(styled, style):
    model = styled[style]
    answer = written(model, turn(("look_up", {}), ("look", LOOK), content="One moment."))
    done = whole(scripted(model, ASK, answer, tools=TOOLS, parallel_tool_calls=False))
    assert (done.text, calls_of(done)) == ("One moment.", [("look_up", {})])


def test_a_random_model_is_held_to_a_valid_call(model):
    chosen = {"type": "function", "function": {"name": "look"}}
    form = model.tokenizer.chat.format.reply
    thought = form.reasoning[1] if model.prepare(ASK, Options()).thinking == "begun" else ""
    for seed in range(4):
        options = {"temperature": 1, "seed": seed, "max_new_tokens": 600}
        opening = model.tokenizer.encode(thought or form.calls.start)
        done = whole(scripted(model, ASK, opening, tools=STRICT, tool_choice=chosen, **options))
        [(name, given)] = calls_of(done)
        assert (name, done.finish_reason) == ("look", "tool_calls")
        assert given.keys() <= PROPERTIES.keys() and given["days"] in range(10)
        assert len(given["city"]) <= 12 and given.get("zip", "00").isdigit()
        assert given.get("main") in ("mm", "°C", None) and type(given.get("hourly", True)) is bool


def test_calls_as_models_write_them_beside_their_templates(styled):
    lanes = '<|lane|>work for=tool.look_up <|open|>json<|body|>{"a": 1}<|ring|>'
    loose = '<call>{"name":"look_up","arguments":{"a": 1}}</call>'
    no_id = '[CALLS] [{"name": "look_up", "arguments": {"a": 1}}]'
    for style, answer in {"lanes": lanes, "wrapped": loose, "listed": no_id}.items():
        done = whole(scripted(styled[style], ASK, answer, tools=TOOLS))
        assert (calls_of(done), done.text) == ([("look_up", {"a": 1})], "")


def test_what_only_looks_like_a_call_is_content(styled):
    for style, said in [
        ("bare", '{"name": "Ada", "age": 36}'),
        ("bare", 'Try {"name": "look_up", "parameters": {}}'),
        ("wrapped", '<call>\n{"name": "other", "arguments": {}}\n</call>'),
    ]:
        done = whole(scripted(styled[style], ASK, said, tools=TOOLS))
        assert (done.text, done.tool_calls) == (said, [])


def test_tool_choice_none_keeps_a_call_from_starting(talker):
    done = whole(scripted(talker, ASK, "<call>", tools=TOOLS, tool_choice="none"))
    assert talker.tokenizer.encode("<call>")[0] not in done.tokens


def test_a_cut_answer_keeps_what_it_had(styled):
    model = styled["tagged"]
    done = whole(scripted(model, ASK, "So far", max_new_tokens=4))
    assert (done.reasoning, done.text, done.finish_reason) == ("So f", "", "length")


def test_variables_reach_the_template_and_close_the_reasoning(talker):
    quiet = {"chat_template_kwargs": {"quiet": True}}
    prepared = talker.prepare(ASK, Options(**quiet))
    assert talker.tokenizer.decode(prepared.ids).endswith("</muse>\n\n")
    assert whole(scripted(talker, ASK, "<muse>a</muse>", **quiet)).text == "<muse>a</muse>"


def test_a_tools_result_reaches_the_model(model):
    result = {
        "role": "tool",
        "tool_call_id": "call_1",
        "content": [{"type": "text", "text": "Dry"}],
    }
    text = model.tokenizer.decode(model.encode([*ASK, turn(("look", LOOK)), result]))
    assert "Dry" in text and "東" in text and "None" not in text and "'type'" not in text


def test_tools_are_refused_where_no_format_was_learnt(styled, llama, loaded):
    with pytest.raises(InputError, match="takes no tools"):
        styled["plain"].complete([ASK], tools=TOOLS)
    assert any("`tools` is refused" in note for note in loaded.manifest.notes)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tool_choice": "required"}, "does not hold"),
        ({"tools": TOOLS, "tool_choice": {"function": {"name": "x"}}}, "does not hold"),
        ({"tools": TOOLS * 2}, "one name"),
        ({"tools": [{"type": "function", "function": {"name": "a b"}}]}, "tool's name"),
        ({"tools": [{"type": "web_search"}]}, "a tool is"),
        ({"chat_template_kwargs": {"messages": []}}, "not the caller's"),
    ],
)
def test_bad_tool_options_are_refused(talker, options, cause):
    with pytest.raises(InputError, match=cause):
        talker.complete([ASK], **options)
