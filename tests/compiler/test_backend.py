import subprocess
import sys

import pytest
import tiny
import torch
from torch import nn

from lora_graph import InputError, backend
from lora_graph.nn import LoRALinear


@pytest.fixture(autouse=True)
def exports(monkeypatch):
    """The manifests of the exports that the backend makes."""
    torch.compiler.reset()
    made, compile = [], backend.compile
    monkeypatch.setattr(backend, "compile", lambda *a, **k: made.append(compile(*a, **k)))
    return made


def mlp(seed=0):
    torch.manual_seed(seed)
    layers = LoRALinear(nn.Linear(16, 64), 2, 4), nn.GELU(), LoRALinear(nn.Linear(64, 16), 2, 4)
    return tiny.perturb(nn.Sequential(*layers), 0.1).eval()


@torch.no_grad()
def test_it_folds_splits_and_matches_at_several_shapes(exports):
    model = mlp()
    compiled = torch.compile(model, backend="lora_graph", options={"ranks": 3})
    for shape in [(2, 5), (3, 7), (4, 2), (9, 11)]:
        x = torch.randn(*shape, 16)
        tiny.assert_matches(compiled(x), model(x))
    assert len(exports) == 2  # Dynamo's first graph is static, and its second serves the rest
    for manifest in exports:
        assert (manifest.ranks, len(manifest.folded)) == (3, 2)
        assert [collective.kind for collective in manifest.collectives] == ["all_reduce"]


@torch.no_grad()
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_a_peft_model_matches(exports, attention):
    model = tiny.adapt(tiny.model(num_hidden_layers=1))
    model.set_attn_implementation(attention)
    compiled = torch.compile(model, backend="lora_graph", dynamic=attention == "sdpa")
    for shape in [(2, 9), (3, 5)] if attention == "sdpa" else [(1, 6)]:
        ids = tiny.ids(*shape)
        tiny.assert_matches(tiny.logits(compiled, ids), tiny.logits(model, ids))
    assert sum(len(manifest.folded) for manifest in exports) == 7
    assert [c.kind for c in exports[-1].collectives].count("all_reduce") == 3


@torch.no_grad()
@pytest.mark.parametrize("frozen", [False, True])
def test_a_changed_weight_is_served_stale_only_if_frozen(frozen):
    model, x = mlp(), torch.randn(2, 16)
    compiled = torch.compile(model, backend="lora_graph", options={"frozen": frozen})
    before = compiled(x)
    model[0].lora_b.data[3, 1] += 5
    assert not torch.allclose(model(x), before, atol=1e-2)
    tiny.assert_matches(compiled(x), before if frozen else model(x))


@torch.no_grad()
def test_two_frozen_modules_that_share_a_graph_keep_their_own_weights():
    x = torch.randn(2, 16)
    for model in (mlp(0), mlp(1)):
        compiled = torch.compile(model, backend="lora_graph", options={"frozen": True})
        tiny.assert_matches(compiled(x), model(x))


@pytest.mark.parametrize("made_inside", [False, True])
def test_it_runs_under_inference_mode(made_inside):
    with torch.inference_mode(made_inside):
        model = mlp()
    with torch.inference_mode():
        x = torch.randn(2, 5, 16)
        tiny.assert_matches(torch.compile(model, backend="lora_graph")(x), model(x))
        with pytest.raises(InputError, match="in place"):
            torch.compile(lambda x: x.add_(1) * 2, backend="lora_graph")(x)


def test_a_call_that_needs_gradients_is_refused():
    with pytest.raises(InputError, match=r"needs gradients.*no_grad"):
        torch.compile(mlp(), backend="lora_graph")(torch.randn(2, 16))


@torch.no_grad()
def test_a_forward_that_changes_its_input_is_refused():
    x = torch.ones(2, 3)
    with pytest.raises(InputError, match="in place"):
        torch.compile(lambda x: x.add_(1) * 2, backend="lora_graph")(x)
    assert x.eq(1).all()


def test_an_unknown_option_is_refused():
    with pytest.raises(Exception, match="no option rank"):
        torch.compile(mlp(), backend="lora_graph", options={"rank": 2})(torch.randn(2, 16))


def test_torch_finds_it_with_no_import(tmp_path):
    script = (
        "import torch; layer = torch.nn.Linear(4, 32).requires_grad_(False); x = torch.ones(2, 4);"
        "print(torch.allclose(torch.compile(layer, backend='lora_graph')(x), layer(x), atol=1e-5))"
    )
    assert (
        subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True) == "True\n"
    )
