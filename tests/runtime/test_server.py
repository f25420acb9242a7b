import json
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from importlib import import_module

import openai
import pytest
import torch
from calling import KEY, call, log_of, metric, wait_until, wait_until_idle
from running import LIGHT_CLI, finished, greedy, serving

# The openai package marks /v1/completions as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

CHAT = [{"role": "user", "content": "Hello"}]
PICTURE = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}
GREEDY = {"model": "bundle", "temperature": 0, "max_tokens": 12}
ENDLESS = {"prompt": "Go", "max_tokens": 4000, "ignore_eos": True, "stream": True}


@pytest.fixture(scope="module")
def server(llama):
    limits = ["--max-batch", 4, "--max-queue", 8, "--max-body-mb", 1]
    with serving(llama.bundle, *limits, env={"LORA_GRAPH_API_KEY": "secret"}) as process:
        yield process
        assert {line["event"] for line in log_of(process)} == {"request"}  # and no failure


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="secret", max_retries=0) as client:
        yield client


def test_it_listens_on_loopback_and_names_its_export_and_models(server, client, loaded):
    assert server.url.startswith("http://127.0.0.1:")
    assert json.load(call(server, "/health", headers={}))["export_id"] == loaded.manifest.export_id
    assert [model.id for model in client.models.list()] == ["bundle", "pirate"]
    assert client.models.retrieve("pirate").id == "pirate"


@pytest.mark.parametrize("adapter", [None, "pirate"])
def test_completions_and_chats_equal_the_runtimes_whole_and_streamed(client, loaded, adapter):
    plain, chat = loaded.complete(["Hello", CHAT], max_new_tokens=12, adapter=adapter)
    asked = GREEDY | {"model": adapter or "bundle"}

    reply = client.completions.create(prompt="Hello", **asked)
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == (plain.text, "length")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (5, 12)
    chunks = client.completions.create(prompt="Hello", stream=True, **asked)
    assert "".join(chunk.choices[0].text for chunk in chunks) == plain.text

    reply = client.chat.completions.create(messages=CHAT, **asked)
    assert reply.choices[0].message.content == chat.text
    *chunks, last = client.chat.completions.create(
        messages=CHAT, stream=True, stream_options={"include_usage": True}, **asked
    )
    assert chunks[0].choices[0].delta.role == "assistant"
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == chat.text
    assert chunks[-1].choices[0].finish_reason == chat.finish_reason
    assert last.usage.total_tokens == reply.usage.total_tokens


def test_several_prompts_and_seeded_choices(client, loaded):
    reply = client.completions.create(model="bundle", prompt=["a", "b"], n=2, seed=7, top_p=0.9)
    assert [choice.text for choice in reply.choices] == [
        loaded.complete([prompt], max_new_tokens=16, temperature=1, top_p=0.9, seed=seed)[0].text
        for prompt in "ab"
        for seed in (7, 8)
    ]


def test_logprobs_come_in_both_shapes(client, loaded):
    plain, chat = loaded.complete([[9, 8], CHAT], max_new_tokens=12, logprobs=2)
    got = client.completions.create(prompt=[9, 8], logprobs=2, **GREEDY).choices[0].logprobs
    assert got.token_logprobs == pytest.approx([e.logprob for e in plain.logprobs], abs=1e-4)
    assert got.top_logprobs[0][got.tokens[0]] == got.token_logprobs[0]
    reply = client.chat.completions.create(messages=CHAT, logprobs=True, top_logprobs=2, **GREEDY)
    first = reply.choices[0].logprobs.content[0]
    expected = list(chat.logprobs[0].top.values())
    assert [top.logprob for top in first.top_logprobs] == pytest.approx(expected, abs=1e-4)
    assert bytes(first.bytes).decode() == first.token


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("new", [0, 3])
def test_echo_scores_the_prompt_as_the_eager_model_does(client, llama, loaded, new, stream):
    asked = GREEDY | {"max_tokens": new, "echo": True, "logprobs": 1, "stream": stream}
    reply = client.completions.create(prompt="Hello", **asked)
    choices = [chunk.choices[0] for chunk in (reply if stream else [reply])]
    ids = loaded.encode("Hello")
    ids += greedy(llama.base, ids, new)
    scores = llama.base(torch.tensor([ids])).logits[0].log_softmax(-1)
    first, *others = (x for choice in choices for x in choice.logprobs.token_logprobs)
    assert first is None
    assert others == pytest.approx(scores[range(len(ids) - 1), ids[1:]].tolist(), abs=1e-4)
    assert "".join(choice.text for choice in choices) == loaded.tokenizer.decode(ids)
    assert [x for choice in choices for x in choice.logprobs.text_offset] == list(range(5 + new))


@pytest.mark.parametrize(
    "options",
    [
        {"presence_penalty": -2.0},
        {"frequency_penalty": -1.5},
        {"repetition_penalty": 0.3},
        {"logit_bias": {"40": 100}},
        {"min_p": 0.9, "temperature": 1.0, "seed": 3},
        {"logit_bias": {"40": 100}, "stop_token_ids": [40]},
        {"logit_bias": {"1": 100}, "skip_special_tokens": False},
        {"regex": "[0-9]{3}x"},
    ],
    ids=str,
)
def test_options_reach_the_engine(client, loaded, options):
    [plain], [expected] = (loaded.complete([CHAT], max_new_tokens=12, **x) for x in ({}, options))
    reply = client.chat.completions.create(messages=CHAT, extra_body=options, **GREEDY)
    assert reply.choices[0].message.content == expected.text != plain.text


NEUTRAL = {
    "background": False,
    "background_options": {},
    "access_programs": {"cyber": "standard"},
    "best_of": 1,
    "context_management": [],
    "echo": False,
    "frequency_penalty": 0,
    "function_call": "none",
    "functions": [],
    "image": {"context_compression": "auto"},
    "include": ["reasoning.encrypted_content"],
    "logit_bias": {},
    "max_tool_calls": 3,
    "metadata": {"team": "a"},
    "modalities": ["text"],
    "n": 1,
    "parallel_tool_calls": False,
    "prediction": {"type": "content", "content": "Hi"},
    "presence_penalty": 0,
    "prompt_cache_key": "mine",
    "prompt_cache_options": {"mode": "implicit", "ttl": "30m"},
    "prompt_cache_retention": "24h",
    "reasoning": {"effort": "low", "summary": "auto", "context": "auto", "mode": "standard"},
    "reasoning_effort": "low",
    "response_format": {"type": "text"},
    "safety_identifier": "a",
    "seed": 1,
    "service_tier": "flex",
    "stop": [],
    "storage_routing": {"routing_key": "a"},
    "store": True,
    "stream_options": {"include_obfuscation": False},
    "suffix": "",
    "text": {"format": {"type": "text"}, "verbosity": "low"},
    "tool_choice": "auto",
    "tools": [],
    "top_logprobs": 0,
    "top_p": 1,
    "truncation": "disabled",
    "user": "a",
    "verbosity": "medium",
}


@pytest.mark.parametrize(
    ("path", "types", "body"),
    [
        ("completions", "completion", {"prompt": "Hi"}),
        ("chat/completions", "chat.completion", {"messages": CHAT, "max_tokens": 5}),
        ("responses", "responses.response", {"input": "Hi", "max_output_tokens": 5}),
    ],
)
def test_every_parameter_of_openais_may_be_null_or_neutral(server, path, types, body):
    module = vars(import_module(f"openai.types.{types}_create_params"))
    [names] = [x.__annotations__ for name, x in module.items() if name.endswith("ParamsBase")]
    answers = []
    for more in ({}, dict.fromkeys(names), {name: NEUTRAL.get(name) for name in names}):
        reply = json.load(call(server, f"/v1/{path}", more | body | {"temperature": 0}))
        assert "usage" in reply, reply
        answers.append(reply.get("choices") or reply["output"][0]["content"])
    assert answers[0] == answers[1] == answers[2]


def test_text_and_chats_are_tokenized_as_for_generation(server, loaded):
    reply = json.load(call(server, "/tokenize", {"prompt": "Hi", "return_token_strs": True}))
    ids = loaded.encode("Hi")
    assert reply == {"count": 2, "max_model_len": 4096, "tokens": ids, "token_strs": ["H", "i"]}
    assert json.load(call(server, "/tokenize", {"messages": CHAT}))["tokens"] == loaded.encode(CHAT)
    assert json.load(call(server, "/detokenize", {"tokens": [1, *ids]})) == {"prompt": "<s>Hi"}
    assert call(server, "/detokenize", {"tokens": [5000]}).status == 400
    assert call(server, "/tokenize", {"prompt": "a" * 600_000}).status == 400
    assert call(server, "/tokenize", {"prompt": "a"}, headers={}).status == 401


def test_a_chats_next_turn_pays_only_for_its_new_tokens(client, loaded):
    messages = [{"role": "user", "content": [{"type": "text", "text": "Tell me more. " * 9}]}]
    first = client.chat.completions.create(messages=messages, frequency_penalty=0, **GREEDY)
    messages += [first.choices[0].message.model_dump(), *CHAT]
    second = client.chat.completions.create(messages=messages, **GREEDY)
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens
    messages[0]["content"] = "Tell me more. " * 9
    assert (
        second.choices[0].message.content == loaded.complete([messages], max_new_tokens=12)[0].text
    )


def test_many_clients_get_the_text_of_solo_runs(client, loaded):
    def text(prompt):
        return client.completions.create(prompt=prompt, **GREEDY).choices[0].text

    prompts = [f"Prompt {'x' * index}" for index in range(40)]
    with ThreadPoolExecutor(10) as pool:
        texts = list(pool.map(text, prompts))
    assert texts == [loaded.complete([prompt], max_new_tokens=12)[0].text for prompt in prompts]


@pytest.mark.parametrize(
    ("path", "body", "status", "code"),
    [
        ("completions", b"{", 400, "invalid_json"),
        ("completions", b"[]", 400, "invalid_json"),
        ("completions", b"[" * 9999, 400, "invalid_json"),
        ("completions", b'{"prompt": "\xff"}', 400, "invalid_json"),
        ("completions", b'{"prompt": "\\ud800"}', 400, "invalid_json"),
        ("completions", b'{"prompt": "a", "temperature": NaN}', 400, "invalid_value"),
        ("completions", {}, 400, "invalid_value"),
        ("completions", {"prompt": ""}, 400, "invalid_value"),
        ("completions", {"prompt": [128]}, 400, "invalid_value"),
        ("completions", {"prompt": [2**70]}, 400, "invalid_value"),
        ("completions", {"prompt": [{"role": "user"}]}, 400, "invalid_value"),
        ("completions", {"prompt": "a", "max_tokens": "5"}, 400, "invalid_value"),
        ("completions", {"prompt": "a", "stop": 0}, 400, "invalid_value"),
        ("completions", {"prompt": "a", "n": 13}, 400, "invalid_value"),
        ("completions", {"prompt": "a", "suffix": "b"}, 400, "unsupported_parameter"),
        ("completions", {"prompt": "a", "best_of": 3}, 400, "unsupported_parameter"),
        ("completions", {"prompt": "a", "logit_bias": {"x": 1}}, 400, "invalid_value"),
        ("completions", {"prompt": "a", "logit_bias": {"128": 1}}, 400, "invalid_value"),
        ("completions", {"prompt": "a", "regex": "("}, 400, "invalid_value"),
        ("completions", {"prompt": "a", "regex": "a", "guided_json": {}}, 400, "invalid_value"),
        ("completions", {"prompt": "a" * 200_000}, 400, "context_length_exceeded"),
        ("completions", {"prompt": "a", "max_tokens": 4096}, 400, "context_length_exceeded"),
        ("completions", {"prompt": "a", "model": "poet"}, 404, "model_not_found"),
        ("completions", [b" " * 2**20, b"{}"], 413, "request_too_large"),
        ("chat/completions", {"messages": []}, 400, "invalid_value"),
        ("chat/completions", {"messages": [{"role": "user"}]}, 400, "invalid_value"),
        ("chat/completions", {"messages": CHAT, "tools": [{}]}, 400, "invalid_value"),
        ("chat/completions", {"messages": CHAT, "tool_choice": "required"}, 400, "invalid_value"),
        ("chat/completions", {"messages": CHAT, "tool_choice": [1]}, 400, "invalid_value"),
        ("chat/completions", {"messages": CHAT, "audio": {}}, 400, "unsupported_parameter"),
        ("chat/completions", {"messages": [PICTURE]}, 400, "invalid_value"),
        ("responses", {"input": "a", "previous_response_id": "b"}, 400, "unsupported_parameter"),
        ("responses", {"input": [{"type": "item_reference", "id": "a"}]}, 400, "invalid_value"),
        ("responses", {"input": "a", "tools": [{"type": "web_search"}]}, 400, "invalid_value"),
        ("embeddings", {"input": "a"}, 400, "unsupported_endpoint"),
        ("images", {}, 404, None),
        ("completions", None, 405, None),
    ],
    ids=lambda value: str(value)[:40],
)
def test_faults_get_openais_error_shape(server, path, body, status, code):
    response = call(server, f"/v1/{path}", body)
    error = json.load(response)["error"]
    assert (response.status, error["code"]) == (status, code)
    assert error.keys() == {"message", "type", "param", "code"}


@pytest.mark.parametrize("headers", [{}, {"Authorization": "Bearer sécret"}])
def test_the_key_is_required(server, headers):
    assert call(server, "/v1/models", headers=headers).status == 401
    assert call(server, "/v1/completions", {"prompt": "a"}, headers).status == 401


@pytest.mark.parametrize("stream", [True, False])
def test_a_full_queue_refuses_until_its_client_disconnects(server, stream):
    wait_until_idle(server)
    cancelled = metric(server, 'sequences_total{reason="cancelled"}')
    connection = HTTPConnection(server.url.removeprefix("http://"))
    connection.request(
        "POST", "/v1/completions", json.dumps(ENDLESS | {"n": 12, "stream": stream}), KEY
    )
    wait_until(lambda: metric(server, "requests_running"))
    assert call(server, "/v1/completions", {"prompt": "a"}).status == 429
    connection.close()
    wait_until_idle(server)
    assert metric(server, 'sequences_total{reason="cancelled"}') == cancelled + 12
    assert call(server, "/v1/completions", {"prompt": "a"}).status == 200


@pytest.mark.parametrize("ranks", [None, 2])
def test_a_request_joins_a_running_one_and_sigterm_lets_that_finish(llama, loaded, ranks):
    with serving(llama.bundle, ranks=ranks) as server:
        assert call(server, "/v1/models", headers={"Origin": "http://localhost"}).status == 403
        long = call(server, "/v1/completions", ENDLESS | {"max_tokens": 2000})
        short = json.load(call(server, "/v1/completions", GREEDY | {"prompt": "Hi"}))
        assert short["choices"][0]["text"] == loaded.complete(["Hi"], max_new_tokens=12)[0].text
        assert metric(server, 'sequences_total{reason="length"}') == 1
        server.send_signal(signal.SIGTERM)
        assert long.read().endswith(b'"finish_reason":"length"}]}\n\ndata: [DONE]\n\n')
        assert server.wait(60) == 0


def test_a_taken_port_is_refused(llama, server):
    result = finished(*LIGHT_CLI, "serve", llama.bundle, "--port", server.url.split(":")[-1])
    assert result.returncode == 2
    assert "Cannot listen" in result.stderr


def test_wrong_numbers_are_not_served(llama, loaded, tmp_path):
    bundle = shutil.copytree(llama.bundle, tmp_path / "bundle")
    weight = max(loaded.manifest.shards[1].weights, key=lambda weight: weight.size)
    with (bundle / "rank1/weights").open("r+b") as file:
        file.seek(weight.offset)
        file.write(bytes(weight.size))
    result = finished(*LIGHT_CLI, "serve", bundle, "--port", 0)
    assert result.returncode == 1
    assert "no longer computes" in result.stderr
