"""Sharding rules, as rules: any graph that they split computes what the whole graph does."""

import random

import numpy as np
import pytest
import tiny
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import lora_graph
from lora_graph.graph import ops
from lora_graph.nn import gated_scan
from lora_graph.passes import PASSES, calls, rank_programs
from lora_graph.passes.sharding.units import Units
from lora_graph.runtime import load

WIDTH = 16


class Drawn(nn.Module):
    """A table, residual blocks of column, a few ops and row, and a head, all drawn from a seed."""

    def __init__(self, seed, vocab_size):
        super().__init__()
        torch.manual_seed(seed)
        self.draw = random.Random(seed)
        self.parts = nn.ModuleDict()
        self.table, self.head = nn.Embedding(vocab_size, WIDTH), nn.Linear(WIDTH, vocab_size)
        if self.draw.random() < 0.5:
            self.head.weight = self.table.weight
        self.blocks = [self._block() for _ in range(2)]

    def forward(self, ids):
        x = self.table(ids)
        for steps in self.blocks:
            inner = x
            for step, *arguments in steps:
                inner = step(self, inner, x, *arguments)
            x = x + inner
        return self.head(x)

    def _block(self):
        width = self.draw.choice([24, 48, 72])
        steps = [(Drawn.apply_part, self._keep(nn.Linear(WIDTH, width, self.draw.random() < 0.5)))]
        for _ in range(self.draw.randint(1, 3)):
            step, width = self._step(width)
            steps.append(step)
        return [*steps, (Drawn.apply_part, self._keep(nn.Linear(width, WIDTH)))]

    def _keep(self, part):
        self.parts[str(len(self.parts))] = tiny.perturb(part, 0.1)
        return str(len(self.parts) - 1)

    def _step(self, width):
        size = self.draw.choice([size for size in (1, 2, 3, 4, 6) if width % size == 0])
        heads, cut = width // size, self.draw.randint(1, max(1, width - 1))
        choices = [
            ((Drawn.apply_part, self._keep(nn.LayerNorm(width))), width),
            ((Drawn.apply_part, self._keep(nn.Linear(width, 24))), 24),
            ((Drawn.per_head, size, self._keep(nn.RMSNorm(size))), width),
            ((Drawn.per_head, size, self._keep(nn.Softmax(-1))), width),
            ((Drawn.gate, self._keep(nn.Linear(WIDTH, width))), width),
            ((Drawn.join, self._keep(nn.Linear(WIDTH, 12))), width + 12),
            ((Drawn.keep, slice(cut)), cut),
            ((Drawn.keep, slice(None, None, 2)), (width + 1) // 2),
            ((Drawn.regroup, size), width),
            ((Drawn.sum_heads, size), heads),
            ((Drawn.rotate, cut), width),
            ((Drawn.scan,), width),
        ]
        if width % 2 == 0:
            choices.append(((Drawn.glu,), width // 2))
        for group in (1, 2, 4):
            if heads % (group + 2) == 0:
                attend = (Drawn.attend, size, group, self.draw.random() < 0.5)
                choices += [(attend, width // (group + 2) * group)] * 3
        return self.draw.choice(choices)

    def apply_part(self, y, x, name):
        return self.parts[name](y)

    def per_head(self, y, x, size, name):
        return self.parts[name](y.unflatten(-1, (-1, size))).flatten(2)

    def gate(self, y, x, name):
        return y * torch.tanh(self.parts[name](x))

    def join(self, y, x, name):
        return torch.cat([y, self.parts[name](x)], -1)

    def keep(self, y, x, features):
        return y[..., features]

    def regroup(self, y, x, size):
        return y.unflatten(-1, (-1, size)).transpose(2, 3).flatten(2)

    def sum_heads(self, y, x, size):
        return y.unflatten(-1, (-1, size)).sum(-1)

    def rotate(self, y, x, cut):
        return y * torch.cat([y[..., cut:], y[..., :cut]], -1).sigmoid()

    def scan(self, y, x):
        return gated_scan(y.sigmoid(), y)

    def glu(self, y, x):
        gate, value = y.chunk(2, -1)
        return F.silu(gate) * value

    def attend(self, y, x, size, group, interleaved):
        if interleaved:
            parts = y.unflatten(-1, (-1, group + 2, size)).split([group, 1, 1], 3)
            q, k, v = (part.flatten(2, 3) for part in parts)
        else:
            keys = y.shape[-1] // size // (group + 2)
            q, k, v = y.unflatten(-1, (-1, size)).split([group * keys, keys, keys], 2)
        heads = (part.transpose(1, 2) for part in (q, k, v))
        result = F.scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=True)
        return result.transpose(1, 2).flatten(2)


def check_drawn_graph(seed, folder):
    draw = random.Random(-seed)
    ranks, vocab_size = draw.choice([2, 2, 3, 4, 5, 7]), draw.randint(3, 40)
    layout = [draw.randint(1, vocab_size) for _ in range(ranks)]
    layout[draw.randrange(ranks)] += max(0, vocab_size - sum(layout))
    model, ids = Drawn(seed, vocab_size), tiny.ids(3, 6, vocab_size)
    options = {"ranks": ranks, "vocab_layout": layout, "out": folder / "bundle", "verify": False}
    manifest = lora_graph.compile(model, torch.as_tensor(ids[:2, :5]), **options)
    assert manifest.decoder.cached
    with load(folder / "bundle", threads=1) as bundle, torch.no_grad():
        tiny.assert_matches(bundle.run({"ids": ids})["output"], model(torch.as_tensor(ids)))
        (answer,) = bundle.generate([ids[0].tolist()], max_new_tokens=3)
        logits = model(torch.tensor([[*ids[0], *answer]]))[0, 5:-1]
    tiny.assert_matches(logits[range(3), answer], logits.amax(-1))


@pytest.mark.parametrize("seed", range(16))
def test_a_drawn_graph_split_by_a_drawn_layout_equals_the_whole(seed, tmp_path):
    check_drawn_graph(seed, tmp_path)


@settings(max_examples=50, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.lists(st.tuples(st.integers(0, 29), st.integers(0, 29)), min_size=1), max_size=4)
)
def test_joining_units_gives_the_connected_components(batches):
    units, expected = Units(), np.arange(30)
    labels = units.fresh([30])
    for pairs in batches:
        units.join(*np.array(pairs).T)
        for a, b in pairs:
            expected[np.isin(expected, expected[[a, b]])] = expected[[a, b]].min()
    assert units.find(labels).tolist() == expected.tolist()


class Pair(nn.Module):
    def __init__(self, between, width):
        super().__init__()
        self.up, self.between, self.down = nn.Linear(8, 48), between, nn.Linear(width, 8)

    def forward(self, x):
        return self.down(self.between(self.up(x)))


@pytest.mark.parametrize(
    ("between", "width", "collectives"),
    [
        (torch.relu, 48, [ops.all_reduce]),
        (lambda y: y[:, :24] * y[:, 24:], 24, [ops.all_reduce]),
        (lambda y: y[:, ::2] * y[:, 1::2], 24, [ops.all_reduce]),
        (lambda y: y.view(-1, 3, 4, 4).softmax(-1).sum(1).flatten(1), 16, [ops.all_reduce]),
        (lambda y: y.softmax(-1), 48, [ops.all_gather]),
        (lambda y: y.sort(-1).values, 48, [ops.all_gather]),  # no rule
    ],
)
def test_what_an_op_between_two_products_costs(between, width, collectives):
    model, x = Pair(between, width), torch.randn(4, 8)
    program = lora_graph.trace(model, x, ranks=3)
    for one in PASSES:
        program = one(program)
    for rank in rank_programs(program):
        assert [node.target for node in calls(rank, *ops.COLLECTIVES)] == collectives
    tiny.assert_matches(lora_graph.execute(program, x=x)["output"], model(x))
