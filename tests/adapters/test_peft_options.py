"""Each option of LoraConfig folds to the trained model, or is refused by name."""

import dataclasses
import re
from pathlib import Path

import numpy as np
import peft
import pytest
import tiny
import torch
from opened import CASES, EVERY_ID, assert_computes, edit_json

from lora_graph.adapters import peft_options
from lora_graph.errors import InputError
from lora_graph.models.opening import open_source

DOCS = Path(__file__).parents[2] / "docs" / "adapters.md"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    CASES["plain"].save(folder)
    return folder / "adapter" / "adapter_config.json"


@pytest.fixture
def config_file(saved):
    original = saved.read_text()
    yield saved
    saved.write_text(original)


@pytest.mark.parametrize("name", CASES)
def test_option_folds_saved_and_live(name, tmp_path):
    base, adapted = CASES[name].save(tmp_path)
    expected, unadapted = tiny.logits(adapted, EVERY_ID), tiny.logits(base, EVERY_ID)
    assert np.abs(expected - unadapted).max() > 1e-2
    saved = open_source(adapter=tmp_path / "adapter")
    assert_computes(saved, expected, input_ids=EVERY_ID)
    assert_computes(open_source(adapted), expected, input_ids=EVERY_ID)
    if name != "replication":  # which gives the base more layers too
        reference = saved.build_reference()
        with reference.without_adapter():
            tiny.assert_matches(tiny.logits(reference.module, EVERY_ID), unadapted)
        tiny.assert_matches(tiny.logits(reference.module, EVERY_ID), expected)


@pytest.mark.parametrize("start", ["pissa", "olora"])
def test_residual_is_the_one_that_peft_loads(start, tmp_path):
    base, _ = CASES[start].save(tmp_path)
    loaded = peft.PeftModel.from_pretrained(base, tmp_path / "adapter")
    source = open_source(adapter=tmp_path / "adapter")
    assert_computes(source, tiny.logits(loaded, EVERY_ID), input_ids=EVERY_ID)


@pytest.mark.parametrize("options", [{}, {"use_dora": True}, {"lora_bias": True}])
def test_convolutions(options, tmp_path):
    base = torch.nn.Sequential(
        torch.nn.Conv2d(3, 6, 3, padding=1), torch.nn.Flatten(2), torch.nn.Conv1d(6, 4, 2, stride=2)
    )
    adapted, x = tiny.adapt(base, target_modules=["0", "2"], **options), torch.randn(2, 3, 5, 5)
    source = open_source(base, x, tiny.save(adapted, tmp_path))
    assert_computes(source, adapted(x), None, input=x)


def test_grouped_convolution_is_refused():
    base = torch.nn.Sequential(torch.nn.Conv1d(4, 4, 3, groups=2))
    with pytest.raises(InputError, match="grouped convolution"):
        open_source(tiny.adapt(base, target_modules=["0"]), torch.randn(2, 4, 5))


def test_multihead_attention(tmp_path):
    base = torch.nn.TransformerEncoderLayer(16, 2, 32)
    adapted, x = tiny.adapt(base, target_modules=["self_attn", "linear1"]), torch.randn(2, 5, 16)
    expected = adapted(x)
    assert_computes(open_source(base, x, tiny.save(adapted, tmp_path)), expected, None, src=x)
    assert_computes(open_source(adapted, x), expected, None, src=x)


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("alora_invocation_tokens", [5, 6]),
        ("arrow_config", {"top_k": 2}),
        ("use_qalora", True),
        ("megatron_config", {"tensor_model_parallel_size": 2}),
        ("init_lora_weights", "pissa_niter_4"),
        ("init_lora_weights", "corda"),
        ("init_lora_weights", "astra"),
        ("init_lora_weights", "lora_ga"),
        ("init_lora_weights", "loftq"),
        ("init_lora_weights", "next_years"),
        ("peft_type", "IA3"),
        ("use_next_years_trick", True),
    ],
)
def test_option_is_refused_by_name(option, value, config_file):
    edit_json(config_file, **{option: value})
    with pytest.raises(InputError, match=option):
        open_source(adapter=config_file.parent)


@pytest.mark.parametrize("change", [{"r": 8}, {"target_modules": "("}])
def test_bad_value_is_refused(change, config_file):
    edit_json(config_file, **change)
    with pytest.raises(InputError, match="--model"):
        open_source(adapter=config_file.parent)


def test_metadata_and_unset_options_pass(config_file):
    mapping = {"base_model_class": "LlamaForCausalLM", "unsloth_fixed": True}
    edit_json(config_file, auto_mapping=mapping, unsloth_version="2026.1", next_years_config=None)
    assert len(open_source(adapter=config_file.parent).updates) == 14


def documented(heading):
    """The first two columns of the table under a heading of the docs."""
    section = DOCS.read_text().split(f"## {heading}\n")[1].split("\n## ")[0]
    rows = re.findall(r"^\| (`.*?) \| (\w+)", section, re.MULTILINE)
    return {name: fate for names, fate in rows for name in re.findall(r"`(\w+)\*?`", names)}


def test_docs_list_every_option_with_its_fate():
    fates = {
        "folded": peft_options.FOLDED,
        "read": peft_options.READ,
        "ignored": peft_options.INERT,
        "refused": peft_options.REFUSED,
    }
    assert documented("Options") == {name: fate for fate in fates for name in fates[fate]}
    assert documented("Options").keys() == {f.name for f in dataclasses.fields(peft.LoraConfig)}
    tried = {option for case in CASES.values() for option in case.options}
    assert peft_options.FOLDED - tried == {"r", "lora_alpha"}  # which every case sets


def test_docs_list_every_initialisation_with_its_fate():
    folded = dict.fromkeys(peft_options.PLAIN_STARTS + peft_options.RESIDUAL_STARTS, "folded")
    refused = dict.fromkeys(peft_options.REFUSED_STARTS, "refused")
    assert documented("Initialisations") == folded | refused
    tried = {peft_options.start_of(case.options) for case in CASES.values()}
    assert tried == folded.keys()
