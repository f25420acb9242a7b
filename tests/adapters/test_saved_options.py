"""adapter_config.json as people and older versions of PEFT write it."""

import copy

import pytest
import tiny
import torch
import transformers
from opened import EXPERTS, assert_computes, edit_json, edit_tensors

from lora_graph.errors import InputError
from lora_graph.models.opening import open_source

IDS = tiny.ids()


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("use_rslora", "false"),
        ("use_dora", "False"),
        ("r", "6"),
        ("r", True),
        ("r", 0),
        ("lora_alpha", None),
        ("lora_alpha", "16"),
        ("lora_alpha", float("nan")),
        ("alpha_pattern", {"q_proj": "8"}),
        ("layers_to_transform", ["0"]),
        ("modules_to_save", "lm_head"),
        ("bias", False),
        ("peft_version", 0.18),
    ],
)
def test_an_ill_typed_option_is_refused_by_name(key, value, tmp_path):
    model = tiny.model(num_hidden_layers=1)
    tiny.save(tiny.adapt(model), tmp_path)
    edit_json(tmp_path / "adapter_config.json", **{key: value})
    with pytest.raises(InputError, match=f"{key} must be"):
        open_source(model, adapter=tmp_path)


@pytest.mark.parametrize(
    ("model_type", "how"),
    [
        ("llama", {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}),
        ("gpt2", {"load_in_4bit": True, "bnb_4bit_use_double_quant": True}),
        ("llama", {"load_in_8bit": True}),
    ],
)
def test_a_base_that_was_quantised_as_it_loaded_is_rounded_likewise(model_type, how, tmp_path):
    base = tiny.save(tiny.model(model_type, num_hidden_layers=1), tmp_path / "base")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(
        base, quantization_config=transformers.BitsAndBytesConfig(**how), device_map="cpu"
    )
    loaded.config.save_pretrained(tmp_path / "adapter")
    trained = tiny.adapt(loaded.dequantize().float(), target_modules=["q_proj", "c_fc"])
    source = open_source(adapter=tiny.save(trained, tmp_path / "adapter", base=base))
    assert_computes(source, tiny.logits(trained, IDS), input_ids=IDS)
    assert not [path for path in source.untouched if "mlp" in path and "weight" in path]


def saved_by(version, model, parameter, reads_axis, folder):
    """An adapter whose lora_A reads this axis of the stack, and the model that it makes."""
    target = f"mlp.experts.{parameter}"
    tiny.save(tiny.adapt(model, target_modules=[], target_parameters=[target]), folder)
    edit_json(folder / "adapter_config.json", peft_version=version)
    trained = copy.deepcopy(model)
    stack = trained.get_parameter(f"model.layers.0.{target}").data
    a = torch.randn(4, 4, stack.shape[reads_axis]) / 20  # experts, rank, inputs
    b = torch.randn(stack.shape[3 - reads_axis], 4, 4) / 20  # outputs, rank, experts
    stack += 4 * torch.einsum("ore,eri->" + ("eio" if reads_axis == 1 else "eoi"), b, a)
    edit_tensors(
        folder / "adapter_model.safetensors",
        lambda old: {key: a.flatten(0, 1) if "lora_A" in key else b.flatten(1) for key in old},
    )
    return trained


@pytest.mark.parametrize("parameter", [name.rpartition(".")[2] for name in EXPERTS])
@pytest.mark.parametrize(
    ("model_type", "version", "reads_axis"),
    [
        ("mixtral", None, 1),
        ("mixtral", "0.18.1", 1),
        ("mixtral", "0.19.0", 1),
        ("mixtral", "0.19.1", 2),
        ("gpt_oss", "0.18.0", 1),
        ("gpt_oss", "0.19.0", 2),
        ("gpt_oss", "0.20.1.dev0@abc", 1),
    ],
)
def test_factors_of_stacked_experts_follow_their_version(
    model_type, version, reads_axis, parameter, tmp_path
):
    model = tiny.model(model_type, intermediate_size=64, num_hidden_layers=1)  # gate_up is square
    trained = saved_by(version, model, parameter, reads_axis, tmp_path)
    assert_computes(open_source(model, adapter=tmp_path), tiny.logits(trained, IDS), input_ids=IDS)


def test_square_factors_from_between_two_releases_are_refused(tmp_path):
    model = tiny.model("mixtral", intermediate_size=64, num_hidden_layers=1)
    saved_by("0.18.2.dev0@abc", model, "gate_up_proj", 1, tmp_path)
    with pytest.raises(InputError, match=r"peft_version 0\.18\.2\.dev0"):
        open_source(model, adapter=tmp_path)
