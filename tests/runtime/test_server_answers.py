"""Structured answers, tools and reasoning, through the openai package, as chats and responses."""

import json
from typing import Literal

import openai
import pytest
import tiny
import torch
import transformers
from calling import client_of, log_of
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter
from running import serving
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import lora_graph

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

# It loops over a user's parts, so a plain string would be lost.
TEMPLATE = """
{%- if tools %}<|turn|>tools
{% for tool in tools %}{{ tool.function | tojson }}
{% endfor %}<|end|>{% endif %}
{%- for m in messages %}<|turn|>{{ m.role }}
{% if m.role == "user" %}{% for part in m.content %}{{ part.text }}{% endfor %}
{%- else %}
{%- if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}
{{- m.content or "" }}
{%- for call in m.tool_calls or [] %}<call>
{{- {"name": call.function.name, "arguments": call.function.arguments} | tojson }}</call>
{%- endfor %}{% endif %}<|end|>{% endfor %}
{%- if add_generation_prompt %}<|turn|>assistant
{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"""
ASKED = [{"role": "user", "content": "Rain?"}]
CITIES = ['{"city": "Oslo"}', '{"city": "Köln"}']
CALLS = "".join(f'<call>{{"name": "Place", "arguments": {city}}}</call>' for city in CITIES)
# With these seeds, the random model writes what a trained one would.
SCRIPTS = {101: f"<think>Look it up.</think>One moment.{CALLS}<|end|>", 102: "a€b<|end|>"}
SCRIPTED = f"""
from lora_graph.runtime.api import Model
request = Model.request
def scripted(self, prompt, options, *more, **named):
    made = request(self, prompt, options, *more, **named)
    script = self.tokenizer.encode({SCRIPTS!r}.get(options.seed, ""), add_special_tokens=False)
    def force(tokens, scores, ids):
        if (token := script[min(len(tokens) - made.prompt_length, len(script) - 1)]) in ids:
            scores[token - ids.start] = 1e4
    made.processors = [*made.processors, force] if script else made.processors
    return made
Model.request = scripted
"""


class Place(BaseModel):
    city: Literal["Oslo", "Köln"]


TOOL = {"name": "Place", "parameters": Place.model_json_schema()}
TOOLS = [{"type": "function", "function": TOOL}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, letters = (
        tmp_path_factory.mktemp("answers"),
        sorted(pre_tokenizers.ByteLevel.alphabet()),
    )
    backend = Tokenizer(models.BPE({letter: at for at, letter in enumerate(letters)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    backend.add_special_tokens(["<|end|>", "<|turn|>"])
    backend.add_tokens(["<think>", "</think>", "<call>", "</call>"])
    tokenizer = transformers.TokenizersBackend(
        tokenizer_object=backend, chat_template=TEMPLATE, eos_token="<|end|>"
    )
    base = tiny.model(vocab_size=262, max_position_embeddings=2048, eos_token_id=256)
    base.generation_config.update(do_sample=True, top_k=1, max_new_tokens=150)
    lora_graph.compile(str(tiny.save(base, folder / "base", tokenizer)), out=folder / "m", ranks=2)
    return folder


@pytest.fixture(scope="module")
def tokenizer(folder):
    return transformers.AutoTokenizer.from_pretrained(folder / "base")


@pytest.fixture(scope="module", params=[None, 2], ids=["local", "mpi"])
def client(folder, request):
    with serving(folder / "m", ranks=request.param, first=SCRIPTED) as server:
        with client_of(server) as client:
            yield client
        assert {line["event"] for line in log_of(server)} == {"request"}


def prompt_ids(client, **body):
    url = str(client.base_url.join("/tokenize"))
    return client.post(url, cast_to=object, body=body)["tokens"]


def test_a_users_words_and_the_models_own_settings_decide_the_answer(client, folder, tokenizer):
    parts = [{"role": "user", "content": [{"type": "text", "text": "Rain?"}]}]
    ids = tokenizer.apply_chat_template(parts, add_generation_prompt=True)["input_ids"]
    assert prompt_ids(client, messages=ASKED) == prompt_ids(client, messages=parts) == ids
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "base")
    expected = model.generate(torch.tensor([ids]), max_new_tokens=8)[0, len(ids) :].tolist()
    reply = client.chat.completions.create(model="m", messages=ASKED, max_tokens=8)
    assert reply.choices[0].message.content == tokenizer.decode(expected, skip_special_tokens=True)
    free = {"top_k": -1, "ignore_eos": True}
    other = client.chat.completions.create(model="m", messages=ASKED, seed=1, extra_body=free)
    assert not other.choices[0].message.content.startswith(reply.choices[0].message.content)
    assert other.usage.completion_tokens == 150


def test_logprobs_of_part_of_a_character_have_its_bytes_and_true_offsets(client):
    reply = client.chat.completions.create(model="m", messages=ASKED, seed=102, logprobs=True)
    assert (
        b"".join(bytes(x.bytes) for x in reply.choices[0].logprobs.content[:-1]) == "a€b".encode()
    )
    for stream in (False, True):
        asked = {"prompt": "é!", "seed": 102, "logprobs": 0, "echo": True, "stream": stream}
        reply = client.completions.create(model="m", **asked)
        choices = [chunk.choices[0] for chunk in (reply if stream else [reply])]
        assert "".join(choice.text for choice in choices) == "é!a€b"
        offsets = [x for choice in choices for x in choice.logprobs.text_offset]
        assert offsets == [0, 0, 1, 2, 3, 3, 3, 4, 5]
    assert choices[0].logprobs.tokens[:3] == [r"bytes:\xc3", r"bytes:\xa9", "!"]
    scored = {"include": ["message.output_text.logprobs"], "extra_body": {"seed": 102}}
    [part] = client.responses.create(model="m", input="Rain?", **scored).output[0].content
    assert b"".join(bytes(x.bytes) for x in part.logprobs[:-1]) == part.text.encode()


def test_answers_follow_their_schema(client):
    free = {"model": "m", "extra_body": {"top_k": 0, "seed": 5}}
    asked = {"messages": ASKED, "reasoning_effort": "none", **free}
    reply = client.chat.completions.parse(response_format=Place, n=3, **asked)
    assert [type(choice.message.parsed) for choice in reply.choices] == [Place] * 3
    with client.chat.completions.stream(response_format=Place, **asked) as stream:
        streamed = stream.get_final_completion().choices[0].message
    assert streamed.parsed == reply.choices[0].message.parsed
    anything = client.chat.completions.create(response_format={"type": "json_object"}, **asked)
    assert anything.choices[0].message.content.startswith("{")
    quick = {"reasoning": {"effort": "none"}, **free}
    response = client.responses.parse(input="Rain?", text_format=Place, **quick)
    assert response.output_parsed == streamed.parsed
    broken = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"$ref": "#/none"}}}
    with pytest.raises(openai.BadRequestError):
        client.chat.completions.create(response_format=broken, **asked)


def test_reasoning_text_and_parallel_calls_come_apart_and_can_be_sent_back(client, tokenizer):
    asked = {"model": "m", "messages": ASKED, "tools": TOOLS, "seed": 101}
    whole = ChatCompletion(**client.chat.completions.create(**asked).to_dict()).choices[0]
    for chunk in client.chat.completions.create(stream=True, **asked):
        ChatCompletionChunk(**chunk.to_dict())  # The package itself validates nothing.
    with client.chat.completions.stream(**asked) as stream:
        streamed = stream.get_final_completion().choices[0]
    for choice in (whole, streamed):
        message = choice.message
        assert (message.reasoning_content, message.content) == ("Look it up.", "One moment.")
        assert [call.function.arguments for call in message.tool_calls] == CITIES
        assert choice.finish_reason == "tool_calls"
        ids = {call.id for call in message.tool_calls}
        results = [{"role": "tool", "tool_call_id": x, "content": "Dry"} for x in ids]
        messages = [*ASKED, message.model_dump(), *results]
        text = tokenizer.decode(prompt_ids(client, messages=messages, tools=TOOLS))
        assert SCRIPTS[101] + "<|turn|>tool\nDry<|end|>" * 2 in text
    one = client.chat.completions.create(parallel_tool_calls=False, **asked)
    assert len(one.choices[0].message.tool_calls) == 1


@pytest.mark.parametrize(
    "choice",
    [
        "required",
        {"type": "function", "function": {"name": "Place"}},
        {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": TOOLS}},
    ],
    ids=["required", "named", "allowed"],
)
def test_a_call_that_is_asked_for_is_made(client, choice):
    other = [] if choice == "required" else [{"type": "function", "function": {"name": "idle"}}]
    reply = client.chat.completions.parse(
        model="m",
        messages=ASKED,
        tools=[openai.pydantic_function_tool(Place)],
        parallel_tool_calls=False,
        extra_body={"chat_template_kwargs": {"enable_thinking": False}, "tools": other + TOOLS},
        tool_choice=choice,
    )
    [call] = reply.choices[0].message.tool_calls
    assert Place.model_validate_json(call.function.arguments).city in ("Oslo", "Köln")
    assert (call.function.name, reply.choices[0].message.content) == ("Place", None)


def test_a_response_has_the_same_items_whole_and_streamed_and_takes_them_back(client):
    tools = [{"type": "function", "strict": False, **TOOL}]
    asked = {"model": "m", "tools": tools, "instructions": "Be brief.", "extra_body": {"seed": 101}}
    whole = Response(**client.responses.create(input="Rain?", **asked).to_dict())
    events = list(client.responses.create(input="Rain?", stream=True, **asked))
    for number, event in enumerate(events):
        checked = TypeAdapter(ResponseStreamEvent).validate_python(event.to_dict())
        assert checked.sequence_number == number
    deltas = "".join(event.delta for event in events if event.type.endswith(".delta"))
    assert deltas == "Look it up.One moment." + "".join(CITIES)
    with client.responses.stream(input="Rain?", **asked) as stream:
        gathered = stream.get_final_response()
    for response in (whole, events[-1].response, gathered):
        thought, message, *calls = response.output
        assert (thought.content[0].text, message.content[0].text) == ("Look it up.", "One moment.")
        assert [call.arguments for call in calls] == CITIES
        assert response.status == "completed"

    results = [
        {"type": "function_call_output", "call_id": x.call_id, "output": "Dry"} for x in calls
    ]
    asked |= {"max_output_tokens": 2, "extra_body": {"ignore_eos": True}}
    later = client.responses.create(input=[*ASKED, *gathered.output, *results], **asked)
    assert (later.status, later.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    added = len("<tool\nDry>" * 2 + "<assistant\n")  # Each special token is one.
    assert later.usage.input_tokens == whole.usage.total_tokens + added
    assert later.usage.input_tokens_details.cached_tokens >= whole.usage.input_tokens
    assert json.loads(calls[1].arguments) == {"city": "Köln"}
