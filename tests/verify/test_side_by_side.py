"""The reference's calls share their reads, and the bundle runs beside them."""

import gc
import threading
import weakref

import pytest
import tiny
import torch
import torch.nn.functional as F

import lora_graph
from lora_graph import VerificationError
from lora_graph.models.opening import open_source
from lora_graph.runtime.bundle import Bundle
from lora_graph.runtime.execute import ranks
from lora_graph.verify.judging import rounding
from lora_graph.verify.probes.draw import draw_probes
from lora_graph.verify.probes.forms import Form
from lora_graph.verify.reference.eager import Eager
from lora_graph.verify.reference.lockstep import in_lockstep
from lora_graph.verify.twin.build import twin_of
from lora_graph.weights.lazy import Lazy
from lora_graph.weights.read import read_block
from lora_graph.weights.recipes import Derived, Values


class Counted(Derived):
    def __init__(self, tensor, error=None):
        self.source, self.reads, self.error = Values(tensor), 0, error


@read_block.register
def _counted(recipe: Counted, block):
    recipe.reads += 1
    if recipe.error:
        raise recipe.error
    return read_block(recipe.source, block)


def chain(x, weights, bias=None):
    def call():
        result = x
        for weight in weights:
            result = F.linear(result, weight, bias).tanh()
        return result

    return call


def test_calls_of_any_shape_and_depth_read_a_weight_once():
    torch.manual_seed(0)
    matrices, bias = list(torch.randn(3, 8, 8)), torch.randn(8)
    recipes = list(map(Counted, matrices))
    lazy = list(map(Lazy, recipes))
    cases = [(torch.randn(2, 5, 8), 3), (torch.randn(8), 1), (torch.randn(0, 8), 2)]
    found = in_lockstep([chain(x, lazy[:depth], bias) for x, depth in cases])
    torch.testing.assert_close(found, [chain(x, matrices[:depth], bias)() for x, depth in cases])
    assert [recipe.reads for recipe in recipes] == [1, 1, 1]


def test_calls_that_take_other_paths_get_their_own_weights():
    torch.manual_seed(0)
    x, matrices = torch.randn(3, 8), list(torch.randn(2, 8, 8))
    lazy = [Lazy(Values(matrix)) for matrix in matrices]
    found = in_lockstep([chain(x, lazy), chain(x, lazy[::-1])])
    torch.testing.assert_close(found, [chain(x, matrices)(), chain(x, matrices[::-1])()])


@pytest.mark.parametrize("in_call", [True, False])
def test_an_error_in_a_call_or_in_a_read_ends_every_thread(in_call):
    x, threads = torch.ones(1, 4), threading.active_count()
    weights = [Lazy(Counted(torch.eye(4), None if in_call else KeyboardInterrupt()))] * 3

    def failing():
        chain(x, weights[:1])()
        raise ValueError

    with pytest.raises(ValueError if in_call else KeyboardInterrupt):
        in_lockstep([chain(x, weights), failing])
    assert threading.active_count() == threads


def test_calls_do_not_see_the_state_that_another_keeps_in_its_modules():
    model = tiny.model(num_hidden_layers=1)

    class Remembering(type(model.model.layers[0].mlp)):
        def forward(self, x):
            self.seen = [x]
            return super().forward(x) + self.seen.pop()

    model.model.layers[0].mlp.__class__ = Remembering
    source, manifest = open_source(model), lora_graph.compile(model, ranks=1, dry_run=True)
    eager, probes = Eager(source, manifest), draw_probes(source, manifest)[0]
    together = eager.run(probes, side_by_side=True)
    assert eager.closest_ties.keys() == {probe.name for probe in probes}
    torch.testing.assert_close(together, eager.run(probes))


def test_probes_that_share_a_row_get_their_own_outputs_from_one_run_of_it(monkeypatch):
    model = tiny.model(num_hidden_layers=1)
    source, manifest = open_source(model), lora_graph.compile(model, ranks=1, dry_run=True)
    eager, probes = Eager(source, manifest), draw_probes(source, manifest)[0][:3]
    alone, call, sizes = [eager.run([probe])[0] for probe in probes], eager.call, []
    monkeypatch.setattr(eager, "call", lambda x, at: sizes.append(len(x["input_ids"])) or call(x))
    torch.testing.assert_close(eager.run(probes), alone)
    assert sizes == [len(probes[1].inputs["input_ids"])]


def test_an_interrupted_reference_stops_the_bundle_and_leaves_nothing(tmp_path, monkeypatch):
    def interrupt(self, probes, side_by_side=False):
        raise KeyboardInterrupt

    monkeypatch.setattr(Eager, "run", interrupt)
    with pytest.raises(KeyboardInterrupt):
        lora_graph.compile(tiny.model(num_hidden_layers=1), precision="int8", out=tmp_path / "b")
    assert not [x for x in threading.enumerate() if x.name.startswith("ThreadPoolExecutor")]
    assert not list(tmp_path.iterdir())


def test_a_four_bit_kernel_past_its_limit_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(rounding, "KERNEL_ERROR", 1e-4)
    with pytest.raises(VerificationError, match=r"integer product of model\.layers\.0\."):
        lora_graph.compile(tiny.model(num_hidden_layers=1), precision="int4", out=tmp_path / "b")


@pytest.mark.parametrize("staged", [True, False])
def test_a_twin_tries_its_kernels_unless_it_is_told_not_to(staged, tmp_path):
    model = tiny.model(num_hidden_layers=1)
    manifest = lora_graph.compile(model, precision="int4", out=tmp_path / "b", verify=False)
    probe = draw_probes(open_source(model), manifest)[0][0]
    with twin_of(Bundle(tmp_path / "b"), staged, ()) as twin:
        form = Form(twin.bundle, staged)
        tried, untried = (dict.fromkeys(twin.kernels, 0) for _ in range(2))
        expected = form.outputs(probe, totals=tried)
        torch.testing.assert_close(form.outputs(probe, [None], twin.untried, untried), expected)
    assert tried
    assert all(squares.all() for squares in tried.values())
    assert not any(squares.any() for squares in untried.values())


@pytest.mark.parametrize("staged", [True, False])
def test_a_form_frees_its_weights_without_the_cycle_collector(staged, tmp_path, monkeypatch):
    lora_graph.compile(tiny.model(num_hidden_layers=1), out=tmp_path / "b", verify=False)
    sessions, open_session = weakref.WeakSet(), ranks.open_session

    def noted(*arguments, **options):
        sessions.add(session := open_session(*arguments, **options))
        return session

    monkeypatch.setattr(ranks, "open_session", noted)
    gc.disable()
    try:
        form = Form(Bundle(tmp_path / "b"), staged)
        assert sessions
        del form
        assert not sessions
    finally:
        gc.enable()
