import shutil

import onnx
import pytest
import tiny
import torch

import lora_graph
from lora_graph import InputError
from lora_graph.runtime import load


def assert_serves(bundle, expected):
    ids = tiny.ids()
    with load(bundle, threads=1) as model:
        for name, adapted in expected.items():
            logits = model.run({"input_ids": ids}, adapter=name)["logits"]
            tiny.assert_matches(logits, tiny.logits(adapted, ids))


@pytest.fixture(scope="module")
def plain(shop):
    lora_graph.compile(shop.base, ranks=3, out=shop.folder / "plain-bundle")
    return shop.folder / "plain-bundle"


@pytest.mark.parametrize(
    ("model_type", "ranks", "sizes"),
    [("llama", 5, {"num_key_value_heads": 2}), ("gpt2", 1, {}), ("gpt2", 3, {}), ("phi3", 2, {})],
)
def test_each_call_gets_its_own_adapter_in_place_of_the_folded_one(
    open_shop, model_type, ranks, sizes, tmp_path
):
    shop = open_shop(model_type, **sizes)
    folded, with_folded = shop.adapter("folded")
    kept, with_kept = shop.adapter("kept", r=7, use_rslora=True)
    lora_graph.compile(
        adapter=folded,
        keep_adapters={"team/a b": kept},
        ranks=ranks,
        out=tmp_path / "b",
        verify=False,
    )
    assert_serves(tmp_path / "b", {None: with_folded, "team/a b": with_kept})


def test_adding_or_replacing_one_changes_only_its_files(
    shop, plain, tmp_path, contents, monkeypatch
):
    first, _ = shop.adapter("one")
    second, with_second = shop.adapter("two", target_modules=["v_proj", "lm_head"])
    third, with_third = shop.adapter("three", r=2)
    lora_graph.compile(keep_adapters={"a": third, "b": second}, ranks=3, out=tmp_path / "fresh")
    monkeypatch.setattr(torch.export, "export", None)

    bundle, snapshots = tmp_path / "bundle", [contents(plain)]
    for start, kept in [(plain, {"a": first}), (bundle, {"b": second}), (bundle, {"a": third})]:
        manifest = lora_graph.refit(start, keep_adapters=kept, out=bundle)
        snapshots.append(contents(bundle))
        file = manifest.kept_adapters[next(iter(kept))].file.removesuffix(".safetensors")
        changed = {name for name, data in snapshots[-2].items() if snapshots[-1][name] != data}
        assert {name for name in changed if file not in name} == {"manifest.json"}
    fresh = contents(tmp_path / "fresh")
    assert {name for name in fresh | snapshots[-1] if fresh[name] != snapshots[-1][name]} <= {
        "manifest.json"
    }
    assert_serves(bundle, {None: shop.model, "a": with_third, "b": with_second})
    for stage in manifest.schedule:
        onnx.checker.check_model(bundle / "rank0" / stage.kept_file)

    # The kept ones outlive a new folded adapter.
    lora_graph.refit(bundle, adapter=first, out=bundle, verify=False)
    assert_serves(bundle, {"a": with_third, "b": with_second})

    shutil.copy(bundle / "rank1" / f"{file}.safetensors", bundle / "rank0")
    with pytest.raises(InputError, match="another rank"):
        load(bundle)


def test_a_kept_adapter_verifies_on_int4_weights(shop, tmp_path):
    kept, _ = shop.adapter("strong", lora_alpha=64)
    manifest = lora_graph.compile(keep_adapters={"a": kept}, precision="int4", out=tmp_path / "b")
    assert not any("no measurable effect" in note for note in manifest.verdict.notes)


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("dora", {"use_dora": True}, "DoRA"),
        ("bias", {"lora_bias": True}, r"values of .*\.bias"),
        ("module", {"modules_to_save": ["norm"]}, r"values of .*norm\.weight"),
        ("table", {"target_modules": ["embed_tokens"]}, "embed_tokens"),
        ("tokens", {"trainable_token_indices": [3]}, "embed_tokens"),
        ("chat", {"tokenizer": tiny.tokenizer(chat_template="{{ 1 }}")}, "chat template"),
    ],
)
def test_what_a_slot_cannot_express_is_refused(shop, plain, name, options, cause, tmp_path):
    kept, _ = shop.adapter(name, **options)
    with pytest.raises(InputError, match=f"'{name}' cannot be kept.*{cause}.*--adapter"):
        lora_graph.refit(plain, keep_adapters={name: kept}, out=tmp_path / "b")
    assert list(tmp_path.iterdir()) == []


def test_an_adapter_on_experts_is_refused(open_shop, tmp_path):
    shop = open_shop("qwen3_moe")
    kept, _ = shop.adapter("experts", target_modules=[], target_parameters=["experts.down_proj"])
    with pytest.raises(InputError, match=r"experts\.down_proj"):
        lora_graph.compile(keep_adapters={"a": kept}, out=tmp_path / "b")


@pytest.mark.parametrize("name", ["", "two\nlines", 3])
def test_a_name_is_printable_text(name, tmp_path):
    with pytest.raises(InputError, match="cannot name"):
        lora_graph.compile(keep_adapters={name: tmp_path}, out=tmp_path / "b")
