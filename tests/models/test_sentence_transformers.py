"""A sentence-transformers model gives that library's embeddings."""

import json

import peft
import pytest
import tiny
import torch
import transformers
from opened import assert_computes, edit_json
from sentence_transformers import CrossEncoder, SentenceTransformer, SparseEncoder
from sentence_transformers.sentence_transformer import modules

import lora_graph
from lora_graph.errors import InputError
from lora_graph.models.opening import open_source, reopen
from lora_graph.runtime import load

TEXTS = ["A longer text than the others", "Short", "In between"]
MODES = list(modules.Pooling.POOLING_MODES)


def build(folder, *steps, model_type="bert", auto=transformers.AutoModel, **options):
    base = tiny.model(model_type, auto, num_hidden_layers=1)
    tiny.save(base, folder / "plain", tiny.tokenizer(chat_template=None))
    first = modules.Transformer(str(folder / "plain"), max_seq_length=20)
    model = SentenceTransformer(modules=[first, *steps], device="cpu", **options)
    for step in steps:
        tiny.perturb(step, 0.1)
    return model.eval()


def save(model, folder):
    model.save(str(folder), create_model_card=False)
    return folder


def ids_of(model, prompt=None):
    features = model.preprocess(TEXTS, prompt=prompt)
    return {name: features[name] for name in ("input_ids", "attention_mask")}


def assert_embeds(source, model):
    assert_computes(source, model.encode(TEXTS), "sentence_embedding", **ids_of(model))


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_bundle_has_every_pooling_mode_and_can_leave_the_prompt_out(side, tmp_path):
    model = build(
        tmp_path,
        modules.Pooling(128, MODES, include_prompt=False),
        modules.Dense(768, 64),
        modules.Dropout(),
        modules.Dense(64, 48, activation_function=torch.nn.GELU(), use_residual=True),
        modules.LayerNorm(48),
        modules.Normalize(),
        prompts={"query": "Q: "},
        default_prompt_name="query",
        truncate_dim=40,
    )
    model.tokenizer.padding_side = side
    folder = save(model, tmp_path / "model")
    task = open_source(folder).task
    assert (task.kind, task.max_length, task.include_prompt) == ("embed", 20, False)
    assert task.prompts[task.default_prompt] == "Q: "
    lora_graph.compile(folder, out=tmp_path / "bundle")
    inputs = {name: ids.numpy() for name, ids in ids_of(model, "Q: ").items()}
    with load(tmp_path / "bundle", threads=1) as bundle:
        results = bundle.run(inputs | {"prompt_length": [3] * 3})
    tiny.assert_matches(results[task.output], model.encode(TEXTS))


def test_an_adapter_s_folder_brings_its_own_steps(tmp_path):
    model = build(tmp_path, modules.Pooling(128, "cls"), modules.Dense(128, 32))
    model = SentenceTransformer(str(save(model, tmp_path / "base")), device="cpu")
    model.add_adapter(peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))
    tiny.perturb(model[2].requires_grad_(), 0.1)
    assert_embeds(open_source(adapter=save(model, tmp_path / "adapter")), model)
    assert_embeds(open_source(model), model)


@pytest.mark.parametrize(
    ("model_type", "auto"),
    [("qwen3", "AutoModelForCausalLM"), ("mpnet", "AutoModelForMaskedLM"), ("t5", None)],
)
def test_the_head_that_its_config_names_is_left_out(model_type, auto, tmp_path):
    auto = getattr(transformers, auto or "AutoModelForTextEncoding")
    model = build(tmp_path, modules.Pooling(128, "lasttoken"), model_type=model_type, auto=auto)
    folder = save(model, tmp_path / "model")
    named = json.loads((tmp_path / "plain/config.json").read_text())["architectures"]
    edit_json(folder / "config.json", architectures=named)
    assert_embeds(open_source(folder), model)


def test_the_first_layout_of_its_files(tmp_path):
    model = build(tmp_path, modules.Pooling(128, ["cls", "mean"]))
    folder = save(model, tmp_path / "model")
    listed = json.loads((folder / "modules.json").read_text())
    (folder / "0_Transformer").mkdir()
    for file in [f for f in folder.iterdir() if f.is_file() and f.name != "modules.json"]:
        file.rename(folder / "0_Transformer" / file.name)
    listed[0]["path"] = "0_Transformer"
    (folder / "modules.json").write_text(json.dumps(listed))
    flags = {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": True}
    (folder / "1_Pooling/config.json").write_text(json.dumps(flags))
    edit_json(folder / "0_Transformer/sentence_bert_config.json", do_lower_case=True)
    source = open_source(folder)
    assert_embeds(source, model)
    assert source.task.lower_case and reopen(source.model).task == source.task
    edit_json(folder / "1_Pooling/config.json", pooling_mode_cls_token=False)
    with pytest.raises(InputError, match="has changed"):
        reopen(source.model)


def test_a_step_that_is_unknown_is_refused(tmp_path):
    model = build(tmp_path, modules.CNN(128, 8), modules.Pooling(24))
    with pytest.raises(InputError, match="CNN step"):
        open_source(save(model, tmp_path / "model"))


def test_a_sparse_encoder_is_refused(tmp_path):
    base = tiny.model("bert", transformers.AutoModelForMaskedLM, num_hidden_layers=1)
    tiny.save(base, tmp_path / "plain", tiny.tokenizer(chat_template=None))
    with pytest.raises(InputError, match="cannot repeat"):
        open_source(save(SparseEncoder(str(tmp_path / "plain")), tmp_path / "model"))


def test_a_cross_encoder_keeps_its_activation(tmp_path):
    base = tiny.model("bert", transformers.AutoModelForSequenceClassification, num_labels=1)
    tiny.save(base, tmp_path / "plain", tiny.tokenizer(chat_template=None))
    model = CrossEncoder(str(tmp_path / "plain"), max_length=30, activation_fn=torch.nn.Identity())
    for given in (model, save(model, tmp_path / "model")):
        task = open_source(given).task
        assert (task.kind, task.score_activation, task.max_length) == ("rerank", "none", 30)
