"""Adapters that other tools have served wrongly, from their folders to a running bundle."""

import copy

import numpy as np
import pytest
import tiny
import transformers
from opened import CASES, EVERY_ID, Case, four_bit, grown

import lora_graph
from lora_graph.runtime import load


def exported(folder, ids=EVERY_ID, model=None, verify=False, **options):
    lora_graph.compile(model, out=folder / "bundle", verify=verify, **options)
    with load(folder / "bundle", threads=1) as bundle:
        return bundle.run({"input_ids": ids})["logits"]


def assert_exports(case, folder, *rank_counts):
    base, adapted = case.save(folder)
    expected = tiny.logits(adapted, EVERY_ID)
    assert np.abs(expected - tiny.logits(base, EVERY_ID)).max() > 1e-2
    for ranks in rank_counts:
        tiny.assert_matches(exported(folder, adapter=folder / "adapter", ranks=ranks), expected)


@pytest.mark.parametrize(
    "name",
    ["rslora", "patterns", "dora", "saved-head", "tied-head", "tied-embedding", "olora-dora"],
)
def test_option_at_two_ranks(name, tmp_path):
    assert_exports(CASES[name], tmp_path, 2)


def test_options_in_combination(tmp_path):
    assert_exports(CASES["combined"], tmp_path, 1, 2, 4)


@pytest.mark.parametrize("target", tiny.PROJECTIONS)
def test_one_target(target, tmp_path):
    assert_exports(Case({"target_modules": [target]}, {"num_hidden_layers": 1}), tmp_path, 1, 2, 4)


def test_small_update_to_a_bf16_base_is_not_rounded_away(tmp_path):
    tiny.save(tiny.model().bfloat16(), tmp_path / "base")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base", dtype="float32")
    adapted = tiny.adapt(model)
    for layer in adapted.modules():
        if hasattr(layer, "lora_B"):
            share = layer.get_delta_weight("default").norm() / layer.weight.norm()
            layer.lora_B.default.weight.data *= 0.001 / share.item()
    adapter = tiny.save(adapted, tmp_path / "adapter", base=tmp_path / "base")
    logits, base = exported(tmp_path, adapter=adapter), tiny.logits(model, EVERY_ID)
    tiny.assert_matches(logits, tiny.logits(adapted, EVERY_ID))
    tiny.assert_matches(logits - base, tiny.logits(adapted, EVERY_ID) - base, tolerance=0.02)


def test_added_tokens_stop_generation_and_spare_rows_are_never_chosen(tmp_path):
    adapted, adapter = grown(tmp_path, modules_to_save=["embed_tokens", "lm_head"])
    prompt, head = [1, 40, 50], adapted.get_output_embeddings().weight.data
    favourite = head[tiny.logits(adapted, [prompt])[0, -1].argmax()].clone()
    head[128], head[133] = 2 * favourite, 3 * favourite
    tiny.save(adapted, adapter)
    ids = np.arange(136).reshape(4, 34)
    logits = exported(tmp_path, ids, adapter=adapter, verify=True)
    tiny.assert_matches(logits, tiny.logits(adapted, ids))
    with load(tmp_path / "bundle", threads=1) as bundle:
        assert bundle.generate([prompt], max_new_tokens=8) == [[128]]
        assert max(bundle.generate([prompt], max_new_tokens=24, ignore_eos=True)[0]) == 128


def test_live_model_in_train_mode(tmp_path):
    adapted = tiny.adapt(tiny.model(), lora_dropout=0.5)
    expected, state = tiny.logits(adapted, EVERY_ID), copy.deepcopy(adapted.state_dict())
    tiny.assert_matches(exported(tmp_path, model=adapted.train(), verify=True), expected)
    assert all(module.training for module in adapted.modules())
    assert all(tensor.equal(state[path]) for path, tensor in adapted.state_dict().items())


def test_nf4_base(tmp_path):
    _, adapter, twin = four_bit(tmp_path)
    tiny.assert_matches(exported(tmp_path, adapter=adapter), tiny.logits(twin, EVERY_ID))
