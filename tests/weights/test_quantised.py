import numpy as np
import onnx
import pytest
import tiny
import torch
from torch import nn

import lora_graph
from lora_graph import InputError
from lora_graph.models.opening import open_source
from lora_graph.runtime import load
from lora_graph.weights import read as reading
from lora_graph.weights.grouped import GroupedInt8
from lora_graph.weights.quantised import Half, Int4, Int8, RotatedInt4, UnbalancedInt4
from lora_graph.weights.read import read, whole
from lora_graph.weights.recipes import Parameter, Stored, Values
from lora_graph.weights.rotation import hadamard, rotate
from lora_graph.weights.serial import Parameters
from lora_graph.weights.storage import decode, encode, parts, plan
from lora_graph.weights.survival import stored_slope
from lora_graph.weights.writer import write

ROUNDING = {Half: 2**-11, Int8: 0.013, Int4: 0.095, RotatedInt4: 0.105}
ROUNDING |= {UnbalancedInt4: 0.095, GroupedInt8: 0.007}
SCHEMES = {"fp16": Half, "int8": Int8, "int4": RotatedInt4}


def error(actual, expected):
    return float((torch.as_tensor(actual) - expected).norm() / expected.norm())


def run(folder, **inputs):
    with load(folder, threads=1) as model:
        return next(iter(model.run({name: np.asarray(x) for name, x in inputs.items()}).values()))


@pytest.mark.parametrize("scheme", ROUNDING)
@pytest.mark.parametrize("shape", [(70, 128), (9, 75), (3, 40, 17), (4, 1)])
def test_the_file_holds_what_the_recipe_reads_as(scheme, shape, tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "BLOCK_VALUES", 512)
    torch.manual_seed(0)
    values = torch.randn(shape)
    values[..., 0, :] = 0
    recipe, file = scheme(Values(values)), tmp_path / "weights"
    laid = plan({"w": recipe})
    write({file: laid})
    places = zip(laid.offsets["w"], parts(recipe), strict=True)
    stored = [Stored(file, offset, part.shape, part.dtype) for offset, part in places]
    decoded = decode(recipe, stored, whole(shape))
    torch.testing.assert_close(decoded, read(recipe))
    assert error(decoded, values) < ROUNDING[scheme]
    assert decoded[..., 0, :].abs().max() < 1e-20


@pytest.mark.parametrize("scheme", [Int8, Int4, RotatedInt4])
def test_small_columns_are_rounded_as_finely_as_the_others(scheme):
    torch.manual_seed(0)
    values = torch.randn(256, 64)
    values[:, 5] /= 10
    assert error(read(scheme(Values(values)))[:, 5], values[:, 5]) < 1.2 * ROUNDING[scheme]


@pytest.mark.parametrize(
    ("scheme", "value"), [(Half, 7e4), *((scheme, torch.nan) for scheme in ROUNDING)]
)
def test_a_value_that_does_not_fit_is_refused_by_name(scheme, value):
    values = torch.ones(4, 32)
    values[2, 3] = value
    with pytest.raises(InputError, match=r"head\.weight .* --precision fp32"):
        encode(scheme(Parameter("head.weight", Values(values))), whole((4, 32)))


def test_int8_products_do_not_saturate(tmp_path):
    # Once rotated, every input and every weight of the first rows is at its largest.
    torch.manual_seed(0)
    layer = nn.Linear(64, 64, bias=False)
    with torch.no_grad():
        layer.weight.copy_(torch.randn(64, 64).sign() @ hadamard(64))
        layer.weight[:2] = torch.tensor([[1.0], [-1.0]]) * torch.ones(64) @ hadamard(64)
    x = torch.ones(5, 64) @ hadamard(64)
    lora_graph.compile(layer, (x,), ranks=1, precision="int8", out=tmp_path / "b", verify=False)
    for rows in (x, x[:1]):
        np.testing.assert_allclose(
            run(tmp_path / "b", input=rows)[:, :2] / 64, [[1, -1]] * len(rows), atol=0.01
        )


class Odd(nn.Module):
    """No size is a whole number of groups."""

    def __init__(self):
        super().__init__()
        self.table, self.up, self.down = (
            nn.Embedding(37, 75),
            nn.Linear(75, 131),
            nn.Linear(131, 19),
        )

    def forward(self, ids):
        return self.down(self.up(self.table(ids)).relu())


@pytest.mark.parametrize("precision", SCHEMES)
def test_any_width_works_and_a_row_does_not_depend_on_its_batch(precision, tmp_path):
    torch.manual_seed(0)
    model, ids = Odd(), torch.randint(37, (4, 9))
    lora_graph.compile(model, (ids,), ranks=3, precision=precision, out=tmp_path / "b")
    together = run(tmp_path / "b", ids=ids)
    assert 0 < error(together, model(ids).detach()) < 2 * ROUNDING[SCHEMES[precision]]
    np.testing.assert_allclose(run(tmp_path / "b", ids=ids[:1, :1]), together[:1, :1], atol=1e-5)


@pytest.mark.parametrize(("precision", "bits"), [("fp16", 16), ("int8", 8), ("int4", 6)])
def test_a_tied_model_verifies_keeps_its_adapter_and_stores_its_table_once(
    precision, bits, tmp_path
):
    base = tiny.model(
        tie_word_embeddings=True, vocab_size=1031, num_hidden_layers=1, intermediate_size=1024
    )
    adapted = tiny.adapt(base)
    manifest = lora_graph.compile(adapted, precision=precision, out=tmp_path / "b")
    stored = sum(shard.weights_size for shard in manifest.shards)
    assert stored * 8 / base.num_parameters() == pytest.approx(bits, rel=0.1)
    source = open_source(adapted)
    slope = stored_slope(tmp_path / "b", Parameters(source.weights, source.updates))
    assert slope.value == pytest.approx(1, abs=0.01)
    assert slope.standard_error < 0.01


def test_an_outlier_in_the_last_norm_does_not_drown_the_logits(tmp_path):
    # As in GPT-2: one huge feature, which shifts all logits alike.
    model, ids = tiny.model(num_hidden_layers=1), tiny.ids()
    model.model.norm.weight.data[7], model.lm_head.weight.data[:, 7] = 200, 0.01
    lora_graph.compile(model, precision="int8", out=tmp_path / "b", verify=False)
    actual = torch.from_numpy(run(tmp_path / "b", input_ids=ids))
    expected = torch.from_numpy(tiny.logits(model, ids))
    assert error(*(x - x.mean(-1, keepdim=True) for x in (actual, expected))) < 0.08


def test_the_slope_of_a_lost_adapter_is_zero(tmp_path):
    base = tiny.model(num_hidden_layers=1)
    lora_graph.compile(base, precision="int4", out=tmp_path / "b", verify=False)
    source = open_source(tiny.adapt(base))
    assert stored_slope(tmp_path / "b", Parameters(source.weights, {})) is None
    slope = stored_slope(tmp_path / "b", Parameters(source.weights, source.updates))
    assert slope.value == pytest.approx(0, abs=0.01)


@pytest.mark.parametrize("precision", SCHEMES)
def test_experts_are_rounded_and_their_router_is_not(precision, tmp_path):
    model = tiny.model("mixtral", num_hidden_layers=1, intermediate_size=80)
    manifest = lora_graph.compile(model, precision=precision, out=tmp_path / "b")
    sizes = {weight.name: weight.size for weight in manifest.shards[0].weights}
    experts = sum(size for name, size in sizes.items() if "experts" in name)
    assert experts < 0.51 * 4 * (4 * 3 * 40 * 128)
    assert sizes["model.layers.0.mlp.gate.weight"] == 4 * 4 * 128


def test_fp16_survives_activations_whose_squares_it_could_not_hold(tmp_path):
    model, ids = tiny.model(num_hidden_layers=1), tiny.ids()
    model.get_input_embeddings().weight.data.uniform_(-8000, 8000)
    lora_graph.compile(model, precision="fp16", out=tmp_path / "b", verify=False)
    tiny.assert_matches(run(tmp_path / "b", input_ids=ids), tiny.logits(model, ids), 2e-3)


def test_int8_leaves_no_balance_or_split_between_a_norm_and_its_products(tmp_path):
    model, ids = tiny.model(num_hidden_layers=1), tiny.ids()
    model.model.layers[0].mlp.up_proj.weight.data[:, ::3] /= 8  # so that the balance matters
    lora_graph.compile(model, ranks=1, precision="int8", out=tmp_path / "b", verify=False)
    nodes = onnx.load(tmp_path / "b/rank0/model.onnx", load_external_data=False).graph.node
    normed = {node.output[0] for node in nodes if node.op_type.endswith("Normalization")}
    readers = [node.op_type for node in nodes if node.input[0] in normed]
    assert readers == ["Reshape", "Shape", "Reshape", "Reshape"]
    assert not {"Split", "Transpose"} & {node.op_type for node in nodes}
    expected = torch.from_numpy(tiny.logits(model, ids))
    assert error(run(tmp_path / "b", input_ids=ids), expected) < 0.04


@pytest.mark.parametrize("precision", ["int8", "int4"])
@pytest.mark.parametrize("options", [{}, {"use_dora": True}], ids=["lora", "dora"])
def test_a_gated_product_has_the_next_ones_balance_in_its_scales(precision, options, tmp_path):
    model = tiny.model(num_hidden_layers=1, intermediate_size=256)
    model.model.layers[0].mlp.down_proj.weight.data[:, ::3] /= 8  # so that the balance matters
    model = tiny.adapt(model, **options)
    assert (
        lora_graph.compile(model, precision=precision, out=tmp_path / "b").verdict.graph_error
        < 1e-4
    )
    graph = onnx.load(tmp_path / "b/rank0/model.onnx", load_external_data=False).graph
    constants = {tensor.name for tensor in graph.initializer}
    readers = [
        x for x in graph.node if any(y.endswith("down_proj.weight.balance") for y in x.input)
    ]
    assert [set(node.input) <= constants for node in readers] == [True]


@pytest.mark.parametrize("precision", ["int8", "int4"])
@pytest.mark.parametrize("gating", ["after a weight", "squared", "read twice", "by a number"])
def test_a_gate_of_any_form_keeps_its_values(precision, gating, tmp_path):
    class Gated(nn.Module):
        def __init__(self):
            super().__init__()
            self.both, self.down = nn.Linear(64, 256, bias=False), nn.Linear(128, 128)
            self.norm = nn.LayerNorm(128)
            self.down.weight.data[:, ::3] /= 8

        def forward(self, x):
            gate, up = self.both(x).split([128, 128], -1)
            factors = {"after a weight": self.norm(gate), "squared": up, "by a number": gate.sum()}
            gated = factors.get(gating, gate) * up
            return self.down(gated) + (gated if gating == "read twice" else gate)

    torch.manual_seed(0)
    manifest = lora_graph.compile(
        Gated(), (torch.randn(2, 5, 64),), ranks=1, precision=precision, out=tmp_path / "b"
    )
    assert manifest.verdict.graph_error < 1e-4


@pytest.mark.parametrize(("width", "rotated"), [(200, 0), (8192, 1), (16384, 2)])
def test_int4_rotates_only_a_language_models_large_matrices(width, rotated, tmp_path):
    model = tiny.adapt(tiny.model(num_hidden_layers=1, intermediate_size=width))
    verdict = lora_graph.compile(model, ranks=1, precision="int4", out=tmp_path / "b").verdict
    assert verdict.graph_error < 1e-4
    graph = onnx.load(tmp_path / "b/rank0/model.onnx", load_external_data=False).graph
    kinds = [node.op_type for node in graph.node if ".layers." in node.name]
    assert (kinds.count("MatMulNBits"), kinds.count("MatMul")) == (4, rotated)
    balanced = {x.name.split(".")[-3] for x in graph.initializer if x.name.endswith(".balance")}
    assert "down_proj" in balanced
    assert "o_proj" not in balanced


@pytest.mark.parametrize("ranks", [1, 3])
def test_int4s_small_matrices_take_any_width(ranks, tmp_path):
    model = tiny.model(num_hidden_layers=1, hidden_size=72, intermediate_size=131)
    verdict = lora_graph.compile(model, ranks=ranks, precision="int4", out=tmp_path / "b").verdict
    assert verdict.graph_error < 1e-4
    assert verdict.rms_error < 0.3


@pytest.mark.parametrize("precision", ["int8", "int4"])
@pytest.mark.parametrize("shape", [(64,), (1, 64), (3, 2, 5, 64)])
def test_an_input_may_have_any_number_of_axes_and_a_row_of_zeros(precision, shape, tmp_path):
    torch.manual_seed(0)
    layer, x = nn.Linear(64, 48), torch.randn(shape)
    x.view(-1, 64)[1:2] = 0
    lora_graph.compile(layer, (x,), ranks=1, precision=precision, out=tmp_path / "b", verify=False)
    actual = run(tmp_path / "b", input=x)
    assert error(actual, layer(x).detach()) < 2 * ROUNDING[SCHEMES[precision]]


@pytest.mark.parametrize("size", [1, 2, 16, 64])
def test_weights_are_rotated_by_the_matrix_that_the_graph_holds(size):
    values = torch.randn(3, 5, 128, generator=torch.manual_seed(0))
    expected = (values.view(-1, size) @ hadamard(size)).view_as(values)
    torch.testing.assert_close(rotate(values, size), expected)


def test_int8_leaves_little_of_its_range_unused_for_the_sake_of_pairs():
    values = torch.randn(256, 576, generator=torch.manual_seed(0))
    codes = encode(Int8(Values(values)), whole(values.shape))[0].int()
    assert (codes[:, ::2] + codes[:, 1::2]).abs().max() <= 128
    # With even and odd columns alike, the sums of pairs would leave a row's largest at about 96.
    assert codes.abs().amax(-1).float().mean() > 106


def test_int8_rounds_a_column_more_finely_if_its_gain_is_large():
    values, gain = torch.randn(256, 64, generator=torch.manual_seed(0)), torch.ones(64)
    gain[5] = 16
    plain, knowing = (read(Int8(Values(values), x)) for x in (None, Values(gain)))
    assert error(knowing[:, 5], values[:, 5]) < 0.4 * error(plain[:, 5], values[:, 5])


def test_a_matrix_that_follows_two_norms_is_stored_once(tmp_path):
    torch.manual_seed(0)
    shared = nn.Linear(64, 64, bias=False)
    model = nn.Sequential(nn.RMSNorm(64), shared, nn.RMSNorm(64), shared)
    model[2].weight.data.uniform_(0.5, 4)
    manifest = lora_graph.compile(
        model, (torch.randn(2, 64),), ranks=1, precision="int8", out=tmp_path / "b"
    )
    assert sum(x.name.endswith(".codes") for x in manifest.shards[0].weights) == 1
