"""Models of our layers, traced and taken through the compiler."""

import copy
from collections import Counter

import onnx
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import lora_graph
from lora_graph.manifest import Manifest
from lora_graph.models.builtin import build_model, example_inputs
from lora_graph.nn import (
    ColumnParallelLinear,
    LoRALinear,
    RowParallelLinear,
    VocabParallelEmbedding,
    VocabParallelHead,
    VocabParallelLoRAProjection,
    VocabParallelProjection,
    gated_scan,
)
from lora_graph.runtime import load


class Recurrence(nn.Module):
    def __init__(self, learnt_start=False):
        super().__init__()
        self.start = nn.Parameter(torch.zeros(6)) if learnt_start else None

    def forward(self, x):
        state = None if self.start is None else self.start.expand(x.shape[0], -1)
        return gated_scan(x.sigmoid(), x, state)


class PaddedModel(nn.Module):
    """Each kind of layer and option that the built-in model lacks."""

    def __init__(self, learnt_start):
        super().__init__()
        torch.manual_seed(0)
        table = VocabParallelProjection(6, 16, vocab_size=13)
        self.layers = nn.Sequential(
            VocabParallelEmbedding(16, 6, padding_idx=1, vocab_size=13),
            LoRALinear(ColumnParallelLinear(6, 7, gather_output=True), 2, 3, 0.5),
            nn.LayerNorm(7),
            LoRALinear(RowParallelLinear(7, 6, input_is_parallel=False), 2, 3),
            Recurrence(learnt_start),
            LoRALinear(nn.Linear(6, 6), 1, 1),
            VocabParallelHead(nn.LayerNorm(6), 0.5, VocabParallelLoRAProjection(table, 2, 3)),
        )
        table.weight = self.layers[0].weight
        for parameter in self.parameters():
            nn.init.normal_(parameter, std=0.5)
        table.weight.data[13:] = 100

    def forward(self, input_ids):
        return {"logits": self.layers(input_ids)}


def greedy(model, prompt, count):
    ids = list(prompt)
    for _ in range(count):
        ids.append(model(torch.tensor([ids]))["logits"][0, -1].argmax().item())
    return ids[len(prompt) :]


def operators(file):
    return Counter(node.op_type for node in onnx.load(file, load_external_data=False).graph.node)


def test_whole_layers_trace_to_plain_operators_and_hints():
    axes = {0: torch.export.Dim("batch"), 1: torch.export.Dim("time")}
    model = build_model()
    program = torch.export.export(model, (), example_inputs(), dynamic_shapes={"input_ids": axes})
    calls = [node for node in program.graph.nodes if node.op == "call_function"]
    ours = Counter(
        node.args[1] if node.target is torch.ops.lora_graph.hint.default else str(node.target)
        for node in calls
        if node.target.namespace != "aten"
    )
    assert ours == {"column": 6, "row": 4, "vocabulary": 2, "lora_graph.gated_scan.default": 2}
    ids = torch.randint(259, (3, 70))
    assert_close(program.module()(input_ids=ids), model(ids))


@pytest.mark.parametrize(("ranks", "learnt_start"), [(1, False), (3, False), (2, True)])
def test_padded_tables_and_every_option_compile(tmp_path, ranks, learnt_start):
    model, ids = PaddedModel(learnt_start), torch.arange(13).repeat(3, 3)
    before = copy.deepcopy(model.state_dict())
    lora_graph.compile(model, (ids[:2, :5],), ranks=ranks, out=tmp_path / "bundle")
    assert_close(model.state_dict(), before, rtol=0, atol=0)
    model.eval()
    with load(tmp_path / "bundle", threads=1) as bundle:
        logits = bundle.run({"input_ids": ids.numpy()})["logits"]
        assert bundle.generate([[3, 12, 0]], max_new_tokens=6) == [greedy(model, [3, 12, 0], 6)]
    assert_close(torch.from_numpy(logits), model(ids)["logits"])


def test_the_exported_scan_is_one_operator_at_any_length(tmp_path):
    lora_graph.compile(Recurrence(), (torch.randn(2, 5, 6),), ranks=1, out=tmp_path / "bundle")
    counts = operators(tmp_path / "bundle/rank0/model.onnx")
    assert counts["Scan"] == 1 and not counts["Loop"]
    with load(tmp_path / "bundle", threads=1) as bundle:
        for time in (1, 7, 3000):
            x = torch.randn(3, time, 6)
            assert_close(torch.from_numpy(bundle.run({"x": x.numpy()})["output"]), Recurrence()(x))


def test_the_scan_splits_with_no_collective_and_carries_its_state(tmp_path):
    model, out = build_model(), tmp_path / "bundle"
    lora_graph.compile(model, example_inputs(), ranks=3, out=out)
    manifest = Manifest.read(out)
    # One sum for the embedding, and one for each column-row pair.
    assert [each.kind for each in manifest.collectives] == ["all_reduce"] * 5 + ["all_gather"]
    assert manifest.decoder.cached
    assert [state.kind for state in manifest.shards[0].states] == ["recurrent"] * 2
    prompts = [list(b"a longer prompt, abab abab"), list(b"hi"), [258]]
    with load(out, threads=1) as bundle:
        answers = bundle.generate(prompts, max_new_tokens=20, ignore_eos=True)
    assert answers == [greedy(model, prompt, 20) for prompt in prompts]
    # A model that read only the last token would answer otherwise.
    assert answers[0] != [
        greedy(model, [token], 1)[0] for token in [prompts[0][-1], *answers[0][:-1]]
    ]


def test_slices_are_refused(tmp_path):
    piece = ColumnParallelLinear.from_full(nn.Linear(3, 4), rank=1, world_size=2)
    model, inputs = nn.Sequential(LoRALinear(piece, 1, 1)), (torch.ones(2, 3),)
    with pytest.raises(ValueError, match=r"0\.base holds only a slice \(rank 1 of 2\)"):
        lora_graph.compile(model, inputs, ranks=2, out=tmp_path / "bundle")
    with pytest.raises(ValueError, match="holds only a slice"):
        torch.export.export(model, inputs)
    assert not list(tmp_path.iterdir())
