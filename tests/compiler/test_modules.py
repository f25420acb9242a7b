"""`compile` on a user's own module, in plain torch."""

import copy

import numpy as np
import onnx
import pytest
import tiny
import torch
import torch.nn.functional as F
from torch import nn

import lora_graph
from lora_graph import InputError
from lora_graph.graph import capture, repeats
from lora_graph.runtime import load


def export(module, example, tmp_path, **options):
    manifest = lora_graph.compile(module, example, out=tmp_path / "bundle", **options)
    return manifest, load(tmp_path / "bundle", threads=1)


class Function(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


def factor(*shape):
    return nn.Parameter(torch.randn(shape) * 0.3)


SPELLINGS = {
    "linears": lambda m, x: (
        m.base(x) + F.linear(F.linear(F.dropout(x, 0.5, m.training), m.a), m.b) * 2
    ),
    "matmuls": lambda m, x: 8 * (x @ m.a.T @ m.b.T) / 4 + m.base(x),
    "one product": lambda m, x: m.base(x) + x @ (m.b @ m.a).T * 2,
    "in the weight": lambda m, x: F.linear(x, m.base.weight + 2 * m.b @ m.a, m.base.bias),
    "einsum": lambda m, x: m.base(x) + torch.einsum("...i,ri,or->...o", x, m.a, m.b),
    "scale in a tensor": lambda m, x: m.base(x) + m.a[0, 0] * (x @ m.a.T @ m.b.T),
    "in place": lambda m, x: m.base(x).add_(x @ m.a.t() @ m.b.t(), alpha=2),
    "past a residual": lambda m, x: x + m.base(x) + (0.5 * x) @ m.a.T @ m.b.T,
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_hand_written_lora_is_folded(spelling, tmp_path):
    torch.manual_seed(0)
    module = Function(SPELLINGS[spelling], base=nn.Linear(32, 32), a=factor(3, 32), b=factor(32, 3))
    manifest, bundle = export(module, torch.randn(1, 32), tmp_path)
    assert manifest.folded == ["base.weight"]
    model = onnx.load(tmp_path / "bundle/rank1/model.onnx")
    assert sum("MatMul" in node.op_type for node in model.graph.node) == 1
    x = torch.randn(5, 32)
    tiny.assert_matches(bundle.run({"x": x.numpy()})["output"], module.eval()(x))


def test_a_branch_that_is_not_linear_is_kept_as_it_is(tmp_path):
    def adapter(m, x):
        return m.base(x) + torch.relu(x @ m.a.T) @ m.b.T

    module = Function(adapter, base=nn.Linear(32, 32), a=factor(3, 32), b=factor(32, 3))
    manifest, _ = export(module, torch.randn(2, 32), tmp_path)
    assert manifest.verdict and not manifest.folded


class Block(nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.scale, self.norm = scale, nn.LayerNorm(24)
        self.qkv, self.out = nn.Linear(24, 72), nn.Linear(24, 24)

    def forward(self, x):
        batch, seq, width = x.shape
        q, k, v = self.qkv(self.norm(x)).view(batch, seq, 3, 4, 6).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return x + self.scale * self.out(mixed.transpose(1, 2).reshape(batch, seq, width))


class LanguageModel(nn.Module):
    def __init__(self, places, mixer=None, scales=(1.5, 1.5)):
        super().__init__()
        torch.manual_seed(0)
        self.places, self.mixer = places, mixer
        self.tokens, self.positions = nn.Embedding(37, 24), nn.Embedding(20, 24)
        self.blocks, self.head = nn.ModuleList(map(Block, scales)), nn.Linear(24, 37)

    def forward(self, input_ids):
        x = self.tokens(input_ids) + self.places(self.positions, input_ids.shape[1])
        for block in self.blocks:
            x = block(x)
        return {"logits": self.head(self.mixer(x) if self.mixer else x)}


def looked_up(table, seq):
    return table(torch.arange(seq))


def sliced(table, seq):
    return table.weight[:seq]


@torch.no_grad()
def greedy(model, prompt, count):
    ids = list(prompt)
    for _ in range(count):
        ids.append(int(model(torch.tensor([ids]))["logits"][0, -1].argmax()))
    return ids[len(prompt) :]


@pytest.mark.parametrize(
    ("places", "mixer", "cached"),
    [
        (looked_up, None, True),
        (sliced, None, True),
        (looked_up, lambda x: x.cumsum(1) / x.shape[1], False),
    ],
)
def test_a_plain_torch_language_model_generates(places, mixer, cached, tmp_path):
    model = LanguageModel(places, mixer)
    manifest, bundle = export(model, torch.zeros(1, 5, dtype=torch.long), tmp_path, ranks=3)
    assert [c.kind for c in manifest.collectives] == ["all_reduce"] * 3 + ["all_gather"]
    assert manifest.decoder.cached == cached
    assert any("reruns the whole sequence" in note for note in manifest.notes) != cached
    prompts = [[1, 2, 3, 4, 5], [36]]
    assert bundle.generate(prompts, max_new_tokens=6) == [greedy(model, p, 6) for p in prompts]
    with pytest.raises(InputError, match="20"):
        bundle.run({"input_ids": np.zeros((1, 21), int)})


def test_torch_s_own_transformer_layer_is_split_and_cached(tmp_path):
    def forward(m, ids):
        mask = nn.Transformer.generate_square_subsequent_mask(ids.shape[1])
        hidden = m.layer(m.table(ids), mask, is_causal=True)
        return {"hidden": hidden, "logits": m.head(hidden)}

    layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)
    model = Function(
        forward, table=nn.Embedding(50, 32), layer=layer, head=nn.Linear(32, 50)
    ).eval()
    manifest, bundle = export(model, torch.zeros(2, 5, dtype=torch.int32), tmp_path)
    assert [c.kind for c in manifest.collectives] == ["all_reduce"] * 3 + ["all_gather"]
    assert manifest.decoder.cached
    assert bundle.generate([[1, 2, 3]], max_new_tokens=5) == [greedy(model, [1, 2, 3], 5)]


def test_blocks_that_make_the_same_calls_are_traced_once(monkeypatch):
    exported = []
    export_ = capture._export
    monkeypatch.setattr(capture, "_export", lambda *a: exported.append(export_(*a)) or exported[0])
    model = LanguageModel(looked_up, scales=(1.5, 0.5, 1.5, 0.5, 1.5, 2.0))
    ids = torch.as_tensor(tiny.ids(2, 5, 37))
    program = lora_graph.trace(model, ids)
    assert len(exported[0].graph.find_nodes(op="call_function", target=repeats.repeat_block)) == 3
    tiny.assert_matches(lora_graph.execute(program, input_ids=ids)["logits"], model(ids)["logits"])


def test_blocks_that_talk_behind_their_results_are_each_traced():
    def block(m, x):
        m.seen.append(y := m.layer(x))
        return y.tanh()

    def stack(m, x):
        for child in m.blocks:
            child.seen = seen = getattr(m.blocks[0], "seen", []) if child is not m.blocks[0] else []
            x = child(x)
        return x + sum(seen)

    model = Function(
        stack, blocks=nn.ModuleList(Function(block, layer=nn.Linear(4, 4)) for _ in range(3))
    )
    x = torch.randn(2, 4)
    tiny.assert_matches(lora_graph.execute(lora_graph.trace(model, x), x=x)["output"], model(x))


def test_an_adapter_applies_inside_its_module_alone_though_blocks_share_a_part(tmp_path):
    def block(m, x):
        return m.shared(m.layer(x.clone().mul_(2))) + F.linear(x, m.layer.weight)

    shared = nn.Tanh()
    blocks = nn.Sequential(
        *(Function(block, shared=shared, layer=nn.Linear(16, 16)) for _ in range(3))
    )
    model, x = tiny.adapt(blocks, target_modules=["layer"]), torch.randn(2, 16)
    manifest, bundle = export(model, x, tmp_path, verify=False)
    assert manifest.folded == [f"{index}.layer.weight" for index in range(3)]
    tiny.assert_matches(bundle.run({"input": x.numpy()})["output"], model(x))


def test_a_masked_query_and_several_outputs(tmp_path):
    class Masked(nn.Module):
        def __init__(self):
            super().__init__()
            self.qkv = nn.Linear(8, 48)

        def forward(self, x, keep):
            q, k, v = self.qkv(x).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
            return F.scaled_dot_product_attention(q, k, v, keep[:, None, None]), x.mean(1)

    model, x, keep = Masked(), torch.randn(3, 4, 8), torch.rand(3, 4) < 0.7
    keep[1] = False
    results = export(model, (x, keep), tmp_path)[1].run({"x": x.numpy(), "keep": keep.numpy()})
    for name, expected in zip(["output_0", "output_1"], model(x, keep), strict=True):
        tiny.assert_matches(results[name], expected)


def test_other_axes_can_be_dynamic_and_the_caller_s_module_is_unchanged(tmp_path):
    model = nn.Sequential(nn.Conv1d(3, 8, 3), nn.BatchNorm1d(8), nn.Dropout(0.5))
    before = copy.deepcopy(model.state_dict())
    manifest, bundle = export(model, torch.randn(2, 3, 9), tmp_path, dynamic_axes={"input": [0, 2]})
    assert model.training
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert [entry.name for entry in manifest.replicated] == ["0.weight"]
    x = torch.randn(4, 3, 30)
    tiny.assert_matches(bundle.run({"input": x.numpy()})["output"], model.eval()(x))


def counts_calls(m, x):
    return x * m.calls.add_(1)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (
            lambda m, x: x if x.sum() > 0 else -x,
            r"test_modules\.py:\d+.*depends on a tensor's values",
        ),
        (lambda m, x: x + torch.randn_like(x), "random numbers"),
        (lambda m, x: x.cummax(1).values, "aten.cummax.default, which has no ONNX translation"),
        (lambda m, x: x @ x, "cannot be traced"),
        (lambda m, x: None, "returns no tensor"),
        (counts_calls, "changes calls"),
    ],
)
def test_what_one_graph_cannot_express_is_refused(function, message, tmp_path, capfd):
    module = Function(function, calls=nn.Buffer(torch.ones(())))
    with pytest.raises(InputError, match=message):
        export(module, torch.ones(2, 5), tmp_path)
    assert not list(tmp_path.iterdir())
    assert capfd.readouterr() == ("", "")
