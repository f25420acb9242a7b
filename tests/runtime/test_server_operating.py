"""Probes, and kept adapters that change under a running server."""

import json
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import tiny
from calling import call, log_of, metric, wait_until
from running import greedy, rank_processes, serving

import lora_graph
from lora_graph.runtime.server.host import Http, claim_address
from lora_graph.runtime.server.limits import Settings
from lora_graph.runtime.server.signals import Signals

PROMPT = [5, 9, 40]


def test_a_server_that_is_loading_is_alive_but_not_ready():
    with claim_address("127.0.0.1", 0) as listener, ThreadPoolExecutor(1) as thread:
        server = SimpleNamespace(url=f"http://127.0.0.1:{listener.getsockname()[1]}")
        with Http(Settings("model"), Signals()).running(listener) as http:
            assert call(server, "/health/live").status == 200
            assert call(server, "/health/ready").status == 503
            early = thread.submit(call, server, "/v1/models")
            wait_until(lambda: early.running() and http.server_state.tasks)
        assert early.result().status == 503  # It waited, and loading failed.


@pytest.mark.parametrize("ranks", [None, 2])
def test_sighup_brings_in_changed_adapters_and_loses_no_request(llama, loaded, tmp_path, ranks):
    bundle, poet = shutil.copytree(llama.bundle, tmp_path / "bundle"), tiny.adapt(llama.base, 5)
    source = tiny.save(poet, tmp_path / "poet", base=llama.bundle.parent / "base")

    def ask(model, count=8, **more):
        asked = {"model": model, "prompt": PROMPT, "temperature": 0, "ignore_eos": True}
        return call(server, "/v1/completions", asked | {"max_tokens": count} | more)

    def answers_as(model, reference):
        reply = json.load(ask(model))
        assert reply["choices"][0]["text"] == loaded.tokenizer.decode(greedy(reference, PROMPT, 8))
        return reply["system_fingerprint"]

    def versions():
        return {x["id"]: x["version"] for x in json.load(call(server, "/v1/models"))["data"][1:]}

    def reload(outcome, process, number=signal.SIGHUP):
        before = metric(server, name := f'reloads_total{{outcome="{outcome}"}}')
        process.send_signal(number)
        wait_until(lambda: metric(server, name) > before)

    with serving(bundle, ranks=ranks) as server:
        assert call(server, "/health/live").status == call(server, "/health/ready").status == 200
        last_rank = rank_processes(server)[1] if ranks else server
        old, first = answers_as("pirate", llama.pirate), versions()
        lora_graph.refit(bundle, keep_adapters={"pirate": source, "poet": source}, out=bundle)
        running = ask("pirate", 600, stream=True)
        reload("done", last_rank)
        *chunks, _ = (line[6:] for line in running.read().splitlines() if line)
        [before] = loaded.complete([PROMPT], max_new_tokens=600, ignore_eos=True, adapter="pirate")
        assert "".join(json.loads(x)["choices"][0]["text"] for x in chunks) == before.text
        assert answers_as("pirate", poet) != old == json.loads(chunks[-1])["system_fingerprint"]
        second = versions()
        assert second["pirate"] == second["poet"] != first["pirate"]
        assert metric(server, f'adapter_info{{name="poet",version="{second["poet"]}"}}') == 1

        good = bundle.rename(tmp_path / "good")
        shutil.copytree(good, bundle)
        manifest = json.loads((bundle / "manifest.json").read_text())
        (bundle / "rank1" / manifest["kept_adapters"]["poet"]["file"]).write_bytes(b"cut short")
        reload("refused", last_rank)
        assert versions() == second
        answers_as("poet", poet)

        shutil.rmtree(bundle)
        lora_graph.refit(good, drop_adapters=["poet"], out=bundle)
        reload("done", server, signal.SIGUSR1)
        assert ask("poet").status == 404
        assert list(versions()) == ["pirate"]
        answers_as("bundle", llama.base)
        refusals = [line for line in log_of(server) if line.get("outcome") == "refused"]
    assert "cut short" in refusals[0]["cause"]
