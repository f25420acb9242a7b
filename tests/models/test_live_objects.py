"""A live model opens as it would run in eval mode, and is left as it was."""

import copy

import peft
import pytest
import tiny
import torch
import transformers
from opened import assert_computes
from torch import nn

from lora_graph.errors import InputError
from lora_graph.models.opening import open_source, reopen

IDS = tiny.ids()


@pytest.fixture
def adapted():
    return tiny.adapt(tiny.model(), lora_dropout=0.5)


def snapshot(model):
    tensors = (*model.named_parameters(), *model.named_buffers())
    return (
        [(path, type(m), m.training, len(m._forward_hooks)) for path, m in model.named_modules()],
        [(path, id(t), t.dtype, t.requires_grad, t.tolist()) for path, t in tensors],
        model.config._attn_implementation,
        torch.get_rng_state().tolist(),
    )


def test_model_in_training_is_unchanged():
    model = tiny.adapt(tiny.model(attention_dropout=0.5), lora_dropout=0.5).bfloat16()
    expected = tiny.logits(copy.deepcopy(model).float(), IDS)
    model.set_attn_implementation("sdpa")
    model.train().gradient_checkpointing_enable()
    model.enable_input_require_grads()
    before = snapshot(model)
    source = open_source(model)
    assert_computes(source, expected, input_ids=IDS)
    assert source.module.config is not model.config
    assert not source.module.get_input_embeddings()._forward_hooks
    assert snapshot(model) == before


def test_merged_and_disabled_adapters(adapted):
    expected = tiny.logits(adapted, IDS)
    with adapted.disable_adapter():
        assert_computes(open_source(adapted), tiny.logits(adapted, IDS), input_ids=IDS)
    adapted.merge_adapter()
    assert_computes(open_source(adapted), expected, input_ids=IDS)
    with adapted.disable_adapter(), pytest.raises(InputError, match="unmerge_adapter"):
        open_source(adapted)


@pytest.mark.parametrize("active", [["default"], ["second"], ["second", "default"]])
def test_active_adapters(active, adapted):
    adapted.add_adapter("second", peft.LoraConfig(r=2, init_lora_weights=False, use_dora=True))
    adapted.base_model.set_adapter(active)
    assert_computes(open_source(adapted), tiny.logits(adapted.eval(), IDS), input_ids=IDS)
    adapted.base_model.set_adapter(["default", "second"])
    with pytest.raises(InputError, match="DoRA after another"):
        open_source(adapted)


def test_adapter_that_transformers_loaded(adapted, tmp_path):
    model = tiny.model()
    model.load_adapter(str(tiny.save(adapted, tmp_path)))
    assert_computes(open_source(torch.compile(model)), tiny.logits(adapted, IDS), input_ids=IDS)
    with pytest.raises(InputError, match="has a PEFT adapter already"):
        open_source(model, adapter=tmp_path)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (peft.IA3Config(), "IA3"),
        (peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), "PROMPT_TUNING"),
        (peft.LoraConfig(task_type="CAUSAL_LM", alora_invocation_tokens=[4]), "alora"),
    ],
)
def test_other_methods_are_refused(config, message):
    with pytest.raises(InputError, match=message):
        open_source(peft.get_peft_model(tiny.model(), config))


def test_tied_weights_are_equal_recipes_and_separate_parameters():
    source = open_source(tiny.model(tie_word_embeddings=True))
    assert source.weights["lm_head.weight"] == source.weights["model.embed_tokens.weight"]
    assert source.module.lm_head.weight is not source.module.model.embed_tokens.weight
    with pytest.raises(InputError, match="in memory"):
        reopen(source.model)


def test_tokenizer_comes_from_the_models_folder_unless_it_was_resized(tmp_path):
    tiny.save(tiny.model(), tmp_path, tiny.tokenizer())
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert len(open_source(model).tokenizer) == 128
    model.resize_token_embeddings(136, mean_resizing=False)
    source = open_source(model)
    assert source.tokenizer is None and "tokenizer=" in source.notes[0]
    tokenizer = tiny.tokenizer()
    tokenizer.add_special_tokens({"eos_token": "<done>"})
    assert open_source(model, tokenizer=tokenizer).stop_tokens == [2, 128]


class Plain(nn.Module):
    """Reads a child's weight without calling the child."""

    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(4, 4), nn.BatchNorm1d(4)
        self.norm.running_mean.normal_()

    def forward(self, x, offset, power=1):
        return self.norm(x @ self.linear.weight + offset) ** power


def test_example_inputs_are_bound_to_names():
    model, x, offset = Plain().double(), torch.randn(3, 4).double(), torch.randn(4).double()
    for inputs in ((x, offset, 2), {"power": 2, "offset": offset.numpy(), "x": x}):
        source = open_source(model, inputs)
        assert (list(source.examples), source.constants) == (["x", "offset"], {"power": 2})
        assert_computes(source, copy.deepcopy(model).eval()(x, offset, 2), None, **source.examples)


@pytest.mark.parametrize(
    ("model", "inputs", "message"),
    [
        (Plain(), None, "Pass example inputs"),
        (Plain(), torch.ones(3, 4), "offset"),
        (Plain(), (torch.ones(3, 4), [torch.ones(4)]), "argument of its own"),
        (nn.Linear(2, 2, device="meta"), torch.ones(2), "no values"),
        (len, None, "nn.Module"),
    ],
)
def test_unusable_objects_are_refused(model, inputs, message):
    with pytest.raises(InputError, match=message):
        open_source(model, inputs)
