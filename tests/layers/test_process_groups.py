"""Slices over real gloo groups, against the whole layer in one process.

Three processes start once. Each case runs on all of them, and on the last two as a group of their
own, whose ranks differ from their global ones.
"""

import copy
import functools
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from lora_graph import InputError, VocabLayout
from lora_graph.adapters import load_adapter, save_adapter
from lora_graph.models.builtin import build_model, example_inputs
from lora_graph.nn import (
    ColumnParallelLinear,
    LoRALinear,
    RowParallelLinear,
    VocabParallelEmbedding,
    VocabParallelHead,
    VocabParallelLoRAProjection,
    VocabParallelProjection,
    clip_grad_norm_,
    shard,
    vocab_parallel_argmax,
    vocab_parallel_cross_entropy,
    vocab_parallel_topk,
)

LAYOUTS = {
    "even": {2: ([6, 6], 12), 3: ([4, 4, 4], 12)},
    "uneven": {2: ([3, 9], 11), 3: ([1, 7, 4], 11)},
    "padding only": {2: ([9, 3], 7), 3: ([4, 5, 3], 7)},
}
WIDTHS = {
    "even": {2: [3, 3], 3: [2, 2, 2]},
    "uneven": {2: [1, 5], 3: [3, 1, 2]},
    "empty": {2: [6, 0], 3: [2, 0, 4]},
}
each_layout = pytest.mark.parametrize("split", LAYOUTS)
each_split = pytest.mark.parametrize("split", WIDTHS)
GROUPS = {}
close = functools.partial(assert_close, rtol=1e-11, atol=1e-11)


def join(rank, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    torch.set_default_dtype(torch.float64)
    limit = timedelta(seconds=120)
    dist.init_process_group("gloo", f"file://{store}", limit, world_size=3, rank=rank)
    GROUPS.update({3: None, 2: dist.new_group([1, 2], limit), 1: dist.new_subgroups(1)[0]})


def run_case(name, size, arguments):
    torch.manual_seed(0)
    globals()[name].case(GROUPS[size], **arguments)


@pytest.fixture(scope="module")
def processes(tmp_path_factory):
    store = tmp_path_factory.mktemp("group") / "store"
    pools = [ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) for _ in range(3)]
    for started in [pool.submit(join, rank, store) for rank, pool in enumerate(pools)]:
        started.result()
    yield pools
    for pool in pools:
        pool.shutdown()


@pytest.fixture(params=[2, 3], ids=["2 ranks", "3 ranks"])
def group(request, processes):
    return processes[-request.param :]


def on_every_rank(case):
    """Runs a test's body in the group's processes, where `group` is the ProcessGroup."""

    @functools.wraps(case)
    def test(group, **arguments):
        for run in [pool.submit(run_case, case.__name__, len(group), arguments) for pool in group]:
            run.result()

    test.case = case
    return test


def layout_of(split, group):
    return VocabLayout(*LAYOUTS[split][dist.get_world_size(group)])


def own(whole, widths, group, dim=-1):
    return whole.split(list(widths), dim)[dist.get_rank(group)]


def token_counts(layout):
    return [len(layout.tokens(rank)) for rank in range(layout.ranks)]


def randomised(module):
    for parameter in module.parameters():
        nn.init.normal_(parameter)
    return module


def from_all(value, group):
    values = [None] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group)
    return values


def assert_same_gradients(whole, piece, group):
    """A replicated gradient is whole on every rank, and split ones join into the whole."""
    ranks = from_all({name: p.grad for name, p in piece.named_parameters()}, group)
    assert set(ranks[0]) == {name for name, _ in whole.named_parameters()}
    for name, parameter in whole.named_parameters():
        parts = [gradients[name] for gradients in ranks]
        if not parameter.requires_grad:
            assert parts == [None] * len(parts)
            continue
        assert parameter.grad.any(), name
        split = {d for p in parts for d in range(p.ndim) if p.shape[d] != parameter.shape[d]}
        for gradient in [torch.cat(parts, *split)] if split else parts:
            close(gradient, parameter.grad, msg=lambda text, name=name: f"{name}: {text}")


def compare(whole, piece, x, group, inputs=None, outputs=None):
    """`inputs` and `outputs` are the widths of those that the slice takes and gives in parts."""

    def part(tensor, widths):
        return own(tensor, widths, group) if widths else tensor

    x, local = (t.clone().requires_grad_(t.is_floating_point()) for t in (x, part(x, inputs)))
    torch.manual_seed(0)
    expected = whole(x)
    weights = torch.randn_like(expected)
    expected.backward(weights)
    torch.manual_seed(dist.get_rank(group))  # Dropout must not rely on equal seeds.
    actual = piece(local)
    actual.backward(part(weights, outputs))
    assert_same_gradients(whole, piece, group)
    close(actual, part(expected, outputs))
    if x.requires_grad:
        close(local.grad, part(x.grad, inputs))


@each_split
@pytest.mark.parametrize("stays_split", [False, True])
@pytest.mark.parametrize("adapted", [False, True])
@pytest.mark.parametrize("kind", [ColumnParallelLinear, RowParallelLinear])
@on_every_rank
def test_column_and_row(group, kind, adapted, stays_split, split):
    widths = WIDTHS[split][dist.get_world_size(group)]
    if kind is ColumnParallelLinear:
        whole, side = kind(5, 6, gather_output=not stays_split), "outputs"
    else:
        whole, side = kind(6, 5, input_is_parallel=stays_split), "inputs"
    whole = randomised(LoRALinear(whole, 2, 3, dropout=0.3) if adapted else whole)
    piece = type(whole).from_full(whole, group, widths=widths)
    x = torch.randn(2, 4, whole.in_features)
    compare(whole, piece, x, group, **{side: widths} if stays_split else {})


@each_split
@on_every_rank
def test_slices_loaded_alone(group, split):
    widths = WIDTHS[split][dist.get_world_size(group)]
    up, down = nn.Linear(5, 6), randomised(LoRALinear(nn.Linear(6, 5), 2, 3))

    def load(tensor, dim=None):
        values = tensor if dim is None else own(tensor, widths, group, dim)
        return values.detach().clone().requires_grad_(tensor.requires_grad)

    column = ColumnParallelLinear.from_shard(
        load(up.weight, 0), load(up.bias, 0), group, gather_output=False
    )
    row = RowParallelLinear.from_shard(
        load(down.base.weight, 1), load(down.base.bias), group, input_is_parallel=True
    )
    row = LoRALinear.from_shard(row, load(down.lora_a, 1), load(down.lora_b), 3)
    whole, piece = nn.Sequential(up, nn.Tanh(), down), nn.Sequential(column, nn.Tanh(), row)
    compare(whole, piece, torch.randn(4, 5), group)


@each_layout
@pytest.mark.parametrize("padding_idx", [None, 0, 5])
@on_every_rank
def test_embedding(group, split, padding_idx):
    layout = layout_of(split, group)
    whole = randomised(nn.Embedding(12, 3, padding_idx))
    whole.weight.data[layout.vocab_size :] = torch.nan
    piece = VocabParallelEmbedding.from_full(whole, group, layout=layout)
    compare(whole, piece, torch.arange(layout.vocab_size).repeat(2, 1), group)


@each_layout
@pytest.mark.parametrize("gather", [False, True])
@pytest.mark.parametrize("adapted", [False, True])
@pytest.mark.parametrize("in_head", [False, True])
@on_every_rank
def test_projections_and_heads(group, in_head, adapted, gather, split):
    layout = layout_of(split, group)
    whole = base = VocabParallelProjection(5, 12, vocab_size=layout.vocab_size)
    whole = VocabParallelLoRAProjection(base, 2, 3, dropout=0.3) if adapted else whole
    whole = randomised(VocabParallelHead(nn.LayerNorm(5), 0.3, whole) if in_head else whole)
    base.weight.data[layout.vocab_size :] = torch.nan
    piece = type(whole).from_full(whole, group, layout=layout, gather_output=gather)
    outputs = None if gather else token_counts(layout)
    compare(whole, piece, torch.randn(2, 4, 5), group, outputs=outputs)


@each_layout
@pytest.mark.parametrize("adapted", [False, True])
@on_every_rank
def test_tied_tables(group, split, adapted):
    layout = layout_of(split, group)
    embedding = nn.Embedding(12, 5, padding_idx=2)
    table = VocabParallelProjection(5, 12, vocab_size=layout.vocab_size)
    table.weight = embedding.weight
    head = VocabParallelHead(nn.LayerNorm(5), 0.2, LoRALinear(table, 2, 3) if adapted else table)
    whole = randomised(nn.Sequential(embedding, head)).requires_grad_()
    piece = nn.Sequential(*VocabParallelHead.from_full_tied(embedding, head, group, layout=layout))
    compare(whole, piece, torch.arange(layout.vocab_size), group)
    assert piece[0].weight is piece[1].table.weight


@each_layout
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("ignored", [-100, 3])
@on_every_rank
def test_cross_entropy(group, split, reduction, ignored):
    layout = layout_of(split, group)
    target = torch.tensor([*range(layout.vocab_size), ignored, 6]).repeat(2, 1)
    logits = torch.randn(*target.shape, layout.vocab_size) + 1000  # Too large for a bare exp.
    logits[:, -1, :6] = -torch.inf  # Masks all of a rank's tokens.
    local = own(logits, token_counts(layout), group).clone().requires_grad_()
    options = {"ignore_index": ignored, "reduction": reduction}
    expected = F.cross_entropy(logits.requires_grad_().mT, target, **options)
    actual = vocab_parallel_cross_entropy(local, target, layout, group, **options)
    weights = torch.randn_like(expected)
    torch.autograd.backward([expected, actual], [weights, weights])
    close(actual, expected)
    close(local.grad, own(logits.grad, token_counts(layout), group))


@each_layout
@pytest.mark.parametrize("with_padding", [False, True])
@on_every_rank
def test_greedy_and_top_k_prefer_the_lowest_id(group, split, with_padding):
    layout = layout_of(split, group)
    size = layout.vocab_size
    stored = torch.randint(-4, -1, (30, 12)).double()
    stored[0], stored[1], stored[:, size:] = -torch.inf, -1, 99
    logits = stored[:, :size]
    local = (
        own(stored, layout.widths, group)
        if with_padding
        else own(logits, token_counts(layout), group)
    )
    greedy = vocab_parallel_argmax(local, layout, group)
    tops = {k: vocab_parallel_topk(local, k, layout, group) for k in (1, 2, 5, size)}
    order = torch.tensor([sorted(range(size), key=lambda i: -row[i]) for row in logits.tolist()])
    assert torch.equal(greedy, order[:, 0])
    for k, top in tops.items():
        assert torch.equal(top.indices, order[:, :k])
        assert torch.equal(top.values, logits.gather(1, order[:, :k]))


@on_every_rank
def test_top_k_gradient(group):
    layout = layout_of("padding only", group)
    logits = torch.randn(4, 7, requires_grad=True)
    local = own(logits, token_counts(layout), group).detach().requires_grad_()
    vocab_parallel_topk(local, 3, layout, group).values.square().sum().backward()
    logits.topk(3).values.square().sum().backward()
    close(local.grad, own(logits.grad, token_counts(layout), group))


@pytest.mark.parametrize("trainable", ["adapter", "everything"])
@on_every_rank
def test_the_built_in_model(group, trainable):
    whole = build_model().train()
    whole.register_forward_hook(lambda module, inputs, output: output["logits"])
    if trainable == "everything":
        whole.requires_grad_()
    piece = shard(copy.deepcopy(whole), group)
    compare(whole, piece, example_inputs()["input_ids"], group)
    close(clip_grad_norm_(piece, 0.5), nn.utils.clip_grad_norm_(whole.parameters(), 0.5))
    assert_same_gradients(whole, piece, group)
    assert piece.embedding.weight is piece.head.table.weight
    assert sum(from_all(len(piece.embedding.weight), group)) == 259


@each_layout
@on_every_rank
def test_shard_makes_one_model_of_differently_seeded_ones(group, split):
    layout = layout_of(split, group)

    def build(seed):
        torch.manual_seed(seed)
        layers = nn.Sequential(
            VocabParallelEmbedding(12, 5, vocab_size=layout.vocab_size),
            nn.Dropout(0.3),
            LoRALinear(ColumnParallelLinear(5, 7, gather_output=False), 2, 3, 0.3),
            nn.GELU(),
            LoRALinear(RowParallelLinear(7, 5, input_is_parallel=True), 2, 3, 0.3),
            LoRALinear(nn.Linear(5, 5), 2, 3, 0.3),
            VocabParallelProjection(5, 12, vocab_size=layout.vocab_size),
        )
        return randomised(layers)

    piece = shard(build(dist.get_rank(group)), group, layout=layout)
    compare(build(0), copy.deepcopy(piece), torch.arange(layout.vocab_size), group)


@pytest.mark.parametrize("kind", [ColumnParallelLinear, RowParallelLinear])
@on_every_rank
def test_an_adapter_added_to_a_slice_is_the_whole_layers(group, kind):
    whole = kind(5, 7)
    piece = kind.from_full(whole, group)
    torch.manual_seed(0)
    expected = LoRALinear(whole, 2, 3)
    torch.manual_seed(dist.get_rank(group))
    close(LoRALinear(piece, 2, 3).whole_factors(), (expected.lora_a, expected.lora_b))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@on_every_rank
def test_half_precision(group, dtype):
    whole = nn.Sequential(ColumnParallelLinear(4, 7), RowParallelLinear(7, 4)).to(dtype)
    for parameter in whole.parameters():
        parameter.data.random_(-2, 3)  # Small whole numbers, whose sums are exact in any order.
    piece, x = shard(copy.deepcopy(whole), group), torch.ones(2, 4, dtype=dtype)
    assert_close(piece(x), whole(x), rtol=0, atol=0)


@on_every_rank
def test_saving_gathers_and_loading_cuts(group, tmp_path):
    whole, ids = build_model(), example_inputs()["input_ids"]
    for parameter in whole.parameters():
        if parameter.requires_grad:
            parameter.data += torch.randn_like(parameter) / 10
    save_adapter(shard(copy.deepcopy(whole), group), tmp_path / "adapter")
    piece = load_adapter(shard(build_model(), group), tmp_path / "adapter")
    close(piece(ids), whole(ids))
    loaded = load_adapter(build_model(), tmp_path / "adapter")
    assert_close(loaded.state_dict(), whole.state_dict(), rtol=0, atol=0)
    with pytest.raises(InputError, match="no part of an adapter"):  # On every rank.
        save_adapter(piece, tmp_path)


@on_every_rank
def test_refusals(group):
    size = dist.get_world_size(group)
    model = nn.Sequential(VocabParallelEmbedding(12, 3), nn.Linear(3, 12))
    model[1].weight = model[0].weight
    with pytest.raises(InputError, match=r"0\.weight and 1\.weight share one Parameter"):
        shard(model, group)
    assert len(model[0].weight) == 12
    with pytest.raises(InputError, match=f"over 4 ranks, but the group has {size}"):
        VocabParallelEmbedding.from_full(model[0], group, layout=VocabLayout([3] * 4, 12))
    with pytest.raises(InputError, match=f"Rank 5 .* group of {size}"):
        ColumnParallelLinear.from_full(model[1], group, rank=5)
    with pytest.raises(InputError, match="id 12 is outside"):
        VocabParallelEmbedding.from_full(model[0], group)(torch.tensor([12]))
    if dist.get_rank() == 0:
        with pytest.raises(InputError, match="Rank 0 is outside the group"):
            shard(model, GROUPS[2])


@on_every_rank
def test_one_rank_runs_no_collective(group):
    alone, ids = GROUPS[1], example_inputs()["input_ids"]
    with torch.autograd.profiler.profile() as trace:
        model = shard(build_model().train(), alone)
        logits = model(ids)["logits"]
        vocab_parallel_cross_entropy(logits, ids, model.head.layout, alone).backward()
        vocab_parallel_argmax(logits, model.head.layout, alone)
    assert not [event.name for event in trace.function_events if event.name.startswith("c10d")]
