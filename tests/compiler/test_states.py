"""Decoders whose tokens meet in more than plain attention, and the states that they carry."""

import numpy as np
import onnxruntime
import pytest
import tiny
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import lora_graph
from lora_graph import InputError, passes
from lora_graph.graph import meta, ops
from lora_graph.runtime import load

HYBRID = {"layer_types": ["linear_attention", "full_attention"], "hidden_size": 64}
DELTA = {"linear_key_head_dim": 16, "linear_value_head_dim": 8, "linear_num_key_heads": 2}
MAMBA = {"hidden_size": 32, "state_size": 8, "num_hidden_layers": 1}
# With few heads, an indexer's scores tie at zero, and torch breaks ties in no set order.
INDEXER = {"indexer_n_heads": 24, "indexer_kv_heads": 1, "indexer_head_dim": 16}
INDEXER |= {"indexer_budget": 6, "indexer_compress_ratio": 3}
LATENT = {"q_lora_rank": 32, "kv_lora_rank": 16, "num_key_value_heads": 8, "num_hidden_layers": 1}
LATENT |= {"qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8, "head_dim": 8}
# Each with its rank count, which for some exceeds the heads that share keys.
MODELS = {
    "qwen3_5_text": (3, HYBRID | DELTA | {"linear_num_value_heads": 4}),
    "kimi_linear": (
        2,
        HYBRID | {"linear_head_dim": 8, "linear_num_heads": 3, "num_key_value_heads": 8},
    ),
    "qwen4_text": (
        2,
        DELTA | INDEXER | {"layer_types": ["indexed_attention"], "num_hidden_layers": 1},
    ),
    "deepseek_v32": (3, LATENT | {"index_topk": 5, "index_n_heads": 24, "index_head_dim": 16}),
    "mamba": (3, MAMBA),
    "mamba2": (2, MAMBA | {"num_heads": 4, "n_groups": 2, "chunk_size": 8}),
    "lfm2": (2, {"layer_types": ["conv", "full_attention"], "hidden_size": 64}),
    "bloom": (3, {"hidden_size": 48, "n_head": 6, "n_layer": 1}),
    "mpt": (2, {"d_model": 64, "n_layers": 1, "max_seq_len": 128}),
    "gpt_neo": (2, {"attention_types": [[["global", "local"], 1]], "window_size": 5}),
    "roberta": (2, {"is_decoder": True, "num_hidden_layers": 1}),
    "llama4_text": (
        3,
        {"attention_chunk_size": 5, "num_hidden_layers": 1, "num_experts_per_tok": 1},
    ),
}


def adapted(family):
    model = tiny.model(family, **MODELS[family][1])
    # PEFT refuses Mamba's out_proj, and routers.
    names = [name for name, x in model.named_modules() if type(x) is nn.Linear]
    spared = ("lm_head", "decoder", *["out_proj"] * ("mamba" in family))
    return tiny.adapt(model, target_modules=[name for name in names if not name.endswith(spared)])


def run_in_ragged_steps(file, ids, in_place):
    """Each row's logits, from steps that give the rows different numbers of tokens."""
    session = onnxruntime.InferenceSession(file)
    states = {}
    for past in session.get_inputs()[4:]:
        shape = [len(ids), *(size if isinstance(size, int) else 64 for size in past.shape[1:])]
        states[past.name] = np.zeros(shape, np.int64 if "int64" in past.type else np.float32)
    done, rows = np.zeros(len(ids), np.int64), [[] for _ in ids]
    for counts in map(np.array, [(9, 2, 1), (1, 1, 1), (1, 7, 2), (2, 3, 9)]):
        places = np.tile(np.arange(counts.max()), (len(ids), 1))
        step = np.take_along_axis(ids, np.minimum(done[:, None] + places, ids.shape[1] - 1), 1)
        given = {"input_ids": step, "past_lengths": done, "new_lengths": counts, "wanted": places}
        presents = {name: x if name in in_place else np.empty_like(x) for name, x in states.items()}
        binding = session.io_binding()
        for name, x in (given | states).items():
            binding.bind_cpu_input(name, x)
        binding.bind_output(session.get_outputs()[0].name)
        for name, x in presents.items():
            value = onnxruntime.OrtValue.ortvalue_from_numpy(x)
            binding.bind_ortvalue_output(name.replace("past", "present", 1), value)
        session.run_with_iobinding(binding)
        for row, logits, count in zip(rows, binding.get_outputs()[0].numpy(), counts, strict=True):
            row.extend(logits[:count])
        states, done = presents, done + counts
    return np.array(rows)


def finished(model, *example):
    program = lora_graph.trace(model, *example, ranks=1)
    for one in passes.PASSES:
        program = one(program)
    return passes.rank_programs(program)[0]


def check_steps(model, tmp_path, *example):
    """Returns the program."""
    programs = []

    def keep(program):
        programs.extend(passes.rank_programs(program))
        return program

    steps = [*passes.PASSES, keep]
    lora_graph.compile(model, *example, ranks=1, out=tmp_path / "one", verify=False, passes=steps)
    (program,) = programs
    assert passes.facts(program).decoder.cached
    in_place = {node.target for node in program.graph.nodes if node.meta.get(meta.IN_PLACE)}
    ids = tiny.ids(3, 13)
    ids[1, 4] = 0  # RoBERTa does not count its padding token
    expected = model(torch.as_tensor(ids)) if example else tiny.logits(model, ids)
    actual = run_in_ragged_steps(tmp_path / "one/rank0/model.onnx", ids, in_place)
    tiny.assert_matches(actual, expected)
    return program


@pytest.mark.parametrize("family", MODELS)
def test_ragged_chunks_give_the_logits_of_whole_rows(family, tmp_path):
    program = check_steps(adapted(family), tmp_path)
    assert passes.facts(program).decoder.ragged


@pytest.mark.parametrize("family", MODELS)
def test_it_is_split_and_generates_with_its_states(family, tmp_path):
    model, ranks = adapted(family), MODELS[family][0]
    manifest = lora_graph.compile(model, ranks=ranks, out=tmp_path / "bundle")
    whole = sum(p.nbytes for name, p in model.named_parameters() if "lora_" not in name)
    assert max(shard.weights_size for shard in manifest.shards) < (1 / ranks + 0.2) * whole
    assert manifest.decoder.cached
    prompts = [tiny.ids(1, length, seed=length)[0].tolist() for length in (11, 2)]
    with load(tmp_path / "bundle", threads=1) as bundle:
        answers = bundle.generate(prompts, max_new_tokens=4, ignore_eos=True)
    for prompt, answer in zip(prompts, answers, strict=True):
        assert answer == greedy_after(model, prompt, answer)


def greedy_after(model, prompt, answer):
    return tiny.logits(model, [prompt + answer])[0, len(prompt) - 1 : -1].argmax(1).tolist()


def test_a_hybrid_takes_drafts_earlier_turns_and_a_kept_adapter(tmp_path):
    family, sizes = "qwen3_5_text", MODELS["qwen3_5_text"][1] | {"max_position_embeddings": 1024}
    base = tiny.model(family, **sizes)
    tuned = tiny.adapt(base)
    kept = {"tuned": tiny.save(tuned, tmp_path / "adapter")}
    folder = tiny.save(base, tmp_path / "base")
    lora_graph.compile(folder, ranks=2, out=tmp_path / "bundle", keep_adapters=kept, verify=False)
    # Longer than a chunk, and with every token in it, so that each step has a draft to reject.
    prompt = tiny.ids(1, 600)[0].tolist()
    options = {"max_new_tokens": 8, "ignore_eos": True, "speculate": True}
    with load(tmp_path / "bundle", threads=1) as bundle:
        for model, adapter in ((base, None), (tuned, "tuned")):
            (answer,) = bundle.generate([prompt], adapter=adapter, **options)
            assert answer == greedy_after(model, prompt, answer)
        turn = [*prompt, *answer, 7, 8]
        (answer,) = bundle.generate([turn], adapter="tuned", **options)
    assert answer == greedy_after(tuned, turn, answer)


def test_a_hybrid_classifies_padded_rows(tmp_path):
    auto = transformers.AutoModelForSequenceClassification
    model = tiny.adapt(tiny.model("qwen3_next", auto, **MODELS["qwen3_5_text"][1]))
    lora_graph.compile(model, ranks=2, out=tmp_path / "bundle", verify=False)
    mask = np.arange(9) < np.array([[9], [4]])
    given = {"input_ids": (tiny.ids(2, 9, 120) + 3) * mask, "attention_mask": mask.astype(int)}
    with load(tmp_path / "bundle", threads=1) as bundle:
        tiny.assert_matches(bundle.run(given)["logits"], tiny.logits(model, **given))


class Written(nn.Module):
    """A decoder whose attention is products and a softmax, as tutorials write it."""

    def __init__(self, mask):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.head = nn.Embedding(128, 32), nn.Linear(32, 128)
        self.qkv, self.conv = nn.Linear(32, 96), nn.Conv1d(32, 32, 3, dilation=2, groups=4)
        self.register_buffer("seen", torch.ones(1, 1, 64, 64).tril())
        self.mask = mask

    def forward(self, input_ids):
        x = self.table(input_ids)
        x = self.conv(F.pad(x.transpose(1, 2), (4, 0))).transpose(1, 2)
        q, k, v = (y.unflatten(2, (4, 8)).transpose(1, 2) for y in self.qkv(x).chunk(3, 2))
        scores = self.mask(self, q @ k.mT / 8**0.5, x.shape[1])
        return self.head(x + (scores.softmax(-1) @ v).transpose(1, 2).flatten(2))


def from_table(model, scores, n):
    return scores.masked_fill(model.seen[:, :, :n, :n] == 0, -torch.inf)


def in_a_band(model, scores, n):
    return torch.where(torch.ones(n, n, dtype=torch.bool).tril().triu(-3), scores, -1e9)


def by_distance(model, scores, n):
    distance = torch.arange(n)[:, None] - torch.arange(n)
    return (scores - distance.abs().float().log1p()).masked_fill(distance < 0, -torch.inf)


@pytest.mark.parametrize("mask", [from_table, in_a_band, by_distance])
def test_attention_that_is_written_out_gets_a_cache(mask, tmp_path):
    program = check_steps(Written(mask), tmp_path, torch.as_tensor(tiny.ids()))
    (attention,) = passes.calls(program, ops.cached_attention)
    assert (attention.args[-1] is None) == (mask is from_table)  # which says no more than "causal"


def sees_ahead(model, scores, n):
    return scores.masked_fill(torch.ones(n, n, dtype=torch.bool).triu(2), -torch.inf)


def by_length(model, scores, n):
    return in_a_band(model, scores + torch.arange(n) / n, n)


@pytest.mark.parametrize("mask", [sees_ahead, by_length])
def test_a_mask_that_later_tokens_would_change_gets_no_cache(mask):
    program = finished(Written(mask), torch.as_tensor(tiny.ids()))
    assert not passes.facts(program).decoder.cached
    assert "reruns the whole sequence" in passes.facts(program).notes[-1]


@torch.library.custom_op("states_test::add_previous", mutates_args=())
def add_previous(x: torch.Tensor) -> torch.Tensor:
    return x + F.pad(x, (0, 0, 1, 0))[:, :-1]


add_previous.register_fake(torch.empty_like)


@passes.state_rule(add_previous)
def carry_previous(node, step):
    def rewrite(build):
        x = node.args[0]
        past = step.past(build, "previous", [1, passes.shape_of(x)[2]])
        step.carry(past, build.call(ops.take_tokens, x, step.last_places))
        earlier = build.call(torch.ops.aten.slice.Tensor, build.cat([past, x], 1), 1, 0, -1)
        return build.call(torch.ops.aten.add.Tensor, x, earlier)

    return rewrite


def test_an_op_of_the_users_gets_its_state_from_a_rule(tmp_path):
    model = Written(from_table)
    model.table.register_forward_hook(lambda module, ids, x: add_previous(x))
    check_steps(model, tmp_path, torch.as_tensor(tiny.ids()))


def test_dynamic_rope_serves_its_original_length_and_refuses_more(tmp_path):
    rope = {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 4.0}
    model = tiny.adapt(
        tiny.model(rope_parameters=rope, max_position_embeddings=32, num_hidden_layers=1)
    )
    expected = tiny.logits(model, tiny.ids(2, 32))
    tiny.logits(model, tiny.ids(1, 80))  # leaves its frequencies stretched
    assert lora_graph.compile(model, out=tmp_path / "bundle").decoder.cached
    with load(tmp_path / "bundle", threads=1) as bundle:
        tiny.assert_matches(bundle.run({"input_ids": tiny.ids(2, 32)})["logits"], expected)
        with pytest.raises(InputError, match="32"):
            bundle.run({"input_ids": tiny.ids(1, 33)})
        (answer,) = bundle.generate([[5] * 30], max_new_tokens=9, ignore_eos=True)
    assert len(answer) <= 3


def test_positions_that_are_counted_stay_inside_their_table():
    model = adapted("roberta")
    assert passes.facts(finished(model)).max_sizes == {"seq": 127}
    tiny.logits(model, np.full((1, 127), 5))
    with pytest.raises((IndexError, RuntimeError)):
        tiny.logits(model, np.full((1, 128), 5))
