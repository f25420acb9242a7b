import copy
import json
import shutil

import pytest
import tiny
import torch

import lora_graph
from lora_graph import InputError
from lora_graph.cli import main
from lora_graph.graph.program import recipe_of
from lora_graph.passes import PASSES, fold_constants
from lora_graph.runtime import load
from lora_graph.weights import quantised
from lora_graph.weights.read import read
from lora_graph.weights.recipes import Computed, Values, parameters

OPTIONS = {"ranks": 3, "precision": "int4", "vocab_layout": [60, 40, 30]}
NORM = "model.norm.weight"


@pytest.fixture(scope="module")
def old(shop):
    first, _ = shop.adapter("first", target_modules=["q_proj", "down_proj"])
    lora_graph.compile(adapter=first, out=shop.folder / "old", verify=False, **OPTIONS)
    return shop.folder / "old"


@pytest.fixture
def no_tracing(monkeypatch):
    return lambda: monkeypatch.setattr(torch.export, "export", None)


def differences(first, second):
    return sorted(name for name in first | second if first.get(name) != second.get(name))


def test_refit_traces_nothing_and_equals_a_fresh_export(
    shop, old, tmp_path, contents, no_tracing, capsys
):
    tokenizer = tiny.tokenizer(chat_template="{{ messages[0].content }}")
    new, _ = shop.adapter("new", tokenizer, r=8, use_dora=True, modules_to_save=["norm"])
    lora_graph.compile(adapter=new, out=tmp_path / "fresh", **OPTIONS)
    no_tracing()
    assert not main(
        ["refit", str(old), "--adapter", str(new), "--out", str(tmp_path / "refit"), "--json"]
    )
    assert differences(contents(tmp_path / "refit"), contents(tmp_path / "fresh")) == []
    assert json.loads(capsys.readouterr().out)["verdict"]["probes"] > 0


@pytest.mark.parametrize("damaged", [False, True])
def test_refit_rounds_only_what_an_adapter_touches(
    shop, old, tmp_path, contents, monkeypatch, damaged
):
    new, _ = shop.adapter("attention", target_modules=["o_proj"])
    lora_graph.compile(adapter=new, out=tmp_path / "fresh", verify=False, **OPTIONS)
    bundle = shutil.copytree(old, tmp_path / "bundle")
    if damaged:
        with (bundle / "rank1" / "weights").open("r+b") as file:
            file.seek(200)
            file.write(b"damage")
    rounded, original = set(), quantised._require_finite  # Every rounding ends in it.

    def spy(recipe, scales):
        rounded.update(part.path.split(".")[-2] for part in parameters(recipe))
        return original(recipe, scales)

    monkeypatch.setattr(quantised, "_require_finite", spy)
    lora_graph.refit(bundle, adapter=new, out=bundle, verify=False)
    assert differences(contents(bundle), contents(tmp_path / "fresh")) == []
    assert {"q_proj", "down_proj", "o_proj"} <= rounded  # The old adapter is taken out, too.
    assert ("up_proj" in rounded) == damaged


def test_a_table_that_the_old_adapter_saved_is_not_copied(open_shop, tmp_path, contents):
    shop, options = open_shop(), {"precision": "int8", "verify": False}
    first, _ = shop.adapter("head", modules_to_save=["lm_head", "norm"])
    second, _ = shop.adapter("plain")
    lora_graph.compile(adapter=first, out=tmp_path / "bundle", **options)
    lora_graph.compile(adapter=second, out=tmp_path / "fresh", **options)
    lora_graph.refit(tmp_path / "bundle", adapter=second, out=tmp_path / "refit", verify=False)
    assert differences(contents(tmp_path / "refit"), contents(tmp_path / "fresh")) == []


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"target_modules": ["lm_head"]}, "unties"),
        ({"lora_bias": True}, "adds, removes or resizes"),
    ],
)
def test_new_ties_or_shapes_get_a_full_export(
    shop, old, options, reason, tmp_path, contents, capsys
):
    new, _ = shop.adapter(reason[:4], **options)
    lora_graph.compile(adapter=new, out=tmp_path / "fresh", verify=False, **OPTIONS)
    lora_graph.refit(old, adapter=new, out=tmp_path / "refit", verify=False)
    assert differences(contents(tmp_path / "refit"), contents(tmp_path / "fresh")) == []
    assert reason in capsys.readouterr().err


def test_added_tokens_widen_a_chosen_layout(shop, old, tmp_path):
    grown = copy.deepcopy(shop.model)
    grown.resize_token_embeddings(136, mean_resizing=False)
    new = tiny.save(tiny.adapt(grown), tmp_path / "new", base=shop.base, save_embedding_layers=True)
    manifest = lora_graph.refit(old, adapter=new, out=tmp_path / "refit", verify=False)
    assert manifest.vocab_layout == lora_graph.VocabLayout([60, 40, 36], 136)


def test_the_base_may_move_but_not_change(shop, old, tmp_path, contents):
    new, _ = shop.adapter("plain")
    bundle = shutil.copytree(old, tmp_path / "bundle")
    moved = shutil.copytree(shop.base, tmp_path / "moved")
    manifest = lora_graph.refit(bundle, adapter=new, model=moved, out=bundle, verify=False)
    assert manifest.model.name == str(moved)

    before = contents(bundle)
    tiny.save(tiny.model(seed=5, num_hidden_layers=1, tie_word_embeddings=True), moved)
    with pytest.raises(InputError, match="not what the bundle was made from"):
        lora_graph.refit(bundle, adapter=new, out=bundle)
    shutil.rmtree(moved)
    with pytest.raises(InputError, match=r"not there now.*--model"):
        lora_graph.refit(bundle, adapter=new, out=bundle)
    assert contents(bundle) == before


def test_refit_needs_an_adapter_and_a_sound_bundle(shop, old, tmp_path):
    with pytest.raises(InputError, match="nothing to refit"):
        lora_graph.refit(old, out=tmp_path / "new")
    bundle = shutil.copytree(old, tmp_path / "bundle")
    (bundle / "recipes.json").write_text("{}")
    with pytest.raises(InputError, match=r"recipes\.json"):
        lora_graph.refit(bundle, adapter=shop.folder / "first", out=tmp_path / "new")
    assert not (tmp_path / "new").exists()


def test_a_tokenizer_of_ones_own_is_not_lost(shop, old, tmp_path):
    bundle = tmp_path / "bundle"
    lora_graph.compile(shop.base, tokenizer=tiny.tokenizer(100), out=bundle, verify=False)
    with pytest.raises(InputError, match="tokenizer, which a refit would lose"):
        lora_graph.refit(bundle, adapter=shop.folder / "first", out=bundle)


def export_with(change, shop, out):
    def double_the_norm(program):
        for node in program.graph.nodes:
            if recipe_of(node) and node.target.name == NORM:
                node.target.recipe = change(node.target.recipe)
        return program

    passes = list(PASSES)
    passes.insert(passes.index(fold_constants), double_the_norm)
    lora_graph.compile(shop.base, out=out, passes=passes, verify=False)


def test_a_custom_pass_is_replayed_or_refused(shop, tmp_path):
    bundle = tmp_path / "bundle"
    export_with(lambda w: Computed("aten.mul.Tensor", (w, 2.0), (), w.shape, w.dtype), shop, bundle)
    new, adapted = shop.adapter("norms", modules_to_save=["norm"])
    lora_graph.refit(bundle, adapter=new, out=bundle, verify=False)
    with load(bundle, threads=1) as model:
        logits = model.run({"input_ids": tiny.ids()})["logits"]
    tiny.assert_matches(logits, 2 * tiny.logits(adapted, tiny.ids()))

    untying, _ = shop.adapter("untying", target_modules=["lm_head"])
    with pytest.raises(InputError, match="double_the_norm"):
        lora_graph.refit(bundle, adapter=untying, out=bundle)

    export_with(lambda w: Values(2 * read(w)), shop, bundle)
    with pytest.raises(InputError, match=r"old weights.*double_the_norm"):
        lora_graph.refit(bundle, adapter=new, out=bundle)
