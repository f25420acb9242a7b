"""What the probes reach, and sound exports that must not raise an alarm."""

import numpy as np
import peft
import pytest
import tiny
import torch
import transformers
from torch import nn

import lora_graph
from lora_graph import VerificationError
from lora_graph.models.opening import open_source
from lora_graph.runtime import load
from lora_graph.runtime.record.stored import Record
from lora_graph.verify.export import verify_export
from lora_graph.verify.judging.compare import Mismatch
from lora_graph.verify.judging.trial import Trial
from lora_graph.verify.probes.draw import draw_probes
from lora_graph.verify.replay import check_loaded, verify_bundle


def stored_probes(bundle):
    return Record.read(bundle / "probes.safetensors").probes


def one_layer(model_type, **settings):
    return tiny.model(model_type, num_hidden_layers=1, **settings)


@pytest.fixture(scope="module")
def windowed(tmp_path_factory):
    """A bundle with a window of 40 tokens, and its manifest."""
    bundle = tmp_path_factory.mktemp("window") / "bundle"
    model = one_layer("mistral", sliding_window=40, vocab_size=131)
    return bundle, lora_graph.compile(model, out=bundle, ranks=3, tokenizer=tiny.tokenizer())


def test_probes_reach_every_ranks_ids_padding_cached_steps_and_past_the_window(windowed):
    bundle, manifest = windowed
    probes = stored_probes(bundle)
    fed = {
        token
        for probe in probes
        for step in probe.feeds()
        for row in step.tokens(probe.inputs["input_ids"])
        for token in row
    }
    for ids in map(manifest.vocab_layout.tokens, range(3)):
        assert {ids[0], ids[-1]} <= fed
    steps = [step for probe in probes for step in probe.feeds()]
    assert any(len(set(step.new)) > 1 and len(set(step.past)) > 1 for step in steps)
    assert any(step.past == [0] and step.new == [1] for step in steps)
    assert any(step.past == [0] and step.new[0] > 40 for step in steps)
    assert any(step.past[0] > 40 and step.new == [1] for step in steps)


def test_a_window_that_is_one_token_off_shows_only_in_the_long_probe(windowed):
    other = open_source(one_layer("mistral", sliding_window=41, vocab_size=131))
    with pytest.raises(VerificationError, match=r"a row of 128 tokens.*layers\.0\.self_attn"):
        verify_export(other, windowed[0], {})


def drawn(manifest, model, windows=()):
    """The lengths of the long probes in a context of 100,000 tokens, and the notes."""
    manifest = manifest.model_copy(deep=True)
    manifest.decoder.context, manifest.max_sizes = 100_000, {}
    probes, notes = draw_probes(open_source(model), manifest, windows)
    return [probe.inputs["input_ids"].shape[1] for probe in probes if probe.first], notes


def test_long_probes_pass_256_tokens_each_window_and_each_side_of_a_rope_switch(windowed):
    def model(kind="mistral", window=None, **settings):
        return one_layer(kind, sliding_window=window, max_position_embeddings=100_000, **settings)

    assert drawn(windowed[1], model()) == ([264], [])
    assert drawn(windowed[1], model(window=4096)) == ([4128], [])
    assert drawn(windowed[1], model(), windows={1000}) == ([1032], [])
    factors = {"short_factor": [1.0] * 8, "long_factor": [2.0] * 8}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, **factors}
    switching = model("phi3", rope_parameters=rope, original_max_position_embeddings=2048)
    assert drawn(windowed[1], switching) == ([264, 2080], [])
    lengths, (note,) = drawn(windowed[1], model(window=65_536))
    assert lengths == [264]
    assert "65,536 (sliding_window)" in note


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda tokenizer: tokenizer.add_tokens(["world"]), "ids for the text"),
        (lambda tokenizer: setattr(tokenizer, "chat_template", "{{ messages }}"), "for a chat"),
        (lambda tokenizer: setattr(tokenizer, "eos_token", "<unk>"), r"stop tokens \[3\]"),
    ],
)
def test_text_is_held_to_the_loaded_tokenizer(windowed, change, expected):
    change(tokenizer := tiny.tokenizer())
    model = one_layer("mistral", sliding_window=40, vocab_size=131)
    with pytest.raises(VerificationError, match=expected):
        verify_export(open_source(model, tokenizer=tokenizer), windowed[0], {})


def test_an_untrained_adapter_passes_with_a_note_in_a_short_context(tmp_path):
    base = one_layer("gpt2", max_position_embeddings=5)
    model = peft.get_peft_model(base, peft.LoraConfig(fan_in_fan_out=True))
    verdict = lora_graph.compile(model, out=tmp_path / "bundle").verdict
    assert verdict.adapter_slope is None
    assert any("no measurable effect" in note for note in verdict.notes)


def test_an_encoder_is_probed_at_batch_one_and_with_padding_on_both_sides(tmp_path):
    model = tiny.adapt(one_layer("bert", auto=transformers.AutoModelForSequenceClassification))
    lora_graph.compile(model, out=tmp_path / "bundle", precision="int4")
    single, batch, shortest, long = (
        probe.inputs["attention_mask"] for probe in stored_probes(tmp_path / "bundle")
    )
    assert len(single) == shortest.shape[1] == 1
    assert single.shape[1] != batch.shape[1] != long.shape[1] == 128
    assert batch[:, [0, -1]].tolist() == [[1, 1], [1, 0], [0, 1]]
    assert verify_bundle(tmp_path / "bundle").probes == 4
    with load(tmp_path / "bundle") as loaded:
        assert check_loaded(loaded)


class Mixed(nn.Module):
    """Takes positive floats and lengths; gives a masked score, integers, a scalar and a weight."""

    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(6, 32), nn.Linear(32, 6)

    def forward(self, x, lengths):
        real = torch.arange(x.shape[1]) < lengths[:, None]
        scores = self.down(self.up(x.log()).relu()).masked_fill(~real[..., None], -torch.inf)
        return scores, scores[:, 0].argmax(-1), scores[:, 0].sum(), self.down.bias


def test_probes_stay_in_a_modules_domain_and_masks_must_match(tmp_path):
    torch.manual_seed(0)
    examples = (torch.rand(2, 5, 6) + 0.1, torch.tensor([5, 2]))
    verdict = lora_graph.compile(Mixed(), examples, out=tmp_path / "bundle").verdict
    assert (verdict.probes, verdict.notes) == (4, [])
    assert all((probe.inputs["x"] > 0).all() for probe in stored_probes(tmp_path / "bundle"))
    assert verify_bundle(tmp_path / "bundle").probes == 4


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x):
        return self.linear(x) * (2 if x.shape[1] > 1 else 1)


def test_a_branch_for_size_one_is_never_served_wrongly(tmp_path):
    try:
        manifest = lora_graph.compile(Branching(), (torch.randn(2, 5, 4),), out=tmp_path / "b")
    except VerificationError as error:
        assert "is 1" in str(error)
    else:
        assert manifest.min_sizes[manifest.inputs[0].shape[1]] == 2


class Cancelling(nn.Module):
    """The difference of two nearly equal products, which amplifies their rounding."""

    def __init__(self, gap):
        super().__init__()
        self.up, self.first, self.second = nn.Linear(64, 256), *(nn.Linear(256, 64) for _ in "ab")
        self.second.load_state_dict(self.first.state_dict())
        self.second.weight.data *= 1 + gap * torch.randn(64, 256)

    def forward(self, x):
        return self.first(self.up(x).tanh()) - self.second(self.up(x.clone()).tanh())


def test_a_pass_on_a_retry_is_reported(tmp_path, monkeypatch):
    """The first draw fails, where two experts are said to tie."""
    run, draws = Trial.run, []

    def unlucky(trial):
        draws.append((main := trial.runs.comparisons[0]).probes[0])
        if len(draws) > 1:
            return run(trial)
        main.eager.closest_ties[draws[0].name] = 0.0
        raise Mismatch(main, draws[0], "it was off")

    monkeypatch.setattr(Trial, "run", unlucky)
    verdict = lora_graph.compile(one_layer("mixtral"), ranks=1, out=tmp_path / "bundle").verdict
    assert not np.array_equal(*(probe.inputs["input_ids"] for probe in draws))
    assert any("passed on a retry" in note for note in verdict.notes)


def test_an_ill_conditioned_model_gets_a_higher_limit_but_not_any_limit(tmp_path):
    torch.manual_seed(0)
    example = (torch.randn(2, 64),)
    verdict = lora_graph.compile(Cancelling(1e-3), example, out=tmp_path / "a").verdict
    assert 1e-4 < verdict.max_error <= verdict.limit <= 1e-3
    assert "amplifies" in verdict.notes[0]
    assert verify_bundle(tmp_path / "a").probes == 2
    with pytest.raises(VerificationError):
        lora_graph.compile(Cancelling(1e-5), example, out=tmp_path / "b")


@pytest.mark.parametrize(
    ("model_type", "precision"), [("gpt2", "int4"), ("mixtral", "int4"), ("mixtral", "fp16")]
)
def test_nearly_uniform_logits_and_close_routing_raise_no_alarm(tmp_path, model_type, precision):
    torch.manual_seed(0)
    config = tiny.config(model_type, num_hidden_layers=1)
    model = transformers.AutoModelForCausalLM.from_config(config)
    verdict = lora_graph.compile(model, out=tmp_path / "bundle", precision=precision).verdict
    assert np.isfinite(verdict.kl)
    assert verdict.graph_error < verdict.graph_limit == 1e-4
    assert verify_bundle(tmp_path / "bundle").probes == 4
