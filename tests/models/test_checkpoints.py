"""Checkpoints open as from_pretrained opens them, without their weights being read."""

import json
import subprocess
import sys

import httpx2
import huggingface_hub
import pytest
import safetensors.torch
import tiny
import torch
import transformers
from bitsandbytes.functional import _convert_weight_packed_for_cpu
from opened import assert_computes, edit_json, edit_tensors, four_bit

from lora_graph.errors import InputError
from lora_graph.models.opening import open_source, reopen
from lora_graph.weights import read as reading

IDS = tiny.ids()
SMALL = {"intermediate_size": 32}
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def assert_opens_as_pretrained(folder, source):
    loaded = type(source.module).from_pretrained(folder, dtype=torch.float32)
    expected = dict(loaded.named_parameters(remove_duplicate=False))
    expected |= loaded.named_buffers(remove_duplicate=False)
    assert source.weights.keys() == expected.keys()
    for path, tensor in expected.items():
        assert torch.equal(reading.read(source.weights[path]), tensor), path


@pytest.fixture
def folder(tmp_path):
    return tiny.save(tiny.model(), tmp_path / "model")


@pytest.mark.parametrize(
    "model_type",
    ["gpt2", "gpt_neox", "mixtral", "qwen2_moe", "olmoe", "phimoe", "gemma3_text", "opt"],
)
def test_keys_follow_transformers_and_no_weight_is_read(model_type, tmp_path, monkeypatch):
    tiny.save(tiny.model(model_type, **SMALL).bfloat16(), tmp_path, max_shard_size="100KB")
    with monkeypatch.context() as patched:
        patched.setattr(reading, "_fetch", None)
        source = open_source(tmp_path)
    assert_opens_as_pretrained(tmp_path, source)
    assert source.causal_lm and source.tokenizer is None


@pytest.mark.parametrize("zipped", [True, False])
def test_pickled_checkpoint(zipped, tmp_path):
    model = tiny.model(tie_word_embeddings=True)
    model.config.save_pretrained(tmp_path)
    file = tmp_path / "pytorch_model.bin"
    torch.save(model.state_dict(), file, _use_new_zipfile_serialization=zipped)
    source = open_source(tmp_path)
    assert_computes(source, tiny.logits(model, IDS), input_ids=IDS)
    assert source.weights["lm_head.weight"] == source.weights["model.embed_tokens.weight"]
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(InputError, match="cut short"):
        open_source(tmp_path)


@pytest.mark.parametrize("named", ["other.safetensors", "parts/other.safetensors.index.json"])
def test_the_file_that_transformers_weights_names_is_read(named, folder):
    other = tiny.save(tiny.model(seed=5), folder / "parts", max_shard_size="500KB")
    shards = json.loads((other / "model.safetensors.index.json").read_text())["weight_map"]
    index = {"metadata": {}, "weight_map": {key: f"parts/{file}" for key, file in shards.items()}}
    (other / "other.safetensors.index.json").write_text(json.dumps(index))
    safetensors.torch.save_model(tiny.model(seed=6), folder / "other.safetensors")
    edit_json(folder / "config.json", transformers_weights=named)
    assert_opens_as_pretrained(folder, open_source(folder))


def test_shards_in_a_subfolder_are_read_and_pinned(tmp_path):
    tiny.save(tiny.model(), tmp_path, max_shard_size="500KB")
    index = tmp_path / "model.safetensors.index.json"
    (tmp_path / "shards").mkdir()
    shards = [f.rename(tmp_path / "shards" / f.name) for f in [*tmp_path.glob("*.safetensors")]]
    index.write_text(index.read_text().replace('"model-0', '"shards/model-0'))
    source = open_source(tmp_path)
    assert_opens_as_pretrained(tmp_path, source)
    edit_tensors(shards[0], lambda tensors: {key: -value for key, value in tensors.items()})
    with pytest.raises(InputError, match="has changed"):
        reopen(source.model)
    index.write_text(index.read_text().replace("shards/", "../"))
    with pytest.raises(InputError, match="lies outside"):
        open_source(tmp_path)


def test_missing_weight_is_refused_not_random(folder):
    edit_tensors(folder / "model.safetensors", lambda t: {k: t[k] for k in t if "lm_head" not in k})
    with pytest.raises(InputError, match=r"lacks lm_head\.weight"):
        open_source(folder)


def test_unused_layer_is_noted(folder):
    edit_json(folder / "config.json", num_hidden_layers=1)
    assert "model.layers.1" in open_source(folder).notes[0]


def test_missing_expert_is_refused(tmp_path):
    tiny.save(tiny.model("mixtral", **SMALL), tmp_path)
    edit_tensors(tmp_path / "model.safetensors", lambda t: {k: t[k] for k in t if "3.w1" not in k})
    with pytest.raises(InputError, match="gate_up_proj"):
        open_source(tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"intermediate_size": 64}, "do not fit its config.json"),
        ({"hidden_size": "wide"}, "config.json"),
        ({"model_type": "next_years"}, "next_years"),
        ({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}, "code of its own"),
        ({"model_type": "t5"}, "encoder-decoder"),
    ],
)
def test_config_is_refused(change, message, folder):
    edit_json(folder / "config.json", **change)
    with pytest.raises(InputError, match=message):
        open_source(folder)


def test_cut_short_and_absent_shards(tmp_path):
    tiny.save(tiny.model(), tmp_path, max_shard_size="500KB")
    shard = next(tmp_path.glob("model-00002*"))
    shard.write_bytes(shard.read_bytes()[:-1])
    with pytest.raises(InputError, match=f"{shard.name} is cut short"):
        open_source(tmp_path)
    shard.unlink()
    with pytest.raises(InputError, match=f"lacks {shard.name}"):
        open_source(tmp_path)


def test_wrong_names_are_refused_without_torch(tmp_path):
    script = f"""
import sys
from lora_graph.errors import InputError
from lora_graph.models.opening import open_source
for name in {[str(tmp_path), str(tmp_path / "absent"), __file__, "no such model"]!r}:
    try:
        open_source(name)
    except InputError as error:
        assert name in str(error)
    else:
        sys.exit(name)
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A hub of one repository, whose files are in `hub.served`; it notes what is fetched."""

    class Hub:
        served, cache, fetched = tmp_path / "served", tmp_path / ("c0ffee" + "0" * 34), []

    def download(repo, file, revision):
        Hub.fetched.append((file, revision))
        (Hub.cache / file).parent.mkdir(parents=True, exist_ok=True)
        (Hub.cache / file).write_bytes((Hub.served / file).read_bytes())

    def snapshot(repo, revision, allow_patterns):
        if (Hub.served / allow_patterns).exists():
            download(repo, allow_patterns, revision)
        return Hub.cache

    def tree(repo, revision):
        files = [f.relative_to(Hub.served) for f in Hub.served.rglob("*") if f.is_file()]
        return [huggingface_hub.RepoFile(path=str(file), size=1, oid="") for file in files]

    Hub.cache.mkdir()
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot)
    monkeypatch.setattr(huggingface_hub, "get_cached_repo_tree", tree)
    return Hub


COMPRESSED = {"quant_method": "compressed-tensors", "config_groups": {"all": {"weights": {"a": 1}}}}


@pytest.mark.parametrize(
    ("how", "named"),
    [
        ({"quant_method": "hqq"}, "HQQ"),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, "8 bits"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "marlin"),
        ({"quant_method": "awq", "version": "GEMV"}, "gemv"),
        ({"quant_method": "fp8", "weight_block_size": "wide"}, "not valid"),
        (COMPRESSED | {"format": "marlin-24"}, "marlin-24"),
        (COMPRESSED | {"format": "int-quantized", "transform_config": {"u": 1}}, "transforms"),
        (None, "hf_quant_config.json"),
    ],
)
def test_other_quantised_bases_are_refused_before_a_weight_is_fetched(how, named, hub):
    tiny.save(tiny.model(num_hidden_layers=1), hub.served)
    (hub.served / "hf_quant_config.json").write_text("{}")
    edit_json(hub.served / "config.json", quantization_config=how)
    with pytest.raises(InputError, match=f"{named}.*Name the unquantised model"):
        open_source("owner/model")
    assert hub.fetched == [("config.json", None)]


def test_hub_adapter_at_a_revision(hub, folder):
    adapted = tiny.adapt(tiny.model())
    tiny.save(adapted, hub.served, base=folder)
    source = open_source(adapter="owner/adapter@v2")
    assert_computes(source, tiny.logits(adapted, IDS), input_ids=IDS)
    commit = hub.cache.name
    assert (source.adapter.name, source.adapter.commit) == ("owner/adapter", commit)
    assert hub.fetched == [("adapter_config.json", "v2"), ("adapter_model.safetensors", commit)]


def test_hub_adapter_in_a_subfolder(hub, folder):
    adapted = tiny.adapt(tiny.model())
    tiny.save(adapted, hub.served / "runs/sft", base=folder)
    for name in ("owner/adapters", "owner/adapters/runs/sft@v2"):
        source = open_source(adapter=name)
        assert_computes(source, tiny.logits(adapted, IDS), input_ids=IDS)
    assert reopen(source.model, source.adapter).adapter.name == "owner/adapters/runs/sft"
    tiny.save(adapted, hub.served / "dpo", base=folder)
    with pytest.raises(InputError, match="owner/adapters/dpo, owner/adapters/runs/sft"):
        open_source(adapter="owner/adapters")
    with pytest.raises(InputError, match="no folder rl"):
        open_source(adapter="owner/adapters/rl")


@pytest.mark.parametrize(
    ("status", "code", "message"),
    [
        (404, "RevisionNotFound", "no such revision"),
        (403, "GatedRepo", "gated.*hf auth login"),
        (404, "RepoNotFound", "no such repository"),
        (None, None, "offline mode is on"),
    ],
)
def test_the_hub_s_errors_have_their_own_causes(status, code, message, tmp_path, monkeypatch):
    def answer(request):
        if status is None:
            raise huggingface_hub.errors.OfflineModeIsEnabled
        return httpx2.Response(status, headers={"X-Error-Code": code})

    client = httpx2.Client(transport=httpx2.MockTransport(answer))
    monkeypatch.setattr(huggingface_hub.hf_api, "get_session", lambda: client)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", status is None)
    with pytest.raises(InputError, match=message) as refusal:
        open_source("owner/model@v9")
    assert ("login" in str(refusal.value)) == (code in ("GatedRepo", "RepoNotFound"))


def test_real_hub_model_is_pinned_by_commit():
    source = open_source(f"{SMOL}@main")
    assert (source.model.kind, source.model.name, len(source.model.commit)) == ("hub", SMOL, 40)
    assert (source.stop_tokens, source.context) == ([2], 8192)
    chat = [{"role": "user", "content": "Hé, 12 cats!"}]
    theirs = transformers.AutoTokenizer.from_pretrained(SMOL)
    assert source.tokenizer.apply_chat_template(chat) == theirs.apply_chat_template(chat)
    assert reopen(source.model).weights["lm_head.weight"] == source.weights["lm_head.weight"]


@pytest.mark.parametrize(("nested", "storage"), [(False, "bfloat16"), (True, "uint8")])
def test_four_bit_base_is_the_model_that_was_trained(nested, storage, tmp_path):
    trained, adapter, twin = four_bit(tmp_path, nested, storage, use_dora=nested)
    expected = tiny.logits(twin, IDS)
    assert_computes(open_source(adapter=adapter), expected, input_ids=IDS)
    assert_computes(open_source(trained), expected, input_ids=IDS)
    # As bitsandbytes does on the first call, if the processor has AVX-512 BF16.
    weight = trained.get_decoder().layers[0].mlp.up_proj.base_layer.weight
    weight.data, _ = _convert_weight_packed_for_cpu(weight.data, weight.quant_state)
    with pytest.raises(InputError, match=r"repacked.*Pass the folder"):
        open_source(trained)
    assert str(tmp_path / "nf4") in open_source(tmp_path / "plain", adapter=adapter).notes[0]
