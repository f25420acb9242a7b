"""Quantised checkpoints give the weights that an independent reader finds in them."""

import copy
import importlib

import numpy as np
import pytest
import safetensors.torch
import tiny
import torch
import transformers
from compressed_tensors import ModelCompressor, quantization
from opened import edit_json, edit_tensors
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import lora_graph
from lora_graph.errors import InputError
from lora_graph.models.opening import open_source
from lora_graph.runtime import load
from lora_graph.weights import read as reading

IDS = tiny.ids()
ONE = {"num_hidden_layers": 1}


def assert_reads(folder, expected):
    """Whole, and in boxes that start and stop inside words and groups."""
    source, rng = open_source(folder), np.random.default_rng(0)
    for path, weight in expected.named_parameters():
        if path.endswith(("weight", "proj", "bias")):
            recipe = source.weights[path]
            torch.testing.assert_close(reading.read(recipe), weight.float(), rtol=1e-6, atol=1e-8)
            for _ in range(4):
                box = tuple(slice(*sorted(rng.choice(n + 1, 2).tolist())) for n in recipe.shape)
                assert torch.equal(reading.read_block(recipe, box), reading.read(recipe)[box])
    return source


def rewrite(model, folder, quantise, **settings):
    """Save `model` with what `quantise(name, tensor)` gives in place of each matrix of a block."""

    def change(tensors):
        matrices = [key for key, x in tensors.items() if x.ndim > 1 and "proj" in key]
        for key in matrices:
            tensors |= quantise(key, tensors.pop(key))
        return {key: tensor.contiguous() for key, tensor in tensors.items()}

    edit_tensors(tiny.save(model, folder) / "model.safetensors", change)
    edit_json(folder / "config.json", quantization_config=settings)
    return folder


def fp8(model, folder, block=(32, 64), expected=None):
    def quantise(key, weight):
        counts = [-(-size // side) for size, side in zip(weight.shape, block, strict=True)]
        scales = (torch.rand(counts) + 0.5) / 1000
        each = torch.kron(scales, torch.ones(block))[: len(weight), : weight.shape[1]]
        codes = (weight / each).clamp(-448, 448).to(torch.float8_e4m3fn)
        if expected:
            expected.get_parameter(key).data = codes.float() * each
        return {key: codes, f"{key}_scale_inv": scales}

    return rewrite(model, folder, quantise, quant_method="fp8", weight_block_size=block)


def dequantised_by_transformers(folder):
    how = transformers.FineGrainedFP8Config(dequantize=True)
    load = transformers.AutoModelForCausalLM.from_pretrained
    return load(folder, quantization_config=how, dtype=torch.float32, device_map="cpu")


@pytest.mark.parametrize("model_type", ["llama", "qwen3_moe"])
def test_fp8(model_type, tmp_path):
    folder = fp8(tiny.model(model_type, moe_intermediate_size=64, **ONE), tmp_path)
    source = assert_reads(folder, dequantised_by_transformers(folder))
    assert len(source.notes) == 1 and "activations" in source.notes[0]


def test_fp8_whose_last_blocks_are_short(tmp_path):
    model = tiny.model(intermediate_size=192, **ONE)
    expected = copy.deepcopy(model)
    assert_reads(fp8(model, tmp_path, (128, 128), expected), expected)


@pytest.mark.parametrize(("method", "shape"), [("fp8", ()), ("fbgemm_fp8", (-1, 1))])
def test_fp8_with_a_scale_for_each_tensor_or_row(method, shape, tmp_path):
    model = tiny.model(**ONE)

    def quantise(key, weight):
        scale = (weight.abs().amax(1).view(shape) if shape else weight.abs().max()) / 448
        codes = (weight / scale).to(torch.float8_e4m3fn)
        model.get_parameter(key).data = codes.float() * scale
        inputs = key.replace("weight", "input_scale")
        return {key: codes, f"{key}_scale": scale, inputs: torch.ones(())}

    assert (
        len(assert_reads(rewrite(model, tmp_path, quantise, quant_method=method), model).notes) == 1
    )


def test_mxfp4(tmp_path):
    model = tiny.model("gpt_oss", intermediate_size=96, **ONE)
    expected = copy.deepcopy(model)

    def quantise(key, stack):
        if stack.ndim < 3:
            return {key: stack}
        experts, inputs, outputs = stack.shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(118, 123, blocks.shape[:-1], dtype=torch.uint8)
        expected.get_parameter(key).data = convert_moe_packed_tensors(blocks, scales).float()
        return {f"{key}_blocks": blocks, f"{key}_scales": scales}

    assert_reads(rewrite(model, tmp_path, quantise, quant_method="mxfp4"), expected)
    assert_exports(tmp_path, expected, tmp_path, target_parameters=["mlp.experts.gate_up_proj"])


@pytest.mark.parametrize(
    "preset",
    [
        "W4A16", "W4A16_ASYM", "W8A16", "W3A16", "W8A8", "FP8", "FP8_DYNAMIC", "FP8_BLOCK",
        "NVFP4", "MXFP4A16", "MXFP8A16",
    ],
)  # fmt: skip
def test_compressed_tensors(preset, tmp_path):
    model = tiny.model(**ONE)
    how = quantization.QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, how)
    for path, parameter in model.named_parameters():
        if path.endswith("global_scale"):
            parameter.data.fill_(37.0)
        elif path.endswith("scale"):
            parameter.data.copy_(
                (torch.rand(parameter.shape) + 1) / (2 if preset == "NVFP4" else 50)
            )
        elif path.endswith("zero_point") and "ASYM" in preset:
            parameter.data.random_(-8, 8)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.config.save_pretrained(tmp_path)
    tensors = {key: tensor.contiguous().clone() for key, tensor in model.state_dict().items()}
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors")
    compressor.update_config(tmp_path)
    compressor.decompress_model(model)
    assert not [note for note in assert_reads(tmp_path, model).notes if "unused" in note]


def words(*shape):
    return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32)


def integer_checkpoint(folder, method, bits, group, shuffled=False):
    """Random codes, and the model with the weights that onnxruntime-genai's loader reads there."""
    base = importlib.import_module("onnxruntime_genai.models.loaders.base")
    loaders = importlib.import_module(f"onnxruntime_genai.models.loaders.{method}")
    reader = object.__new__(getattr(loaders, f"{method.upper()}Model"))
    model = tiny.model(**ONE)

    def quantise(key, weight):
        (outputs, inputs), layer = weight.shape, base.QuantizedTensorModule()
        size = inputs if group == -1 else group
        parts = {
            "qweight": words(inputs, outputs * bits // 32),
            "qzeros": words(inputs // size, outputs * bits // 32),
            # Few digits, as that loader rounds zero × scale to fp16.
            "scales": (torch.randint(1, 8, (inputs // size, outputs)) / 2 ** (bits + 6)).half(),
        }
        if method == "gptq":
            order = torch.randperm(inputs) if shuffled else torch.arange(inputs)
            parts |= {"qweight": words(inputs * bits // 32, outputs), "g_idx": order.int() // size}
        vars(layer).update(parts, bits=bits, group_size_value=size)
        reader.set_quantized_tensor_properties(layer)
        reader.prepare_quantized_tensor(layer)
        reader.unpack(layer)
        model.get_parameter(key).data = layer.qweight.float()
        return {key.replace("weight", name): part for name, part in parts.items()}

    return rewrite(model, folder, quantise, quant_method=method, bits=bits, group_size=group), model


@pytest.mark.parametrize(
    ("method", "bits", "group", "shuffled"),
    [
        ("gptq", 4, 32, False),
        ("gptq", 4, 64, True),
        ("gptq", 2, 32, False),
        ("gptq", 8, -1, False),
        ("awq", 4, 32, False),
    ],
)
def test_gptq_and_awq(method, bits, group, shuffled, tmp_path):
    assert_reads(*integer_checkpoint(tmp_path, method, bits, group, shuffled))


def test_gptq_of_layers_that_hold_their_weights_turned(tmp_path):
    model = tiny.model("gpt2", **ONE)

    def quantise(key, weight):
        inputs, outputs = weight.shape
        codes = torch.randint(256, (outputs, inputs), dtype=torch.uint8)
        model.get_parameter(key).data = (codes.T - 128.0) / 1024
        parts = {
            "qweight": codes.view(torch.int32).T,
            "qzeros": torch.full((1, outputs), 128, dtype=torch.uint8).view(torch.int32),
            "scales": torch.full((1, outputs), 1 / 1024),
        }
        return {key.replace("weight", name): part for name, part in parts.items()}

    how = {"quant_method": "gptq", "checkpoint_format": "gptq_v2", "bits": 8, "group_size": -1}
    assert_reads(rewrite(model, tmp_path, quantise, **how), model)


def assert_exports(folder, dequantised, tmp_path, **options):
    trained = tiny.adapt(dequantised, **options)
    adapter = tiny.save(trained, tmp_path / "adapter", base=folder)
    lora_graph.compile(adapter=adapter, ranks=3, out=tmp_path / "bundle")
    with load(tmp_path / "bundle", threads=1) as bundle:
        tiny.assert_matches(bundle.run({"input_ids": IDS})["logits"], tiny.logits(trained, IDS))


def test_an_adapter_folds_into_the_weights_that_it_was_trained_on(tmp_path):
    base = integer_checkpoint(tmp_path / "base", "gptq", 4, 32, shuffled=True)
    assert_exports(*base, tmp_path, use_dora=True)


def test_a_block_reads_only_its_part_of_the_file(tmp_path, monkeypatch):
    recipe = open_source(fp8(tiny.model(**ONE), tmp_path)).weights[
        "model.layers.0.mlp.up_proj.weight"
    ]
    counts, fetch = [], reading._fetch
    monkeypatch.setattr(reading, "_fetch", lambda *a: counts.append(a[2]) or fetch(*a))
    reading.read_rows(recipe, 32, 40)
    assert counts == [8 * 128, 2]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: {k: t[k] for k in t if "up_proj.qzeros" not in k}, "lacks .*up_proj.qzeros"),
        (lambda t: {k: t[k] + 9 if "g_idx" in k else t[k] for k in t}, "g_idx"),
        (lambda t: t | {"model.layers.0.mlp.act.scales": torch.ones(256)}, "act.scales"),
    ],
)
def test_parts_that_do_not_fit_are_refused(change, message, tmp_path):
    folder, _ = integer_checkpoint(tmp_path, "gptq", 4, 32)
    edit_tensors(folder / "model.safetensors", change)
    with pytest.raises(InputError, match=message):
        open_source(folder)


def test_scales_that_the_config_does_not_mention_are_not_dropped(tmp_path):
    edit_json(fp8(tiny.model(**ONE), tmp_path) / "config.json", quantization_config=None)
    with pytest.raises(InputError, match="weight_scale_inv"):
        open_source(tmp_path)
