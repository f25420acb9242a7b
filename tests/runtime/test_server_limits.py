"""No request can harm another, or read it."""

import json
import signal
from contextlib import ExitStack

import pytest
from calling import call, connect, log_of, metric, wait_until, wait_until_idle
from running import serving

SMALL = {"prompt": "Hi", "max_tokens": 1}
LARGE_REPLY = {"prompt": "Go", "max_tokens": 4000, "ignore_eos": True, "logprobs": 20}
SECRET = "My card is 4929817305562148."
# Besides shorter waits, a fault that nothing foresees, and a count of the tokens that ran.
PATCH = """
from lora_graph.runtime.api import Model
from lora_graph.runtime.engine.runner import Runner
from lora_graph.runtime.server import limits, log
limits.STALL_SECONDS, request, run = 3, Model.request, Runner.run
def faulty(self, prompt, options, *more, **named):
    if options.seed == 13 and self.transport.process == self.transport.processes - 1:
        raise KeyError("what the user wrote")
    return request(self, prompt, options, *more, **named)
def counted(self, pool, step, *more, **named):
    for row in step.rows:
        if self.transport.process == 0 and list(row.tokens[:100]) == [7] * 100:
            log.record("prefill")
    return run(self, pool, step, *more, **named)
Model.request, Runner.run = faulty, counted
"""


@pytest.fixture(scope="module")
def server(llama):
    flags = ["--max-queue", 24, "--max-connections", 64, "--request-memory-mb", 64]
    keys = {"LORA_GRAPH_API_KEYS": "secret, other"}
    with serving(llama.bundle, *flags, env=keys, first=PATCH) as process:
        yield process
        assert "failure" not in {line["event"] for line in log_of(process)}


def usage(server, text, chat, key="secret", **more):
    given = {"messages": [{"role": "user", "content": text}]} if chat else {"prompt": text}
    path, headers = f"/v1/{'chat/' * chat}completions", {"Authorization": f"Bearer {key}"}
    return json.load(call(server, path, given | {"max_tokens": 1} | more, headers))["usage"]


def cached(*given, **named):
    return usage(*given, **named)["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.parametrize("chat", [False, True])
def test_a_guess_at_part_of_a_prompt_shows_nothing(server, chat):
    cached(server, SECRET, chat)
    for known in (11, 12, 19, 26):
        # It is still held, and whoever has all of it learns nothing by reusing it.
        assert cached(server, SECRET, chat) >= len(SECRET) - 1
        guesses = [cached(server, f"{SECRET[:known]}{digit}?", chat) for digit in range(10)]
        assert len(set(guesses)) == 1
    assert cached(server, SECRET, chat, key="other") == 0


def test_metrics_do_not_tell_which_planted_guess_a_prompt_began_with(server):
    cached(server, "PIN 7", chat=False)
    before = metric(server, "cached_tokens_total")
    assert cached(server, "PIN 7301", chat=False) >= 5
    assert metric(server, "cached_tokens_total") == before


@pytest.mark.parametrize("label", ["cache_salt", "prompt_cache_key"])
def test_only_a_shared_label_under_one_key_reuses_any_prefix(server, label):
    def reused(ending, **more):
        return cached(server, f"A long document. {ending}", False, **more)

    before = metric(server, "cached_tokens_total")
    assert reused("Who?", **{label: "ours"}) == 0
    assert reused("Is it?", **{label: "ours"}) == 17
    assert metric(server, "cached_tokens_total") == before + 17
    assert reused("Can it?", **{label: "theirs"}) == 0
    assert reused("May it?", key="other", **{label: "ours"}) == 0
    assert reused(label, user="ours", safety_identifier="ours") == 0


def test_no_new_tokens_fit_after_a_prompt_as_long_as_the_context(server):
    full = {"prompt": [5] * 4096}
    reply = json.load(call(server, "/v1/completions", full | {"max_tokens": 0}))
    assert (reply["choices"][0]["text"], reply["choices"][0]["finish_reason"]) == ("", "length")
    assert call(server, "/v1/completions", full).status == 400
    assert call(server, "/v1/completions", SMALL).status == 200


@pytest.mark.parametrize("ranks", [None, 2])
def test_a_request_fails_alone_whatever_it_raises_and_the_log_has_no_prompt(llama, ranks):
    flags = ["--api-key", "other", "--api-key", "secret", "--kv-cache-mb", 1]
    with serving(llama.bundle, *flags, ranks=ranks, first=PATCH) as server:
        assert call(server, "/v1/completions", {"prompt": SECRET, "seed": 13}).status == 500
        assert call(server, f"/v1/4929817305562148?{SECRET[11:]}").status == 404
        assert call(server, "/v1/completions", {"prompt": "a", "model": SECRET}).status == 404

        # The memory budget is under the context. It cuts a default, and refuses what was asked.
        longest = json.load(call(server, "/v1/models/bundle"))["max_model_len"]
        assert longest < 4096
        words = "a" * (longest - 60)
        assert (
            usage(server, words, True, max_tokens=None, ignore_eos=True)["total_tokens"] == longest
        )
        assert call(server, "/v1/completions", {"prompt": words, "max_tokens": 61}).status == 400

        reply = call(server, "/v1/completions", {"prompt": [7] * 200, "n": 16, "max_tokens": 2})
        assert len(json.load(reply)["choices"]) == 16
        log = log_of(server)
    assert [line["event"] for line in log].count("prefill") == 1
    requests = [line for line in log if line["event"] == "request"]
    assert [line["status"] for line in requests] == [500, 404, 404, 200, 200, 400, 200]
    last = {
        "id": reply.getheader("x-request-id"),
        "key": 2,
        "model": "bundle",
        "prompt_tokens": 200,
    }
    assert requests[-1].items() >= last.items()
    assert not any(words in json.dumps(log) for words in ("49298173", "user wrote", "secret"))


def test_a_client_that_never_reads_is_dropped(server):
    cancelled = metric(server, 'requests_total{status="499"}')
    with connect(server, LARGE_REPLY | {"stream": True}):
        wait_until(lambda: metric(server, 'requests_total{status="499"}') > cancelled)
        wait_until_idle(server)
    assert metric(server, "request_bytes") == 0


def test_a_large_reply_is_made_only_as_it_is_read(server):
    asked = LARGE_REPLY | {"prompt": [9] * 2000, "max_tokens": 0, "echo": True, "n": 2}
    reply = call(server, "/v1/completions", asked)
    assert reply.getheader("transfer-encoding") == "chunked"
    assert call(server, "/health").status == 200
    choices = json.load(reply)["choices"]
    assert [len(choice["logprobs"]["top_logprobs"]) for choice in choices] == [2000, 2000]


def test_logprobs_count_against_the_memory_for_requests(server):
    refused = call(server, "/v1/completions", LARGE_REPLY | {"n": 16})
    assert refused.status == 400
    assert "the server allows 64" in json.load(refused)["error"]["message"]
    with connect(server, LARGE_REPLY | {"n": 4}):
        wait_until(lambda: metric(server, "request_bytes"))
        assert call(server, "/v1/completions", LARGE_REPLY | {"n": 4}).status == 429
        assert call(server, "/v1/completions", SMALL).status == 200
    wait_until_idle(server)


def test_large_bodies_count_in_the_queue_until_their_clients_leave(server):
    with ExitStack() as uploads:
        for _ in range(30):
            uploads.enter_context(connect(server, b" " * 4_000_000, length=4 << 20))
        assert 0 < metric(server, "requests_waiting") <= 17
        assert metric(server, "body_bytes") <= 64 << 20
        assert metric(server, 'requests_total{status="429"}') > 0
        assert call(server, "/v1/completions", SMALL).status == 200
    wait_until_idle(server)
    assert metric(server, "body_bytes") == 0


def test_abandoned_bodies_are_not_tokenised(llama):
    stuck = """
import time
from lora_graph.runtime.server import log
from lora_graph.runtime.server.endpoints.completions import CompletionAsk
parse = CompletionAsk.parse
def slow(body):
    while len(body) > 1e6 and not __import__("os").path.exists("{}"):
        time.sleep(0.01)
    log.record("parsed", size=len(body))
    return parse(body)
CompletionAsk.parse = slow
""".format(go := llama.bundle.parent / "go")
    with serving(llama.bundle, first=stuck) as server:
        for _ in range(30):
            connect(server, {"prompt": "a" * 4_000_000}).close()
        assert call(server, "/v1/completions", SMALL | {"prompt": [5] * 4000}).status == 200
        wait_until_idle(server)
        go.touch()
        assert len([line for line in log_of(server) if line.get("size", 0) > 1e6]) <= 1


def test_a_body_that_stalls_is_refused(server):
    with connect(server, b"{", length=10) as connection:
        assert connection.recv(12) == b"HTTP/1.1 408"


def test_idle_connections_give_way_to_a_new_one(server):
    with ExitStack() as stack:
        oldest, *_ = (stack.enter_context(connect(server)) for _ in range(70))
        assert call(server, "/v1/completions", SMALL).status == 200
        assert oldest.recv(1) == b""


def test_the_drain_has_a_limit_and_tells_the_clients_that_it_cuts_short(llama):
    with serving(llama.bundle, "--drain-seconds", 0) as server:
        endless = LARGE_REPLY | {"stream": True, "n": 4}
        with connect(server, endless), connect(server, endless | {"stream": False}) as whole:
            stream = call(server, "/v1/completions", endless | {"logprobs": None})
            wait_until(lambda: metric(server, "requests_running") == 12)
            server.send_signal(signal.SIGTERM)
            assert stream.read().endswith(b'"code":"server_stopping"}}\n\ndata: [DONE]\n\n')
            assert whole.recv(12) == b"HTTP/1.1 503"
            assert server.wait(60) == 0
