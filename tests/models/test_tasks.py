"""The task comes from the config, or from the adapter that was trained for another."""

import pytest
import tiny
import torch
import transformers
from opened import assert_computes

from lora_graph.errors import InputError
from lora_graph.models.opening import open_source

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


def test_multimodal_checkpoint_gives_its_text_model(multimodal, tmp_path):
    adapted = tiny.adapt(multimodal, target_modules=["q_proj"], task_type="CAUSAL_LM")
    with pytest.raises(InputError, match=r"vision_tower.*outside the text model"):
        open_source(adapted)
    for path, parameter in adapted.named_parameters():
        if "vision_tower" in path and "lora_B" in path:
            parameter.data.zero_()  # as training on text leaves it
    base = tiny.save(multimodal, tmp_path / "base")
    source = open_source(adapter=tiny.save(adapted, tmp_path / "adapter", base=base))
    assert source.causal_lm and "text model" in source.notes[0]
    assert len(source.updates) == 2
    assert_same_model(source, adapted, "logits")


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
    model = tiny.model("t5", transformers.AutoModelForSeq2SeqLM, d_ff=32)
    with pytest.raises(InputError, match="Pass its encoder alone"):
        open_source(model)
    assert_same_model(open_source(model.encoder), model.encoder, "last_hidden_state")


def test_saved_module_outside_the_text_model_is_refused(multimodal):
    saved = ["multi_modal_projector"]
    with pytest.raises(InputError, match="multi_modal_projector"):
        open_source(tiny.adapt(multimodal, target_modules=TEXT_TOWER, modules_to_save=saved))
