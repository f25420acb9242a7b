import logging
import runpy
import sys
from logging.handlers import BufferingHandler
from pathlib import Path

import pytest
import tiny
import torch
from torch import fx, nn
from torch.testing import FileCheck

import lora_graph
from lora_graph import InputError, VerificationError, passes
from lora_graph.graph import ops
from lora_graph.passes import PASSES, calls

EXAMPLES = Path(__file__).parents[2] / "examples"
aten = torch.ops.aten


def with_pass(extra, before=passes.place):
    place = PASSES.index(before)
    return [*PASSES[:place], extra, *PASSES[place:]]


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 16)), torch.randn(2, 16)


def test_the_program_runs_and_prints_after_every_pass():
    model, ids = tiny.adapt(tiny.model()), tiny.ids(3, 5)
    program = lora_graph.trace(model, ranks=2)
    assert len(calls(program, ops.lora)) == 14
    for one in PASSES:
        program = one(program)
        assert isinstance(program, fx.GraphModule)
        logits = lora_graph.execute(program, input_ids=torch.as_tensor(ids))["logits"]
        tiny.assert_matches(logits, tiny.logits(model, ids))
        text = lora_graph.describe(program)
        if one is passes.insert_collectives:
            check = FileCheck().check_count("= all_reduce", 5, exactly=True)
            check.check_count("= all_gather", 1, exactly=True).run(text)
            assert "= lora" not in text
    tiny.assert_matches(program(torch.as_tensor(ids))[0], tiny.logits(model, ids))


def test_every_pass_states_what_it_expects():
    for one in PASSES:
        assert "Expects" in f"{sys.modules[one.__module__].__doc__} {one.__doc__}", one


def test_a_pass_out_of_order_names_what_it_needs():
    model, x = mlp()
    program = lora_graph.trace(fx.symbolic_trace(model), x)
    with pytest.raises(InputError, match="Run place first"):
        passes.insert_collectives(program)
    with pytest.raises(InputError, match="Run insert_collectives first"):
        passes.split(passes.place(program))
    with pytest.raises(InputError, match=r"lora_graph\.trace"):
        passes.canonicalise(fx.symbolic_trace(model))


def test_a_pass_may_use_fx_alone(tmp_path):
    def relu_as_clamp(program):
        (relu,) = calls(program, aten.relu.default)
        with program.graph.inserting_before(relu):
            clamp = program.graph.call_function(aten.clamp.default, relu.args, {"min": 0})
        relu.replace_all_uses_with(clamp)
        return fx.GraphModule(program, program.graph)

    manifest = lora_graph.compile(*mlp(), out=tmp_path / "b", passes=with_pass(relu_as_clamp))
    assert manifest.verdict and len(manifest.collectives) == 1


def test_the_check_names_the_first_pass_that_breaks_the_numbers(tmp_path):
    def relu_as_gelu(program):
        calls(program, aten.relu.default)[0].target = aten.gelu.default
        return program

    with pytest.raises(VerificationError, match="The pass relu_as_gelu changed the output"):
        lora_graph.compile(
            *mlp(), out=tmp_path / "b", passes=with_pass(relu_as_gelu), check_passes=True
        )
    assert not list(tmp_path.iterdir())


def test_a_pass_that_returns_nothing_is_named(tmp_path):
    with pytest.raises(InputError, match="The pass print returned None"):
        lora_graph.compile(*mlp(), out=tmp_path / "b", passes=with_pass(print))


def test_a_pass_that_crashes_is_named_with_its_node(tmp_path):
    def scale_by_bias(program):
        for node in calls(program, aten.relu.default):
            node.update_arg(0, node.args[1])

    with pytest.raises(InputError, match=r"scale_by_bias crashed at 1 .relu.*IndexError") as got:
        lora_graph.compile(*mlp(), out=tmp_path / "b", passes=with_pass(scale_by_bias))
    assert isinstance(got.value.__cause__, IndexError)
    assert not list(tmp_path.iterdir())


def test_a_declined_rewrite_gives_its_node_and_reason():
    model = tiny.model("olmo2", head_dim=8, num_hidden_layers=1)
    logger, heard = logging.getLogger("lora_graph.passes"), BufferingHandler(1000)
    logger.addHandler(heard)
    logger.setLevel(logging.INFO)
    try:
        for ranks in (1, 2):
            lora_graph.compile(model, ranks=ranks, dry_run=True)
    finally:
        logger.removeHandler(heard)
        logger.setLevel(logging.NOTSET)
    said = {(passes.name_of(x.node), x.rewrite): x.getMessage() for x in heard.buffer}
    assert "no sharding rule" in said["model.layers.0.self_attn.q_norm", "split"]
    assert "heads of 8 values" in said["model.layers.0.self_attn", "fused rotary"]


def run_example(name, monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "argv", [name, str(tmp_path / "bundle")])
    return runpy.run_path(str(EXAMPLES / name), run_name="__main__")


def test_the_example_pass_changes_weights_and_refit_keeps_the_change(monkeypatch, tmp_path, capsys):
    fold_gains = run_example("custom_pass.py", monkeypatch, tmp_path)["fold_gains"]
    assert capsys.readouterr().out.startswith("Verified")

    base = tiny.model()
    folder = tiny.save(base, tmp_path / "base")
    first, second = (
        tiny.save(tiny.adapt(base, seed), tmp_path / f"adapter{seed}") for seed in (1, 2)
    )
    lora_graph.compile(folder, adapter=first, out=tmp_path / "first", passes=with_pass(fold_gains))
    refitted = lora_graph.refit(tmp_path / "first", adapter=second, out=tmp_path / "second")
    assert refitted.verdict.adapter_slope == pytest.approx(1, abs=1e-3)
    assert not [weight.name for weight in refitted.shards[0].weights if "norm" in weight.name]


def test_the_example_rule_saves_a_gather(monkeypatch, tmp_path, capsys):
    run_example("custom_rule.py", monkeypatch, tmp_path)
    assert capsys.readouterr().out == "Collectives: all_reduce\n"
