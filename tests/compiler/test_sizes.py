"""Whatever tracing assumes about sizes travels with the graph."""

import math
from itertools import product
from types import SimpleNamespace

import pydantic
import pytest
import tiny
import torch
import transformers
from torch import nn

import lora_graph
from lora_graph import InputError
from lora_graph.graph.program import facts, inputs, shape_of
from lora_graph.manifest.sizes import Sizes
from lora_graph.runtime import load


def sizes_of(program):
    known = facts(program)
    kept = Sizes(min_sizes=known.min_sizes, max_sizes=known.max_sizes, conditions=known.conditions)
    return Sizes.model_validate_json(kept.model_dump_json())


class Branching(nn.Module):
    def __init__(self, test):
        super().__init__()
        self.test, self.linear = test, nn.Linear(4, 4)

    def forward(self, x):
        y = self.linear(x)
        return -y if self.test(*x.shape[:2]) else y


BRANCHES = {
    "one length": lambda batch, seq: seq == 512,
    "one batch": lambda batch, seq: batch == 32,
    "a multiple": lambda batch, seq: seq % 2048 == 0,
    "parity": lambda batch, seq: seq % 2,
    "a list": lambda batch, seq: seq in (100, 512),
    "a product": lambda batch, seq: batch * seq > 3000,
    "both": lambda batch, seq: batch == seq,
    "a quotient": lambda batch, seq: seq // 100 == 5,
    "floats": lambda batch, seq: math.ceil(seq / 3) * 0.5 == 17,
    "size one": lambda batch, seq: seq == 1,
    "a lone token": lambda batch, seq: batch * seq == 1,
}


@pytest.mark.parametrize("branch", BRANCHES)
def test_just_the_sizes_of_the_other_path_are_refused(branch):
    test = BRANCHES[branch]
    sizes = sizes_of(lora_graph.trace(Branching(test), torch.randn(3, 8, 4)))
    for batch, seq in product([1, 2, 3, 32], [1, 2, 3, 8, 32, 100, 511, 512, 2048, 4096]):
        refused = sizes.refusal({"batch": batch, "seq": seq}) is not None
        assert refused == bool(test(batch, seq)), (batch, seq)


@pytest.mark.parametrize("branch", ["parity", "a multiple"])
def test_a_bundle_is_verified_at_sizes_that_it_takes_and_refuses_others(branch, tmp_path):
    model, out = Branching(BRANCHES[branch]), tmp_path / "bundle"
    assert lora_graph.compile(model, torch.randn(3, 8, 4), out=out).verdict.probes
    with load(out) as bundle, torch.no_grad():
        x = torch.randn(2, 100, 4)
        tiny.assert_matches(bundle.run({"x": x.numpy()})["output"], model(x))
        with pytest.raises(InputError, match="seq"):
            bundle.run({"x": torch.randn(1, 2047 if branch == "parity" else 2048, 4).numpy()})


def test_conditions_are_put_in_their_simplest_form():
    def test(batch, seq):
        return seq != 320 - max(0, 320 - seq) or min(4, 4 * batch * seq) != 4

    sizes = sizes_of(lora_graph.trace(Branching(test), torch.randn(3, 8, 4)))
    assert sizes == Sizes(max_sizes={"seq": 320})


def test_an_assert_on_a_tensor_s_values_does_not_stop_the_trace():
    space = {}
    # pytest would rewrite an assert in this file, and torch goes by the bytecode.
    exec(
        compile("def f(a, b):\n assert b.max().item() < 9\n return a + b", "own.py", "exec"), space
    )
    a, b = torch.randn(2, 4), torch.ones(2, 4, dtype=torch.int64)
    assert sizes_of(lora_graph.trace(Pair(space["f"]), (a, b))) == Sizes()


def test_a_bundle_keeps_its_guards(tmp_path):
    model = Branching(BRANCHES["one length"])
    manifest = lora_graph.compile(model, torch.randn(2, 8, 4), out=tmp_path / "bundle")
    assert "seq != 512" in manifest.notes[0]
    with load(tmp_path / "bundle", threads=1) as bundle:
        x = torch.randn(1, 513, 4)
        tiny.assert_matches(bundle.run({"x": x.numpy()})["output"], model(x))
        with pytest.raises(InputError, match="seq is 512"):
            bundle.run({"x": x[:, :512].numpy()})


@pytest.mark.parametrize("holds", [["eval", "seq"], ["+"], {"seq": 1}, None])
def test_a_malformed_condition_is_not_read(holds):
    with pytest.raises(pydantic.ValidationError):
        Sizes(conditions=[{"holds": holds}])


class Block(nn.Module):
    def __init__(self, window_of, **settings):
        super().__init__()
        self.window_of, self.linear = window_of, nn.Linear(4, 4)
        vars(self).update(settings)

    def forward(self, x, given=None):
        window = self.window_of(self, given)
        return self.linear(x * 2 if window and x.shape[1] > window else x)


class Stack(nn.Module):
    def __init__(self, blocks, given=(None, None), shared=None):
        super().__init__()
        self.blocks, self.given, self.shared = nn.ModuleList(blocks), given, shared

    def forward(self, x):
        for depth, (block, given) in enumerate(zip(self.blocks, self.given, strict=True)):
            if self.shared:
                self.shared.depth = depth
            x = block(x, given)
        return x


WINDOWS, SHARED = (None, 32), SimpleNamespace(depth=0)
STACKS = {
    "an attribute": Stack(Block(lambda m, _: m.window, window=w) for w in WINDOWS),
    "its index": Stack(Block(lambda m, _: WINDOWS[m.index], index=i) for i in range(2)),
    "a closure": Stack(Block(lambda m, _, w=w: w) for w in WINDOWS),
    "an argument": Stack((Block(lambda m, given: given) for _ in WINDOWS), WINDOWS),
    "a shared counter": Stack(
        (Block(lambda m, _: WINDOWS[m.shared.depth], shared=SHARED) for _ in WINDOWS), shared=SHARED
    ),
}


@pytest.mark.parametrize("source", STACKS)
def test_a_branch_in_a_later_block_is_seen(source):
    program = lora_graph.trace(STACKS[source], torch.randn(2, 8, 4))
    assert facts(program).max_sizes == {"seq": 32}


def test_a_constant_that_equals_the_example_s_size_is_not_taken_for_it():
    class Scaled(Block):
        def forward(self, x, given):
            return self.linear(x) / (self.length or x.shape[1])

    model = Stack(Scaled(None, length=length) for length in (None, 8))
    program, x = lora_graph.trace(model, torch.randn(2, 8, 4)), torch.randn(2, 50, 4)
    tiny.assert_matches(lora_graph.execute(program, x=x)["output"], model(x))


def test_tracing_leaves_no_hook_behind():
    class Hidden(nn.Module):
        def __init__(self):
            super().__init__()
            self.bert = tiny.model("bert", transformers.AutoModel, num_hidden_layers=3)

        def forward(self, ids):
            return self.bert(ids, output_hidden_states=True).hidden_states

    model, ids = Hidden(), torch.as_tensor(tiny.ids())
    results = lora_graph.execute(lora_graph.trace(model, ids), ids=ids)
    for actual, expected in zip(results.values(), model(ids), strict=True):
        tiny.assert_matches(actual, expected)


def test_the_order_of_strides_is_no_condition():
    model = tiny.model("minimax", max_position_embeddings=4096)
    assert not facts(lora_graph.trace(model)).conditions


def test_a_cap_below_the_context_is_noted():
    model = tiny.model("big_bird", transformers.AutoModel, max_position_embeddings=4096)
    assert "seq <= 704" in facts(lora_graph.trace(model)).notes[0]


class Pair(nn.Module):
    def __init__(self, join):
        super().__init__()
        self.join, self.linear = join, nn.Linear(4, 4)

    def forward(self, a, b):
        return self.join(self.linear(a), b)


@pytest.mark.parametrize(
    ("join", "rows", "shared"),
    [
        (lambda a, b: (a, b * 2), (2, 2), True),
        (lambda a, b: (a, b * 2), (1, 1), True),
        (lambda a, b: a.gather(1, b.argmax(1, keepdim=True)), (3, 3), True),
        (lambda a, b: (a, b * 2), (2, 3), False),
        (lambda a, b: a @ b.T, (2, 2), False),
        (lambda a, b: torch.cat([a, b]), (2, 2), False),
    ],
)
def test_inputs_with_equal_rows_share_the_batch_axis(join, rows, shared):
    program = lora_graph.trace(Pair(join), tuple(torch.randn(count, 4) for count in rows))
    names = [facts(program).axes[shape_of(node)[0]] for node in inputs(program)]
    assert names == ["batch", "batch" if shared else "batch_1"]
    assert not facts(program).conditions


def test_an_axis_that_follows_from_another_is_checked():
    program = lora_graph.trace(
        Pair(lambda a, b: a + b[:, 1:]), (torch.randn(2, 5, 4), torch.randn(2, 6, 4))
    )
    assert sizes_of(program).refusal({"seq": 9, "seq + 1": 10}) is None
    assert sizes_of(program).refusal({"seq": 9, "seq + 1": 2})
