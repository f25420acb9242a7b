"""The task comes from the config, or from the adapter that was trained for another."""

import numpy as np
import peft
import pytest
import tiny
import torch
import transformers
from opened import assert_computes, edit_json

import lora_graph
from lora_graph.models.opening import open_source
from lora_graph.runtime import load

BERT_INPUTS = ["input_ids", "attention_mask", "token_type_ids"]
QUERIES = ["q_proj", "q_lin", "query"]
TEXT_TOWER = r".*language_model.*\.(q|down)_proj"


def assert_same_model(source, model, output):
    with torch.no_grad():
        assert_computes(source, model(**source.examples)[output], output, **source.examples)


@pytest.mark.parametrize(
    ("model_type", "auto", "inputs", "output"),
    [
        ("bert", "AutoModel", BERT_INPUTS, "pooler_output"),
        ("bert", "AutoModelForMaskedLM", BERT_INPUTS, "logits"),
        ("roberta", "AutoModelForTokenClassification", BERT_INPUTS, "logits"),
        ("distilbert", "AutoModelForQuestionAnswering", BERT_INPUTS[:2], "end_logits"),
        ("llama", "AutoModelForSequenceClassification", BERT_INPUTS[:2], "logits"),
        ("vit", "AutoModelForImageClassification", ["pixel_values"], "logits"),
    ],
)
def test_task_of_a_checkpoint(model_type, auto, inputs, output, tmp_path):
    model = tiny.model(model_type, getattr(transformers, auto))
    adapted = tiny.adapt(model)
    base = tiny.save(model, tmp_path / "base")
    source = open_source(adapter=tiny.save(adapted, tmp_path / "adapter", base=base))
    assert type(source.module) is type(model) and not source.causal_lm
    assert (list(source.examples), list(source.defaults)) == (inputs, inputs[1:])
    assert_same_model(source, adapted, output)


@pytest.mark.parametrize(
    ("model_type", "pretrained", "task", "auto"),
    [
        ("distilbert", "AutoModelForMaskedLM", "SEQ_CLS", "AutoModelForSequenceClassification"),
        ("roberta", "AutoModelForMaskedLM", "SEQ_CLS", "AutoModelForSequenceClassification"),
        ("bert", "AutoModelForMaskedLM", "TOKEN_CLS", "AutoModelForTokenClassification"),
        ("llama", "AutoModelForCausalLM", "SEQ_CLS", "AutoModelForSequenceClassification"),
        ("vit", "AutoModelForImageClassification", None, "AutoModelForImageClassification"),
    ],
)
def test_adapter_brings_a_new_head(model_type, pretrained, task, auto, tmp_path):
    base = tiny.save(tiny.model(model_type, getattr(transformers, pretrained)), tmp_path / "base")
    load = getattr(transformers, auto).from_pretrained
    model = load(base, num_labels=5, ignore_mismatched_sizes=True)
    saved = None if task else ["classifier"]
    adapted = tiny.adapt(model, task_type=task, modules_to_save=saved, target_modules=QUERIES)
    source = open_source(adapter=tiny.save(adapted, tmp_path / "adapter"))
    assert_same_model(source, adapted, "logits")
    reference = source.build_reference()
    with reference.without_adapter():
        assert reference.module(**source.examples).logits.shape[-1] == 5


def test_encoder_of_a_masked_model_has_no_random_pooler(tmp_path):
    base = tiny.save(tiny.model("roberta", transformers.AutoModelForMaskedLM), tmp_path / "base")
    model = transformers.AutoModel.from_pretrained(base)
    adapted = tiny.adapt(model, task_type="FEATURE_EXTRACTION", target_modules=["query"])
    source = open_source(adapter=tiny.save(adapted, tmp_path / "adapter"))
    assert_same_model(source, adapted, "last_hidden_state")
    assert source.module.pooler is None
    assert source.context == 127  # positions start after the padding row


@pytest.fixture(scope="module")
def multimodal():
    vision = tiny.config("siglip_vision_model", num_hidden_layers=1)
    parts = {"text_config": tiny.config("gemma3_text"), "vision_config": vision}
    auto = transformers.AutoModelForImageTextToText
    return tiny.model("gemma3", auto, mm_tokens_per_image=4, image_token_index=127, **parts)


def test_adapter_that_touches_a_vision_tower_gives_its_text_model(multimodal, tmp_path):
    adapted = tiny.adapt(multimodal, target_modules=["q_proj"], task_type="CAUSAL_LM")
    base = tiny.save(multimodal, tmp_path / "base")
    adapter = tiny.save(adapted, tmp_path / "adapter", base=base)
    manifest = lora_graph.compile(adapter=adapter, out=tmp_path / "bundle")
    assert "images are not served" in manifest.notes[0]
    assert len(manifest.folded) == 2
    ids = tiny.ids(vocab_size=127)
    with load(tmp_path / "bundle", threads=1) as bundle:
        tiny.assert_matches(bundle.run({"input_ids": ids})["logits"], tiny.logits(adapted, ids))


def test_adapter_of_the_text_class_of_a_multimodal_checkpoint(tmp_path):
    text = tiny.config("qwen3_5_text", layer_types=["full_attention"] * 2)
    vision = {
        "depth": 1,
        "hidden_size": 16,
        "num_heads": 2,
        "intermediate_size": 16,
        "out_hidden_size": 128,
    }
    auto = transformers.AutoModelForImageTextToText
    tiny.save(
        tiny.model("qwen3_5", auto, text_config=text, vision_config=vision), tmp_path / "base"
    )
    adapted = tiny.adapt(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base"))
    source = open_source(adapter=tiny.save(adapted, tmp_path / "adapter"))
    assert source.causal_lm and "text model" in source.notes[0]
    assert_same_model(source, adapted, "logits")


def test_encoder_of_an_encoder_decoder():
    model = tiny.t5()
    assert open_source(model).encoder_decoder
    assert_same_model(open_source(model.encoder), model.encoder, "last_hidden_state")


def test_saved_module_outside_the_text_model(multimodal):
    saved = ["multi_modal_projector"]
    adapted = tiny.adapt(multimodal, target_modules=TEXT_TOWER, modules_to_save=saved)
    assert_same_model(open_source(adapted), adapted, "logits")


@pytest.mark.parametrize("targets", [["query", "value"], "all-linear"])
def test_adapter_that_add_adapter_put_on_the_encoder_of_a_masked_model(targets, tmp_path):
    base = tiny.save(tiny.model("bert", transformers.AutoModelForMaskedLM), tmp_path / "base")
    model = transformers.AutoModel.from_pretrained(base)
    model.add_adapter(peft.LoraConfig(target_modules=targets, init_lora_weights=False))
    source = open_source(adapter=tiny.save(model, tmp_path / "adapter"))
    assert_same_model(source, model, "last_hidden_state")


@pytest.mark.parametrize(
    ("rope", "context"),
    [
        ({"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}, 512),
        ({"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 100}, 400),
        ({"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}, 128),
        ({"type": "linear", "factor": 2.0}, 256),
    ],
)
def test_scaled_rope_extends_the_context(rope, context, tmp_path):
    tiny.save(tiny.model(), tmp_path)
    edit_json(tmp_path / "config.json", rope_parameters=None, rope_scaling=rope)
    assert open_source(tmp_path).context == context


def test_a_bundle_runs_past_the_unscaled_context(tmp_path):
    rope = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4}
    model, ids = tiny.model(num_hidden_layers=1, rope_parameters=rope), tiny.ids(1, 300)
    lora_graph.compile(model, out=tmp_path / "bundle", verify=False)
    with load(tmp_path / "bundle", threads=1) as bundle:
        tiny.assert_matches(bundle.run({"input_ids": ids})["logits"], tiny.logits(model, ids))


@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_decoder_without_a_pad_token_scores_each_row_as_alone(model_type, tmp_path):
    auto = transformers.AutoModelForSequenceClassification
    model = tiny.model(model_type, auto, pad_token_id=None, num_hidden_layers=1)
    manifest = lora_graph.compile(model, out=tmp_path / "bundle")
    assert manifest.inputs[0].bound == 128
    ids, lengths = tiny.ids(3, 9), [9, 4, 1]
    mask = np.arange(9) < np.array(lengths)[:, None]
    alone = [tiny.logits(model, row[None, :n])[0] for row, n in zip(ids, lengths, strict=True)]
    with load(tmp_path / "bundle", threads=1) as bundle:
        scores = bundle.run({"input_ids": ids, "attention_mask": mask})["logits"]
    tiny.assert_matches(scores, np.stack(alone))


@pytest.mark.parametrize(
    ("settings", "kind", "activation", "score"),
    [
        ({"id2label": {0: "no", 1: "yes"}}, "classify", "softmax", "none"),
        ({"problem_type": "multi_label_classification"}, "classify", "sigmoid", "none"),
        ({"num_labels": 1}, "rerank", "sigmoid", "sigmoid"),
        ({"num_labels": 1, "problem_type": "regression"}, "rerank", "none", "sigmoid"),
    ],
)
def test_task_of_a_classifier(settings, kind, activation, score):
    model = tiny.model("bert", transformers.AutoModelForSequenceClassification, **settings)
    task = open_source(model).task
    assert (task.kind, task.activation, task.score_activation) == (kind, activation, score)
    assert (task.labels, task.max_length) == ([*model.config.id2label.values()], 128)
