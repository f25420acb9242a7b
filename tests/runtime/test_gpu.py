"""Bundles for GPUs on WebGPU. A software adapter will do: docs/gpu.md says how to get one."""

import json
import os
import shutil
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import tiny
import torch
import transformers
from placement import misplaced
from running import LIGHT_CLI, MPIEXEC, finished, greedy

import lora_graph
from lora_graph.errors import InputError, RankError, VerificationError
from lora_graph.runtime import load
from lora_graph.runtime.cache.pool import Pool
from lora_graph.runtime.execute.device import Device, DeviceArray
from lora_graph.runtime.execute.gpus import WebGpu

# Alike at the start, repetitive, long enough for another attention kernel, and of one token.
PROMPTS = [[5, 6, 7, 8, 9], [5, 6, 7, 8, 3, 4], [4, 5, 6] * 4, tiny.ids(1, 70)[0].tolist(), [7]]
DELTA = {"linear_key_head_dim": 16, "linear_value_head_dim": 8, "linear_num_key_heads": 2}
HYBRID = {"layer_types": ["linear_attention", "full_attention"], "linear_num_value_heads": 4}


def export(model, out, **options):
    lora_graph.compile(model, out=out, target="gpu", **{"ranks": 1, "verify": False} | options)
    return out


def on_gpu(bundle, **options):
    return load(bundle, threads=1, provider="webgpu", **options)


def left_to_the_cpu(model):
    (((stage,), _),) = model.runner.ranks._schedule
    return misplaced(model.runner.ranks.device.gpu, stage.session._model_path)


@pytest.fixture(scope="module", autouse=True)
def builtin(tmp_path_factory):
    """The built-in model's bundle, which shows whether there is an adapter."""
    bundle = export(None, tmp_path_factory.mktemp("builtin") / "bundle")
    try:
        on_gpu(bundle).close()
    except InputError as error:
        if not any(x in str(error) for x in ("no provider", "no device", "no adapter")):
            raise
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"No WebGPU: {error}")
    return bundle


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """At two ranks, verified, with two kept adapters."""
    folder = tmp_path_factory.mktemp("llama")
    base = tiny.model(max_position_embeddings=1024)
    models = {None: base, "a": tiny.adapt(base), "b": tiny.adapt(base, seed=2, r=2)}
    saved = tiny.save(base, folder / "base", tiny.tokenizer())
    kept = {name: tiny.save(models[name], folder / name, base=saved) for name in "ab"}
    bundle = export(str(saved), folder / "bundle", ranks=2, keep_adapters=kept, verify=True)
    return SimpleNamespace(bundle=bundle, models=models, gpu=on_gpu(bundle, prefix_cache_mb=8))


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    model = tiny.model("qwen3_5_text", hidden_size=64, **HYBRID | DELTA)
    bundle = export(model, tmp_path_factory.mktemp("hybrid") / "bundle")
    return SimpleNamespace(bundle=bundle, model=model, gpu=on_gpu(bundle, prefix_cache_mb=8))


def test_unequal_prompts_give_the_models_tokens(llama):
    expected = [greedy(llama.models[None], prompt, 8) for prompt in PROMPTS]
    assert llama.gpu.generate(PROMPTS, 8, ignore_eos=True) == expected
    assert left_to_the_cpu(llama.gpu) == []


def test_drafts_and_prefixes_save_steps_and_change_no_token(llama):
    model, prompt = llama.gpu, [9, 8, 7] * 5
    expected, before = greedy(llama.models[None], prompt, 40), model.runner.steps
    assert model.generate([prompt], 40, ignore_eos=True) == [expected]
    assert model.runner.steps - before < 40
    request = model.request([*prompt, 11], lora_graph.runtime.Options(max_new_tokens=4))
    model.engine.add(request)
    while not request.finish_reason:
        model.advance()
    assert request.reused >= len(prompt)
    assert request.tokens[16:] == greedy(llama.models[None], [*prompt, 11], 4)


def test_one_batch_mixes_kept_adapters(llama):
    model, names, lengths = llama.gpu, ["a", None, "b", "a"], [3, 7, 5, 6]
    requests = [
        model.request(prompt, lora_graph.runtime.Options(max_new_tokens=n, adapter=name))
        for prompt, name, n in zip(PROMPTS, names, lengths, strict=False)
    ]
    for request in requests:
        model.engine.add(request)
    while model.engine.busy:
        model.advance()
    for request, prompt, name, n in zip(requests, PROMPTS, names, lengths, strict=False):
        assert request.tokens[len(prompt) :] == greedy(llama.models[name], prompt, n)


def test_sampling_and_logprobs_get_all_the_logits(llama):
    options = {"max_new_tokens": 5, "temperature": 1.0, "seed": 3, "logprobs": 2}
    (ours,), (theirs,) = (
        x.complete(PROMPTS[:1], **options) for x in (llama.gpu, load(llama.bundle))
    )
    assert ours.tokens == theirs.tokens
    tiny.assert_matches(*([x.logprob for x in each.logprobs] for each in (ours, theirs)))


def test_a_greedy_step_moves_only_ids_lengths_and_candidates(llama, monkeypatch):
    pieces = llama.gpu.stream([3, 9, 27], max_new_tokens=9, adapter="a", speculate=False)
    next(pieces)
    crossed, run, download = [], Device.run, Device.download

    def watched_run(device, session, feeds, outputs):
        results = run(device, session, feeds, outputs)
        crossed.extend(x for x in (*feeds.values(), *results) if not isinstance(x, DeviceArray))
        return results

    def watched_download(device, array):
        crossed.append(download(device, array))
        return crossed[-1]

    monkeypatch.setattr(Device, "run", watched_run)
    monkeypatch.setattr(Device, "download", watched_download)
    monkeypatch.delattr(Device, "upload")
    for _ in range(4):
        next(pieces)
    pieces.close()
    # The id, two lengths, the place, the count of tokens, and one candidate.
    assert [x.size for x in crossed] == [1, 1, 1, 1, 1, 3] * 4


def test_a_hybrid_matches_with_drafts_and_prefixes(hybrid):
    expected = load(hybrid.bundle).generate(PROMPTS, 10, ignore_eos=True)
    assert hybrid.gpu.generate(PROMPTS, 10, ignore_eos=True) == expected
    chat = [*PROMPTS[2], *expected[2], 4, 5]
    assert hybrid.gpu.generate([chat], 8, ignore_eos=True) == [greedy(hybrid.model, chat, 8)]
    assert left_to_the_cpu(hybrid.gpu) == []


def test_a_pool_on_the_device_holds_what_one_on_the_host_does(hybrid):
    runner, random = hybrid.gpu.runner, np.random.default_rng(0)
    pools, lengths = [Pool(runner.states, 5, 8), runner.new_pool(5, 8)], [0] * 5
    for _ in range(40):
        (first, other), length = random.integers(5, size=2).tolist(), int(random.integers(1, 9))
        match random.integers(5):
            case 0:
                shapes = {name: x.shape for name, x in pools[0].row(first, length).items()}
                row = {name: random.random(shape, np.float32) for name, shape in shapes.items()}
                sent = {name: runner.ranks.device.upload(x[None]) for name, x in row.items()}
                pools[0].fill(first, length, row), pools[1].fill(first, length, sent)
                lengths[first] = length
            case 1:
                lengths[other] = min(length, lengths[first])
                for pool in pools:
                    pool.fill(other, lengths[other], pool.row(first, lengths[first]))
            case 2:
                pools[1].bind(min(first, other), abs(first - other) + 1)
            case 3:
                pools[0].clear(first), pools[1].clear(first)
            case 4:
                pools = [pool.resized(5, 8 + length, lengths) for pool in pools]
    for index, length in enumerate(lengths):
        host, device = (pool.row(index, max(length, 1)) for pool in pools)
        assert not length or all(np.array_equal(np.asarray(device[x])[0], host[x]) for x in host)


def test_the_built_in_models_scan_runs_on_the_device(builtin):
    gpu, cpu = on_gpu(builtin), load(builtin)
    assert gpu.generate(PROMPTS, 6) == cpu.generate(PROMPTS, 6)
    assert left_to_the_cpu(gpu) == []


def test_a_mixture_of_experts_matches(tmp_path):
    model = tiny.model("mixtral", num_local_experts=20, num_hidden_layers=1, intermediate_size=32)
    gpu = on_gpu(export(model, tmp_path / "bundle"))
    assert gpu.generate(PROMPTS, 4, ignore_eos=True) == [greedy(model, x, 4) for x in PROMPTS]
    sorting = {
        "Cast",
        "Div",
        "Reshape",
        "ScatterElements",
        "TopK",
    }  # of the chosen experts' numbers
    assert set(left_to_the_cpu(gpu)) <= sorting


def test_an_encoder_matches(tmp_path):
    model = tiny.model("bert", transformers.AutoModel, num_hidden_layers=1)
    gpu, ids = on_gpu(export(model, tmp_path / "bundle", verify=True)), tiny.ids(2, 40)
    mask = np.arange(40) < [[40], [7]]
    with torch.no_grad():
        expected = model(torch.tensor(ids), torch.tensor(mask)).last_hidden_state.numpy()
    actual = gpu.run({"input_ids": ids, "attention_mask": mask.astype(int)})["last_hidden_state"]
    tiny.assert_matches(actual[mask], expected[mask])
    assert left_to_the_cpu(gpu) == []


def test_an_encoder_decoders_memory_stays_on_the_device(tmp_path):
    bundle = export(tiny.adapt(tiny.t5()), tmp_path / "bundle", verify=True)
    gpu = on_gpu(bundle)
    assert gpu.generate(PROMPTS, 6) == load(bundle).generate(PROMPTS, 6)
    gpu.engine.add(request := gpu.request(PROMPTS[0], gpu.prompts.options()))
    gpu.advance()
    assert {type(state) for state in request.memory.stack.arrays.values()} == {DeviceArray}


@pytest.mark.parametrize("precision", ["fp16", "int8", "int4"])
def test_lower_precisions_compute_in_fp16_what_the_cpu_does(tmp_path, monkeypatch, precision):
    model = tiny.adapt(tiny.model(num_hidden_layers=1, tie_word_embeddings=True))
    bundle = export(model, tmp_path / "bundle", precision=precision, verify=precision != "fp16")
    if precision == "fp16":  # It is for CUDA, which WebGPU can stand in for on so narrow a model.
        with pytest.raises(InputError, match="--precision int8 or fp32"):
            on_gpu(bundle)
        monkeypatch.delattr(WebGpu, "check_bundle")
    gpu = on_gpu(bundle)
    assert {state.dtype for state in gpu.runner.states} == {"float16"}
    tiny.assert_matches(
        gpu.logits(PROMPTS[3][:45], 42), load(bundle).logits(PROMPTS[3][:45], 42), 1e-2
    )
    assert left_to_the_cpu(gpu) == []


def test_load_catches_a_provider_that_computes_something_else(llama, monkeypatch):
    """Here every step is off alike, so only the stored probes can show it."""
    download = Device.download

    def skewed(device, array):
        values = download(device, array)
        return np.roll(values, 1, -1) if values.shape[-1] == 128 else values

    monkeypatch.setattr(Device, "download", skewed)
    with pytest.raises(VerificationError, match="WebGpuExecutionProvider"):
        on_gpu(llama.bundle)


def test_a_long_step_is_right_or_refused_with_no_limit_on_its_width(hybrid, monkeypatch):
    monkeypatch.setattr(WebGpu, "widest_step", None)
    try:
        model = on_gpu(hybrid.bundle)
    except VerificationError as refusal:
        assert "differ between one step and several" in str(refusal)
    else:
        tiny.assert_matches(
            model.logits(PROMPTS[3], 70), tiny.logits(hybrid.model, PROMPTS[3:4])[0]
        )


def test_capped_attention_is_refused(tmp_path):
    bundle = export(tiny.model("gemma2", num_hidden_layers=1), tmp_path / "bundle")
    with pytest.raises(InputError, match="caps its attention"):
        on_gpu(bundle)


def test_options_reach_the_provider(builtin):
    with pytest.raises(InputError, match="validation mode: nonsense"):
        on_gpu(builtin, provider_options={"validationMode": "nonsense"})
    with pytest.raises(InputError, match="device's number"):
        on_gpu(builtin, provider_options={"adapterIndex": "second"})


def test_an_array_too_large_for_the_device_gives_a_remedy(llama):
    with pytest.raises(RankError, match=r"too little memory.*--kv-cache-mb"):
        llama.gpu.runner.ranks.device.zeros([1 << 26, 1024], "float32")
    assert llama.gpu.generate([[5]], 2, ignore_eos=True) == [greedy(llama.models[None], [5], 2)]


RANK = """
import json, sys
from lora_graph.runtime import load
model = load(sys.argv[1], "mpi", 1, provider="webgpu", provider_options=json.loads(sys.argv[2]))
tokens = model.generate(json.loads(sys.argv[3]), 5, ignore_eos=True, adapter="b")
print(json.dumps([model.runner.ranks.device.gpu.index, tokens]) + "\\n", end="")
"""


def test_each_mpi_rank_takes_its_own_device(llama, tmp_path):
    """A software driver that is listed twice gives two adapters. One real GPU is shared."""
    env, options, devices = {}, {"adapterIndex": 0}, [0, 0]
    if (driver := os.environ.get("VK_DRIVER_FILES")) and os.path.isfile(driver):  # noqa: PTH113
        env = {"VK_DRIVER_FILES": f"{driver}:{shutil.copy(driver, tmp_path)}"}
        options, devices = {}, [0, 1]
    arguments = llama.bundle, json.dumps(options), json.dumps(PROMPTS[:3])
    result = finished(MPIEXEC, "-n", 2, sys.executable, "-c", RANK, *arguments, env=env)
    assert result.returncode == 0, result.stderr
    expected = [greedy(llama.models["b"], prompt, 5) for prompt in PROMPTS[:3]]
    assert sorted(map(json.loads, result.stdout.splitlines())) == [[x, expected] for x in devices]


def test_too_few_devices_give_a_remedy(llama):
    flags = ["--provider", "webgpu", "--provider-option", "adapterIndex=99"]
    flags += ["--transport", "mpi", "--prompt", "hi"]
    result = finished(MPIEXEC, "-n", 2, *LIGHT_CLI, "generate", llama.bundle, *flags)
    assert result.returncode == 2
    assert "has no device 99" in result.stderr and "adapterIndex=0" in result.stderr
    assert "Traceback" not in result.stderr
