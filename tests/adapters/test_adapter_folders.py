"""Adapter folders as trainers leave them, and folders that are not what they should be."""

import codecs
import copy
import json
import shutil

import peft
import pytest
import safetensors.torch
import tiny
import torch
import transformers
from opened import TABLES, assert_computes, edit_json, edit_tensors, grown

from lora_graph.adapters import save_adapter
from lora_graph.errors import InputError
from lora_graph.models import builtin
from lora_graph.models.opening import open_source, reopen
from lora_graph.nn import LoRALinear

IDS = tiny.ids()
WEIGHTS = "adapter_model.safetensors"
KEY = "base_model.model.model.layers.1.mlp.up_proj.lora_B.weight"


@pytest.fixture(scope="module")
def model():
    return tiny.model()


@pytest.fixture(scope="module")
def adapted(model):
    return tiny.adapt(model, target_modules=tiny.PROJECTIONS)


@pytest.fixture
def base(model, tmp_path):
    return tiny.save(model, tmp_path / "base", tiny.tokenizer())


@pytest.fixture
def adapter(adapted, base, tmp_path):
    return tiny.save(adapted, tmp_path / "adapter", base=base)


def test_trainers_checkpoint(model, adapted, adapter):
    pinned = open_source(adapter=adapter).adapter
    for name in ("optimizer.pt", "training_args.bin", "rng_state.pth", "trainer_state.json"):
        (adapter / name).write_text("never read")
    assert open_source(adapter=adapter).adapter == pinned
    model.config.save_pretrained(adapter)  # as Axolotl does
    source = open_source(adapter=adapter)
    assert_computes(source, tiny.logits(adapted, IDS), input_ids=IDS)
    assert source.notes == []


def test_output_folder_of_a_trainer_names_its_checkpoints(adapter):
    adapter.rename(adapter.with_name("checkpoint-20"))
    with pytest.raises(InputError, match="checkpoint-20"):
        open_source(adapter=adapter.parent)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_factors(dtype, adapted, adapter):
    edit_tensors(adapter / WEIGHTS, lambda tensors: {k: t.to(dtype) for k, t in tensors.items()})
    rounded = copy.deepcopy(adapted)
    for path, parameter in rounded.named_parameters():
        if "lora_" in path:
            parameter.data = parameter.data.to(dtype).float()
    assert_computes(open_source(adapter=adapter), tiny.logits(rounded, IDS), input_ids=IDS)


def test_pickled_adapter(adapted, base, tmp_path):
    adapter = tiny.save(adapted, tmp_path / "bin", base=base, safe_serialization=False)
    assert_computes(open_source(adapter=adapter), tiny.logits(adapted, IDS), input_ids=IDS)


def test_pickle_that_would_run_code_is_refused(adapter, tmp_path):
    class Trap:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    (adapter / WEIGHTS).unlink()
    torch.save({KEY: Trap()}, adapter / "adapter_model.bin")
    with pytest.raises(InputError, match="more than tensors"):
        open_source(adapter=adapter)
    assert not (tmp_path / "ran").exists()


def test_files_from_a_windows_editor(adapted, adapter, base):
    clean = open_source(adapter=adapter)
    for file in (*adapter.glob("*.json"), *base.glob("*.json"), base / "chat_template.jinja"):
        file.write_bytes(codecs.BOM_UTF8 + file.read_bytes().replace(b"\n", b"\r\n"))
    source = open_source(adapter=adapter)
    assert_computes(source, tiny.logits(adapted, IDS), input_ids=IDS)
    assert source.tokenizer.chat_template == clean.tokenizer.chat_template
    assert source.stop_tokens == clean.stop_tokens


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda t: {k.replace("model.layers.1", "x.layers.1"): t[k] for k in t},
            "holds x.layers.1",
        ),
        (lambda t: {f"module.{k}" if k == KEY else k: t[k] for k in t}, f"module.{KEY}"),
        (lambda t: {k: t[k] for k in t if k != KEY}, "lacks model.layers.1.mlp.up_proj.lora_B"),
        (lambda t: t | {KEY.replace("lora_B", "lora_C"): torch.ones(1)}, "lora_C"),
        (lambda t: t | {KEY: torch.ones(0)}, "up_proj"),  # as ZeRO-3 saves an ungathered factor
        (lambda t: {}, "lacks"),
    ],
)
def test_tensors_that_do_not_match_are_named(change, message, adapter):
    edit_tensors(adapter / WEIGHTS, change)
    with pytest.raises(InputError, match=message):
        open_source(adapter=adapter)


def test_missing_saved_module_is_named(model, base, tmp_path):
    adapter = tiny.save(tiny.adapt(model, modules_to_save=["lm_head"]), tmp_path / "a", base=base)
    edit_tensors(adapter / WEIGHTS, lambda t: {k: t[k] for k in t if "lm_head" not in k})
    with pytest.raises(InputError, match=r"lacks lm_head\.weight"):
        open_source(adapter=adapter)


def test_missing_trained_bias_is_named(tmp_path):
    model = tiny.model(attention_bias=True)
    adapter = tiny.save(tiny.adapt(model, bias="all"), tmp_path)
    edit_tensors(adapter / WEIGHTS, lambda t: {k: t[k] for k in t if "o_proj.base_layer" not in k})
    with pytest.raises(InputError, match=r"lacks .*o_proj.*bias"):
        open_source(model, adapter=adapter)


@pytest.mark.parametrize(
    "other",
    [
        {"intermediate_size": 64},
        {"num_hidden_layers": 1},
        {"num_hidden_layers": 3},
        {"model_type": "gpt2"},
    ],
)
def test_adapter_of_another_model(other, adapter):
    with pytest.raises(InputError, match="Name the model that it was trained on"):
        open_source(tiny.model(**other), adapter=adapter)


@pytest.mark.parametrize("file", [WEIGHTS, "adapter_config.json"])
def test_cut_short_or_absent_file(file, adapter):
    (adapter / file).write_bytes((adapter / file).read_bytes()[:-9])
    with pytest.raises(InputError, match=file):
        open_source(adapter=adapter)
    (adapter / file).unlink()
    with pytest.raises(InputError, match=file):
        open_source(adapter=adapter)


def test_model_and_adapter_swapped(adapter, base):
    with pytest.raises(InputError, match="Name it with --adapter"):
        open_source(adapter)
    with pytest.raises(InputError, match="Name it with --model"):
        open_source(adapter=base)
    with pytest.raises(InputError, match="both a model and an adapter"):
        open_source(shutil.copytree(adapter, base, dirs_exist_ok=True))


def test_another_base_is_noted(adapter, base, tmp_path):
    moved = base.rename(tmp_path / "moved")
    with pytest.raises(InputError, match="name another with --model"):
        open_source(adapter=adapter)
    (note,) = open_source(moved, adapter=adapter).notes
    assert str(base) in note and str(moved) in note


def test_reopening_notices_one_changed_weight(adapter, base, tmp_path):
    source = open_source(adapter=adapter)
    assert reopen(source.model, source.adapter).updates == source.updates
    copied = open_source(shutil.copytree(base, tmp_path / "copy"))
    assert copied.model.digest == source.model.digest
    content = bytearray((base / "model.safetensors").read_bytes())
    content[len(content) // 2] ^= 1
    (base / "model.safetensors").write_bytes(content)
    with pytest.raises(InputError, match="has changed"):
        reopen(source.model, source.adapter)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"tied": True},
        {"modules_to_save": TABLES},
        {"modules_to_save": TABLES, "save_embedding_layers": False},
        {"tied": True, "modules_to_save": ["embed_tokens"]},
        {"tied": True, "target_modules": ["q_proj", *TABLES]},
        {"tied": True, "trainable_token_indices": [128]},
        {
            "tied": True,
            "rows": 129,
            "trainable_token_indices": [128],
            "save_embedding_layers": False,
        },
    ],
)
def test_added_tokens(options, tmp_path):
    adapted, adapter = grown(tmp_path, **options)
    source, ids = open_source(adapter=adapter), [[1, 5, 128, 127]]
    assert_computes(source, tiny.logits(adapted, ids), input_ids=ids)
    assert (len(source.tokenizer), source.stop_tokens) == (129, [2, 128])
    assert source.tokenizer.chat_template.endswith("<done>")
    with source.build_reference().without_adapter():
        assert tiny.logits(source.build_reference().module, ids).shape[-1] > 128
    if options == {"tied": True}:
        assert source.weights["lm_head.weight"] == source.weights["model.embed_tokens.weight"]


@pytest.mark.parametrize("options", [{}, {"rows": 129, "trainable_token_indices": [128]}])
def test_added_tokens_without_their_rows_are_refused(options, tmp_path):
    _, adapter = grown(tmp_path, save_embedding_layers=False, **options)
    with pytest.raises(InputError, match="save_embedding_layers=True"):
        open_source(adapter=adapter)


def test_added_tokens_without_their_tokenizer_give_a_bundle_of_ids(tmp_path):
    _, adapter = grown(tmp_path)
    for file in adapter.glob("tokenizer*"):
        file.unlink()
    source = open_source(adapter=adapter)
    assert source.tokenizer is None and "holds no tokenizer" in source.notes[0]


def test_adapter_with_a_tensor_for_each_expert(tmp_path):
    """As PEFT saved them before transformers stacked its experts."""
    model = tiny.model("mixtral", num_hidden_layers=1, intermediate_size=32)
    base, adapter = tiny.save(model, tmp_path / "base"), tmp_path / "adapter"
    peft.LoraConfig(r=2, target_modules=["w1", "w2", "w3"]).save_pretrained(adapter)
    factors = {}

    def merge(tensors):
        for key in filter(lambda key: ".experts." in key, tensors):
            a, b = torch.randn(2, tensors[key].shape[1]), torch.randn(len(tensors[key]), 2) / 200
            stem = f"base_model.model.{key.removesuffix('.weight')}"
            factors.update({f"{stem}.lora_A.weight": a, f"{stem}.lora_B.weight": b})
            tensors[key] += 4 * b @ a
        return tensors

    merged = shutil.copytree(base, tmp_path / "merged")
    edit_tensors(merged / "model.safetensors", merge)
    safetensors.torch.save_file(factors, adapter / WEIGHTS)
    expected = tiny.logits(type(model).from_pretrained(merged), IDS)
    assert_computes(open_source(base, adapter=adapter), expected, input_ids=IDS)


def test_adapter_with_the_old_names_of_renamed_modules(tmp_path):
    model = tiny.model("vit", transformers.AutoModelForImageClassification)
    options = {"target_modules": ["q_proj", "v_proj"], "alpha_pattern": {"v_proj": 40}}
    adapted = tiny.adapt(model, modules_to_save=["classifier"], bias="lora_only", **options)
    tiny.save(adapted, tmp_path)

    def old(key):
        key = key.replace("vit.layers", "vit.encoder.layer")
        return key.replace("q_proj", "attention.query").replace("v_proj", "attention.value")

    edit_tensors(tmp_path / WEIGHTS, lambda tensors: {old(key): tensors[key] for key in tensors})
    options = {"target_modules": ["query", "value"], "alpha_pattern": {"value": 40}}
    edit_json(tmp_path / "adapter_config.json", **options)
    source = open_source(model, adapter=tmp_path)
    assert_computes(source, adapted(**source.examples).logits, **source.examples)
    edit_tensors(tmp_path / WEIGHTS, lambda t: {k: t[k] for k in t if "1.attention" not in k})
    with pytest.raises(InputError, match=r"lacks vit\.layers\.1"):
        open_source(model, adapter=tmp_path)


def test_tables_untied_for_training_stay_apart(tmp_path):
    model = tiny.model(tie_word_embeddings=True)
    base = tiny.save(model, tmp_path / "base")
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.flip(0))
    adapted = tiny.adapt(model)
    adapter = tiny.save(adapted, tmp_path / "adapter", base=base, save_embedding_layers=True)
    assert_computes(open_source(adapter=adapter), tiny.logits(adapted, IDS), input_ids=IDS)


def test_settings_without_a_vocabulary_go_over_the_bases(adapter):
    (adapter / "chat_template.jinja").write_text("{{ messages[0].content }}!")
    (adapter / "generation_config.json").write_text(json.dumps({"eos_token_id": [7]}))
    source = open_source(adapter=adapter)
    assert (source.tokenizer.chat_template, source.stop_tokens) == (
        "{{ messages[0].content }}!",
        [2, 7],
    )


def test_stop_token_that_is_no_id_is_refused(adapter):
    (adapter / "generation_config.json").write_text(json.dumps({"eos_token_id": "7"}))
    with pytest.raises(InputError, match="eos_token_id '7'"):
        open_source(adapter=adapter)


def test_json_adapter_on_the_built_in_model(tmp_path):
    model = tiny.perturb(builtin.build_model())
    model.blocks[0].up = tiny.perturb(LoRALinear(model.blocks[0].up.base, rank=2, alpha=3))
    save_adapter(model, tmp_path / "adapter")
    source, ids = open_source(adapter=tmp_path / "adapter"), torch.as_tensor(IDS)
    assert_computes(source, model(ids)["logits"], input_ids=ids)
    assert source.model.kind == "built-in"
    assert source.weights.keys() == open_source().weights.keys()


def test_json_adapter_on_a_checkpoint(model, base, tmp_path):
    trained = copy.deepcopy(model).requires_grad_(False)
    attention = trained.model.layers[1].self_attn
    attention.o_proj = tiny.perturb(LoRALinear(attention.o_proj, rank=2, alpha=8), by=0.1)
    save_adapter(trained, tmp_path / "json")
    source = open_source(base, adapter=tmp_path / "json")
    assert_computes(source, tiny.logits(trained, IDS), input_ids=IDS)
    assert list(source.updates) == ["model.layers.1.self_attn.o_proj.weight"]
