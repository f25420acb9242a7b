"""Memory, mixed adapters, failures, and bundles that change on disk."""

import gc
import os
import shutil
import subprocess
import sys
import weakref

import numpy as np
import pytest
import tiny
import torch
from running import greedy

import lora_graph
from lora_graph import InputError, RankError
from lora_graph.runtime import Options, load
from lora_graph.runtime.execute.ranks import Ranks

PROMPTS = [tiny.ids(1, length, seed=length)[0].tolist() for length in (3, 9, 1, 12, 7)]


def submit(model, prompt, **options):
    request = model.request(prompt, Options(**{"max_new_tokens": 8, "ignore_eos": True} | options))
    model.engine.add(request)
    return request


def drain(model):
    while model.engine.busy:
        model.advance()


@pytest.mark.parametrize(("model_type", "ranks"), [("llama", 2), ("qwen2_moe", 1)])
def test_one_step_mixes_adapters_of_any_rank_and_targets(tmp_path, model_type, ranks):
    base = tiny.model(model_type)
    folder = tiny.save(base, tmp_path / "base")
    shared = ["shared_expert.up_proj" if "moe" in model_type else "up_proj"]
    tuned = {
        None: base,
        "narrow": tiny.adapt(base, r=2, target_modules=["v_proj", "o_proj", "lm_head"]),
        "wide": tiny.adapt(base, seed=2, r=6, target_modules=["q_proj", "v_proj", *shared]),
    }
    kept = {x: tiny.save(tuned[x], tmp_path / x, base=folder) for x in ("narrow", "wide")}
    lora_graph.compile(folder, keep_adapters=kept, ranks=ranks, out=tmp_path / "b", verify=False)
    with load(tmp_path / "b", threads=1) as model:
        for names in (["narrow", None, "wide", "wide", None], ["wide", "narrow", None, "narrow"]):
            steps = model.runner.steps
            asks = list(zip(PROMPTS, names, strict=False))
            requests = [submit(model, prompt, adapter=name) for prompt, name in asks]
            drain(model)
            assert model.runner.steps - steps <= 9
            for request, (prompt, name) in zip(requests, asks, strict=True):
                assert request.tokens == prompt + greedy(tuned[name], prompt, 8)


def test_a_request_waits_for_memory_and_one_that_could_never_fit_is_refused(llama, loaded):
    with load(llama.bundle, threads=1, kv_cache_mb=1) as model:
        assert model.engine.longest == 1024  # 2 layers of keys and values, each 64 floats wide
        with pytest.raises(InputError, match=r"1025 tokens.*1 MB holds 1024.*--kv-cache-mb"):
            model.generate([[5] * 1000], 25)
        requests = [submit(model, prompt * 40) for prompt in PROMPTS]
        model.advance()
        assert model.engine.running == 2
        drain(model)
    for request, prompt in zip(requests, PROMPTS, strict=True):
        assert request.tokens[-8:] == loaded.generate([prompt * 40], 8, ignore_eos=True)[0]


class Rerun(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = torch.nn.Embedding(128, 16), torch.nn.Linear(16, 128)

    def forward(self, input_ids):
        x = self.table(input_ids)
        return self.head((x @ x.mT).softmax(-1) @ x)


def test_a_model_with_no_cache_and_no_context_gets_a_limit_from_the_budget(compiled):
    with compiled(Rerun(), (torch.tensor(tiny.ids()),), ranks=1, kv_cache_mb=16) as model:
        assert 500 < model.engine.longest <= 1448  # Two matrices of scores are alive at once.
        with pytest.raises(InputError, match="memory budget of 16 MB"):
            model.generate([[5] * 5000], 1)


def test_a_request_that_breaks_a_step_or_its_own_choice_fails_alone(llama, loaded, monkeypatch):
    run = Ranks.run

    def choking_on_99(ranks, feeds, *arguments, **options):
        if (feeds["input_ids"] == 99).any():
            raise RuntimeError("no such row")
        return run(ranks, feeds, *arguments, **options)

    def broken(*_):
        raise ZeroDivisionError

    expected = [prompt + greedy(llama.base, prompt, 8) for prompt in ([1, 2], [3, 4])]
    with load(llama.bundle, threads=1) as model:
        monkeypatch.setattr(Ranks, "run", choking_on_99)
        first, bad, worse, last = (submit(model, x) for x in ([1, 2], [99] * 12, [5], [3, 4]))
        worse.processors = [broken]
        drain(model)
    assert [first.tokens, last.tokens] == expected
    assert isinstance(bad.error, RankError) and "no such row" in str(bad.error)
    assert "ZeroDivisionError" in str(worse.error)


def test_equal_prompts_are_read_once_and_sampled_apart(llama, loaded):
    prompt, steps = tiny.ids(1, 600)[0].tolist(), loaded.runner.steps
    answers = loaded.generate([prompt] * 8, 4, temperature=2, ignore_eos=True, speculate=False)
    assert loaded.runner.steps - steps <= 3 + 4
    assert len(set(map(tuple, answers))) == 8
    assert loaded.generate([prompt] * 3, 4, ignore_eos=True) == [greedy(llama.base, prompt, 4)] * 3


@pytest.mark.parametrize(("length", "new"), [(300, 0), (5, 3), (1, 0)])
def test_a_prompts_logprobs_are_the_eager_models(llama, loaded, length, new):
    prompt = tiny.ids(1, length)[0].tolist()
    answers = loaded.complete([prompt] * 2, max_new_tokens=new, prompt_logprobs=True, logprobs=1)
    rows = torch.tensor(tiny.logits(llama.base, [prompt])[0, :-1]).log_softmax(-1)
    for answer in answers:
        assert answer.tokens == greedy(llama.base, prompt, new)
        assert [list(x.top) for x in answer.prompt_logprobs] == rows.argmax(-1)[:, None].tolist()
        scores = [x.logprob for x in answer.prompt_logprobs]
        np.testing.assert_allclose(scores, rows[range(length - 1), prompt[1:]], atol=1e-4)


def test_a_loaded_model_stays_one_export_until_it_reloads_its_adapters(llama, tmp_path):
    bundle, prompt = shutil.copytree(llama.bundle, tmp_path / "bundle"), PROMPTS[1]
    base, other = llama.bundle.with_name("base"), tiny.adapt(llama.base, seed=7)
    kept = {"pirate": tiny.save(other, tmp_path / "other", base=base)}
    with load(bundle, threads=1, prefix_cache_mb=1) as model:
        version = model.adapters["pirate"].version
        lora_graph.refit(bundle, keep_adapters=kept, out=bundle, verify=False)
        old = submit(model, prompt, adapter="pirate")
        model.advance()
        model.reload_adapters()
        new = submit(model, prompt, adapter="pirate")
        drain(model)
        assert old.tokens == prompt + greedy(llama.pirate, prompt, 8)
        assert new.tokens == prompt + greedy(other, prompt, 8) != old.tokens
        assert model.adapters["pirate"].version != version
        lora_graph.compile(out=bundle, verify=False)
        with pytest.raises(InputError, match="another export"):
            model.reload_adapters()
        assert model.tokenizer.encode("Hi") == tiny.tokenizer().encode("Hi")
        assert model.generate([prompt], 8, adapter="pirate") == [new.tokens[-8:]]


def test_a_reload_frees_the_adapters_that_it_replaces(llama):
    with load(llama.bundle, threads=1) as model:
        model.generate([[5]], 2, adapter="pirate")
        replaced = weakref.ref(model.adapters["pirate"])
        model.reload_adapters()
        gc.collect()
        assert replaced() is None


def test_a_first_kept_adapter_can_come_and_go_under_a_loaded_model(llama, tmp_path):
    bundle, prompt = tmp_path / "bundle", PROMPTS[1]
    lora_graph.refit(llama.bundle, drop_adapters=["pirate"], out=bundle)
    assert not list(bundle.rglob("kept-*")) + list(bundle.rglob("*adapter-*"))
    with load(bundle, threads=1) as model:
        running = submit(model, prompt)
        model.advance()
        lora_graph.refit(bundle, keep_adapters={"a": llama.bundle.with_name("pirate")}, out=bundle)
        model.reload_adapters()
        assert model.generate([prompt], 8, adapter="a") == [greedy(llama.pirate, prompt, 8)]
        assert running.tokens == prompt + greedy(llama.base, prompt, 8)
        with pytest.raises(InputError, match="no adapter 'b' to drop; it has a"):
            lora_graph.refit(bundle, drop_adapters=["b"], out=bundle)


def test_a_bundle_of_links_loads_as_in_the_hubs_cache(llama, loaded, tmp_path):
    (blobs := tmp_path / "blobs").mkdir()
    for number, file in enumerate(x for x in llama.bundle.rglob("*") if x.is_file()):
        link = tmp_path / "snapshots" / "main" / file.relative_to(llama.bundle)
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(os.path.relpath(shutil.copy(file, blobs / str(number)), link.parent))
    with load(tmp_path / "snapshots" / "main", threads=1) as model:
        assert model.generate(PROMPTS, 4) == loaded.generate(PROMPTS, 4)


@pytest.mark.parametrize("given", [None, "0"])
def test_telemetry_is_off_unless_asked_for_and_no_protobuf_is_loaded(llama, tmp_path, given):
    script = (
        "import os, sys; from lora_graph.runtime import load; print(os.environ[sys.argv[2]]);"
        "load(sys.argv[1]).generate([[1]], 2);"
        "assert not [name for name in sys.modules if 'protobuf' in name]"
    )
    name = "ORT_DISABLE_TELEMETRY"
    env = {key: x for key, x in os.environ.items() if key != name and not key.startswith("XDG")}
    env["HOME"] = str(tmp_path)
    if given:  # Only read it back: ONNX Runtime must not start with it on.
        env[name], script = given, "import os, sys, lora_graph; print(os.environ[sys.argv[2]])"
    command = [sys.executable, "-c", script, llama.bundle, name]
    assert subprocess.check_output(command, env=env, text=True).strip() == (given or "1")
    assert list(tmp_path.iterdir()) == []
