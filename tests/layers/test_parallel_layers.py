"""Whole layers, cutting and refusals: all that needs no process group."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from lora_graph import VocabLayout
from lora_graph.nn import (
    ColumnParallelLinear,
    LoRALinear,
    RowParallelLinear,
    VocabParallelEmbedding,
    VocabParallelHead,
    VocabParallelLoRAProjection,
    VocabParallelProjection,
    shard,
    vocab_parallel_argmax,
    vocab_parallel_cross_entropy,
    vocab_parallel_topk,
)

LAYOUT = VocabLayout([4, 5, 3], 7)
ONE_RANK = VocabLayout([7], 7)
SECOND = {"layout": LAYOUT, "rank": 1}
zeros = torch.zeros


def test_layout():
    assert (LAYOUT.widths, LAYOUT.storage_size) == ((4, 5, 3), 12)
    assert [list(LAYOUT.tokens(rank)) for rank in range(3)] == [[0, 1, 2, 3], [4, 5, 6], []]


@pytest.mark.parametrize("kind", [ColumnParallelLinear, RowParallelLinear, VocabParallelProjection])
@pytest.mark.parametrize("bias", [True, False])
def test_a_whole_layer_is_the_plain_layer(kind, bias):
    torch.manual_seed(0)
    layer = kind(5, 7, bias)
    torch.manual_seed(0)
    plain, x = nn.Linear(5, 7, bias), torch.randn(2, 3, 5)
    # No process group is running, so a collective would raise.
    for same in (layer, copy.deepcopy(layer), kind.from_full(plain), shard(layer)):
        assert torch.equal(same(x), plain(x))


def test_a_whole_embedding_is_the_plain_embedding():
    table, ids = VocabParallelEmbedding(12, 3, -2, vocab_size=7), torch.arange(7)
    rows = table(ids)
    rows.sum().backward()
    assert torch.equal(rows, table.weight[:7]) and not rows[5].any()
    assert table.weight.grad[:, 0].tolist() == [1, 1, 1, 1, 1, 0, 1, 0, 0, 0, 0, 0]


def test_a_whole_head_hides_its_padding():
    base = VocabParallelProjection(3, 12, vocab_size=7)
    lora = VocabParallelLoRAProjection(base, 2, 6)
    nn.init.normal_(lora.lora_b)
    head, x = VocabParallelHead(nn.LayerNorm(3), 0.5, lora), torch.randn(4, 3)
    weight = base.weight + 3 * lora.lora_b @ lora.lora_a
    expected = F.linear(F.layer_norm(x, [3]), weight, base.bias)[:, :7]
    assert_close(head.eval()(x), expected)
    assert_close(lora.merge()(head.norm(x)), expected)
    assert not torch.allclose(head.train()(x), expected)


@pytest.mark.parametrize(
    ("kind", "full", "where", "weight", "bias"),
    [
        (ColumnParallelLinear, (5, 7), {"world_size": 3}, slice(3, 5), slice(3, 5)),
        (ColumnParallelLinear, (5, 12), {"world_size": 2, "unit": 4}, slice(8, 12), slice(8, 12)),
        (RowParallelLinear, (5, 7), {"widths": [1, 4]}, (..., slice(1, 5)), ...),
        (VocabParallelProjection, (5, 12), {"layout": LAYOUT}, slice(4, 9), slice(4, 9)),
    ],
)
def test_from_full_copies_one_slice(kind, full, where, weight, bias):
    full = nn.Linear(*full, dtype=torch.bfloat16)
    full.bias.requires_grad_(False)
    piece = kind.from_full(full, rank=1, **where)
    assert type(piece) is kind and type(copy.deepcopy(piece)) is kind
    assert_close((piece.weight, piece.bias), (full.weight[weight], full.bias[bias]), rtol=0, atol=0)
    assert piece.weight.requires_grad and not piece.bias.requires_grad
    assert piece.weight.untyped_storage().nbytes() == piece.weight.nbytes
    assert piece.bias.data_ptr() != full.bias.data_ptr()
    assert kind.from_full(full.to("meta"), rank=1, **where).weight.is_meta


def test_a_cut_adapter_keeps_its_settings():
    full = LoRALinear(nn.Linear(3, 12), 2, 5, dropout=0.25).eval()
    nn.init.normal_(full.lora_b)
    full.lora_a.requires_grad_(False)
    piece = VocabParallelLoRAProjection.from_full(full, **SECOND, gather_output=False)
    assert (piece.scale, piece.dropout.p, piece.layout) == (2.5, 0.25, LAYOUT)
    assert torch.equal(piece.lora_a, full.lora_a) and torch.equal(piece.lora_b, full.lora_b[4:9])
    assert [name for name, p in piece.named_parameters() if p.requires_grad] == ["lora_b"]
    x = torch.randn(2, 3)
    assert_close(piece(x), full(x)[:, 4:7])
    assert_close(piece.merge()(x), full(x)[:, 4:7])


def test_from_shard_wraps_without_a_copy():
    rows = nn.Parameter(torch.randn(5, 3))
    embedding = VocabParallelEmbedding.from_shard(rows, **SECOND)
    base = VocabParallelProjection.from_shard(rows, **SECOND, gather_output=False)
    lora = VocabParallelLoRAProjection.from_shard(base, torch.ones(2, 3), torch.ones(5, 2), 4)
    head = VocabParallelHead.from_shard(nn.Identity(), 0.0, lora)
    assert embedding.weight is rows and head.table.weight is rows
    assert_close(head(torch.ones(3)), rows[:3].sum(1) + 12)


def head(rows=12):
    return VocabParallelHead(nn.Identity(), 0.0, VocabParallelProjection(3, rows))


def aliased(first, second):
    layer = VocabParallelLoRAProjection(nn.Linear(4, 4), 4, 1)
    setattr(layer, first, layer.get_parameter(second))
    return layer


@pytest.mark.parametrize(
    "pair", [("lora_a", "lora_b"), ("lora_a", "base.weight"), ("lora_b", "base.weight")]
)
def test_an_adapter_that_shares_a_parameter_is_refused_only_if_really_cut(pair):
    with pytest.raises(ValueError, match="share one"):
        VocabParallelLoRAProjection.from_full(aliased(*pair), rank=0, world_size=2)
    kept = VocabParallelLoRAProjection.from_full(aliased(*pair), world_size=1)
    assert kept.get_parameter(pair[0]) is kept.get_parameter(pair[1])


def adapter_shard(a, b):
    base = VocabParallelProjection.from_shard(zeros(5, 3), **SECOND)
    return VocabParallelLoRAProjection.from_shard(base, zeros(a), zeros(b), 1)


def misshapen():
    layer = LoRALinear(nn.Linear(3, 12), 2, 1)
    layer.lora_b = nn.Parameter(zeros(11, 2))
    return layer


def row(**options):
    return RowParallelLinear.from_full(nn.Linear(5, 2), rank=1, world_size=2, **options)


def table(*shape, **options):
    return VocabParallelEmbedding.from_full(nn.Embedding(*shape, **options), **SECOND)


REFUSALS = {
    "stores 5 rows.*has 7": lambda: VocabLayout([2, 3], 7),
    r"\[3, -1\]": lambda: VocabLayout([3, -1], 2),
    "has 11 rows.*stores 12": lambda: table(11, 3),
    "has 7 rows.*stores 12": lambda: VocabParallelHead.from_full(head(7), **SECOND),
    "has 4 rows.*holds 5": lambda: VocabParallelEmbedding.from_shard(zeros(4, 3), **SECOND),
    "has 3 columns.*holds 2": lambda: RowParallelLinear.from_shard(
        zeros(4, 3), widths=[2, 2], rank=0
    ),
    r"shape \[5\]; it must have 2": lambda: ColumnParallelLinear.from_shard(zeros(5)),
    r"bias has shape \[4\].*needs \[5\]": lambda: VocabParallelProjection.from_shard(
        zeros(5, 3), zeros(4), **SECOND
    ),
    r"A has shape \[2, 4\].*needs \[2, 3\]": lambda: adapter_shard((2, 4), (5, 2)),
    r"B \[12, 2\].*\[5, 2\]": lambda: adapter_shard((2, 3), (12, 2)),
    r"B \[5, 1\].*\[5, 2\]": lambda: adapter_shard((2, 3), (5, 1)),
    r"B \[11, 2\].*\[12, 2\]": lambda: VocabParallelLoRAProjection.from_full(misshapen(), **SECOND),
    "Rank 3 is outside a group of 3": lambda: VocabParallelHead.from_full(
        head(), layout=LAYOUT, rank=3
    ),
    "Rank -1 is outside a group of 2": lambda: ColumnParallelLinear.from_full(
        nn.Linear(2, 4), rank=-1, world_size=2
    ),
    "over 3 ranks needs a process group": lambda: VocabParallelHead.from_full(
        head(), layout=LAYOUT
    ),
    "for 3 ranks, not 1": lambda: shard(head(), layout=LAYOUT),
    r"\[1, 5\].*\[3, 2\].*width 2": lambda: row(input_is_parallel=True)(zeros(1, 5)),
    r"\[1, 2\].*\[3, 2\].*width 5": lambda: row()(zeros(1, 2)),
    "rank 1 of 2, and needs the others": lambda: row()(zeros(1, 5)),
    "sum to 6.*5 features": lambda: row(widths=[3, 3]),
    "5 features.*units of 2": lambda: row(unit=2),
    "already rank 1's slice": lambda: RowParallelLinear.from_full(row()),
    "from a LoRALinear": lambda: ColumnParallelLinear.from_full(misshapen()),
    "not one Parameter": lambda: VocabParallelHead.from_full_tied(
        nn.Embedding(12, 3), head(), **SECOND
    ),
    r"id 7 is outside.*\[0, 7\)": lambda: table(12, 3)(torch.tensor([1, 7])),
    r"id -1 is outside": lambda: table(12, 3)(torch.tensor([-1])),
    r"id 8 is outside": lambda: VocabParallelEmbedding(12, 3, vocab_size=7)(torch.tensor(8)),
    r"padding_idx 9 is outside.*\[0, 7\)": lambda: table(12, 3, padding_idx=9),
    "max_norm=1": lambda: table(12, 3, max_norm=1),
    "4 rows cannot hold a vocabulary of 5": lambda: VocabParallelEmbedding(4, 3, vocab_size=5),
    "vocabulary of 8, but the layout has 7": lambda: VocabParallelEmbedding.from_full(
        VocabParallelEmbedding(12, 3, vocab_size=8), **SECOND
    ),
    r"target 7 is outside": lambda: vocab_parallel_cross_entropy(
        zeros(1, 7), torch.tensor([7]), ONE_RANK
    ),
    r"shape \[2\].*shape \[1\]": lambda: vocab_parallel_cross_entropy(
        zeros(1, 7), torch.tensor([1, 2]), ONE_RANK
    ),
    r"\[1, 6\].*7 tokens": lambda: vocab_parallel_argmax(zeros(1, 6), ONE_RANK),
    "k is 8.*7": lambda: vocab_parallel_topk(zeros(1, 7), 8, ONE_RANK),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusals_give_the_numbers_that_clash(message):
    with pytest.raises(ValueError, match=message):
        REFUSALS[message]()
