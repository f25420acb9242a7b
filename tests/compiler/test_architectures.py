"""Transformers models, which the passes know nothing about."""

import numpy as np
import onnx
import pytest
import tiny
import torch
import transformers

import lora_graph
from lora_graph.runtime import load


def check(model, tmp_path, ranks=2, length=9, **options):
    """Export, and compare prefill and cached greedy decoding with the unmerged model."""
    manifest = lora_graph.compile(model, ranks=ranks, out=tmp_path / "bundle", **options)
    ids = tiny.ids(3, length, model.config.vocab_size)
    with load(tmp_path / "bundle", threads=1) as bundle:
        tiny.assert_matches(bundle.run({"input_ids": ids})["logits"], tiny.logits(model, ids))
        prompts = [ids[0, :-3].tolist(), ids[1, :2].tolist()]
        answers = bundle.generate(prompts, max_new_tokens=6, ignore_eos=True)
    for prompt, answer in zip(prompts, answers, strict=True):
        for step, token in enumerate(answer):
            assert token == tiny.logits(model, [prompt + answer[:step]])[0, -1].argmax()
    assert manifest.decoder.cached
    return manifest


def shares(manifest, model):
    whole = sum(p.nbytes for name, p in model.named_parameters() if "lora_" not in name)
    return [shard.weights_size / whole for shard in manifest.shards]


WINDOWS = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": 8},
    "qwen2": {},
    "qwen3": {},
    "gemma2": WINDOWS | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3_text": WINDOWS,
    "phi": {},
    "phi3": {},
    "olmo2": {},
    "gpt2": {},
    "gpt_neox": {},
    "mixtral": {},
    "qwen3_moe": {},
    "gpt_oss": WINDOWS,
}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_is_verified_and_split(family, tmp_path):
    model = tiny.adapt(tiny.model(family, **FAMILIES[family]))
    manifest = check(model, tmp_path, length=24)
    assert max(shares(manifest, model)) <= 0.55
    assert manifest.verdict.adapter_slope == pytest.approx(1, abs=1e-3)
    gathers_for_norms = 4 if family == "olmo2" else 0  # of q and k, over all their heads
    assert len(manifest.collectives) == 6 + gathers_for_norms
    onnx.checker.check_model(tmp_path / "bundle/rank1/model.onnx")


def test_only_the_chosen_experts_are_computed(tmp_path):
    model = tiny.model("mixtral", num_hidden_layers=1)
    router = model.model.layers[0].mlp.gate
    hidden = []
    router.register_forward_hook(lambda module, x, result: hidden.append(result[-1]))
    expected = tiny.logits(model, [[5]])
    unused = sorted({0, 1, 2, 3} - set(hidden[0].flatten().tolist()))
    # A product by these would spread NaN, even with a weight of zero in the mix.
    model.model.layers[0].mlp.experts.down_proj.data[unused] = torch.nan
    lora_graph.compile(model, out=tmp_path / "bundle", verify=False)
    with load(tmp_path / "bundle", threads=1) as bundle:
        tiny.assert_matches(bundle.run({"input_ids": [[5]]})["logits"], expected)


@pytest.mark.parametrize(
    ("family", "sizes", "ranks"),
    [
        ("gpt2", {"num_attention_heads": 5, "hidden_size": 60}, 2),
        ("gpt2", {"num_attention_heads": 2, "hidden_size": 16}, 3),
        ("llama", {"num_attention_heads": 6, "num_key_value_heads": 3, "hidden_size": 96}, 2),
        ("llama", {"num_key_value_heads": 1, "head_dim": 8}, 3),
        ("phi3", {"num_key_value_heads": 2}, 3),
        ("llama", {"head_dim": 12, "attention_bias": True, "mlp_bias": True}, 4),
    ],
)
def test_heads_need_not_divide_and_a_bias_counts_once(family, sizes, ranks, tmp_path):
    check(tiny.adapt(tiny.model(family, num_hidden_layers=1, **sizes)), tmp_path, ranks)


def test_more_ranks_than_kv_heads_with_only_v_adapted(tmp_path):
    model = tiny.adapt(tiny.model(num_key_value_heads=2), target_modules=["v_proj"])
    manifest = check(model, tmp_path, ranks=4)
    assert {state.shape[1] for shard in manifest.shards for state in shard.states} == {1}


@pytest.mark.parametrize("layout", [None, [100, 1, 35, 8]])
def test_every_id_of_a_vocabulary_that_does_not_divide(layout, tmp_path):
    model = tiny.adapt(
        tiny.model(vocab_size=131, tie_word_embeddings=True, max_position_embeddings=140)
    )
    manifest = check(model, tmp_path, ranks=4, vocab_layout=layout)
    assert list(manifest.vocab_layout.widths) == (layout or [33, 33, 33, 32])
    if layout is None:
        assert shares(manifest, model) == pytest.approx([0.25] * 4, abs=0.01)
    ids = np.arange(131)[None]
    with load(tmp_path / "bundle", threads=1) as bundle:
        tiny.assert_matches(bundle.run({"input_ids": ids})["logits"], tiny.logits(model, ids))


def rope(kind, **parameters):
    known = {"rope_type": kind, "rope_theta": 100.0, "original_max_position_embeddings": 16}
    return {"rope_parameters": known | parameters, "num_hidden_layers": 1}


@pytest.mark.parametrize(
    "options",
    [
        rope("yarn", factor=8.0),
        rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0),
    ],
)
def test_scaled_rope_past_the_original_length(options, tmp_path):
    check(tiny.adapt(tiny.model(**options)), tmp_path, length=40)


def test_longrope_refills_its_cache_at_the_switch(tmp_path):
    options = rope("longrope", factor=8.0, short_factor=[1.0] * 8, long_factor=[4.0] * 8)
    manifest = check(tiny.adapt(tiny.model(**options)), tmp_path, length=17)
    assert manifest.decoder.refill_at == [16]


def test_generation_never_picks_a_row_that_the_input_table_lacks(tmp_path):
    model = tiny.model(num_hidden_layers=1)
    model.lm_head = torch.nn.Linear(128, 140)
    model.lm_head.bias.data[135] = 100
    lora_graph.compile(model, out=tmp_path / "bundle")
    with load(tmp_path / "bundle", threads=1) as bundle:
        (answer,) = bundle.generate([[5, 6]], max_new_tokens=1)
    assert answer == [tiny.logits(model, [[5, 6]])[0, -1, :128].argmax()]


def test_attention_with_a_tensor_that_ours_does_not_take_is_traced_as_written(
    monkeypatch, tmp_path
):
    from transformers.models.llama import modeling_llama as llama

    plain = llama.eager_attention_forward

    def gated(module, query, key, value, attention_mask, position_ids, **options):
        return plain(
            module, query, key, value * position_ids[:, None, :, None], attention_mask, **options
        )

    monkeypatch.setattr(llama, "eager_attention_forward", gated)
    assert lora_graph.compile(tiny.model(num_hidden_layers=1), out=tmp_path / "bundle").verdict


def test_a_chunked_mask_is_not_taken_for_a_window():
    from transformers import masking_utils

    from lora_graph.models.interfaces import _window

    assert _window(masking_utils.causal_mask_function) == 0
    assert _window(masking_utils.sliding_window_causal_mask_function(4096)) == 4096
    assert _window(masking_utils.bidirectional_mask_function) is None
    for size in (4, 7, 8192):
        assert (
            _window(masking_utils.chunked_causal_mask_function(size, torch.zeros(1).long())) is None
        )


def test_an_image_classifier_matches(tmp_path):
    model = tiny.adapt(tiny.model("vit", transformers.AutoModelForImageClassification))
    manifest = lora_graph.compile(model, out=tmp_path / "bundle")
    assert [collective.kind for collective in manifest.collectives] == ["all_reduce"] * 4
    images = torch.randn(3, 3, 16, 16)
    with load(tmp_path / "bundle", threads=1) as bundle:
        results = bundle.run({"pixel_values": images.numpy()})
    tiny.assert_matches(results["logits"], model(pixel_values=images).logits)
