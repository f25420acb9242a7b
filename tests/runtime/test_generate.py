from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tiny
import torch
from running import greedy

from lora_graph import InputError, RankError
from lora_graph.cli import main
from lora_graph.nn import gated_scan
from lora_graph.runtime import Options, load

PROMPTS = [tiny.ids(1, length, seed=length)[0].tolist() for length in (3, 9, 1, 40, 17)]


def steps_taken(model, *args, **options):
    before = model.runner.steps
    return model.generate(*args, ignore_eos=True, **options), model.runner.steps - before


@pytest.mark.parametrize("adapter", [None, "pirate"])
def test_a_batch_of_unequal_prompts_gives_the_eager_tokens(llama, loaded, adapter):
    expected = [greedy(llama.pirate if adapter else llama.base, prompt, 12) for prompt in PROMPTS]
    tokens, steps = steps_taken(loaded, PROMPTS, 12, adapter=adapter)
    assert tokens == expected
    assert steps < 12 + len(PROMPTS)


def test_a_long_prompt_is_read_in_chunks_while_others_go_on(llama, loaded):
    long = tiny.ids(1, 1020)[0].tolist()  # Its answer also outgrows the cache.
    requests = [
        loaded.request(prompt, Options(max_new_tokens=8, ignore_eos=True, speculate=False))
        for prompt in (long, PROMPTS[0])
    ]
    for request in requests:
        loaded.engine.add(request)
    for _ in range(3):
        loaded.advance()
    assert [len(request.take_news().tokens) for request in requests] == [0, 3]
    while loaded.engine.busy:
        loaded.advance()
    assert requests[0].tokens == long + greedy(llama.base, long, 8)


def test_requests_that_join_and_leave_at_random_equal_solo_runs(llama, loaded):
    random, requests = np.random.default_rng(0), []
    with load(llama.bundle, threads=1, max_batch=5, prefix_cache_mb=1) as model:
        for seed in range(60):
            options = Options(
                max_new_tokens=random.integers(1, 30),
                adapter=random.choice([None, "pirate"]),
                temperature=random.choice([0, 0, 0.7]),
                seed=seed,
            )
            length = random.choice([1, 4, 30, 300], p=[0.2, 0.4, 0.3, 0.1])
            prompt = PROMPTS[3][: random.integers(40)] + random.integers(128, size=length).tolist()
            requests.append((prompt, model.request(prompt, options)))
            model.engine.add(requests[-1][1])
            for _ in range(random.integers(6)):
                model.advance()
            if seed % 7 == 0:
                requests[random.integers(len(requests))][1].finish("cancelled")
        while model.engine.busy:
            model.advance()
    assert any(request.reused for _, request in requests)
    for prompt, request in requests:
        solo = prompt + loaded.generate([prompt], **dict(request.options, speculate=False))[0]
        cancelled = request.finish_reason == "cancelled"
        assert request.tokens == (solo[: len(request.tokens)] if cancelled else solo)


def test_threads_can_share_a_model(loaded):
    with ThreadPoolExecutor(4) as pool:
        tokens = list(pool.map(lambda prompt: loaded.generate([prompt], 20)[0], PROMPTS))
    assert tokens == loaded.generate(PROMPTS, 20)


def test_a_prefix_is_reused_only_for_the_same_adapter(llama, loaded):
    with load(llama.bundle, threads=1, prefix_cache_mb=8) as model:
        turn = PROMPTS[3] + model.generate([PROMPTS[3]], 10, ignore_eos=True)[0] + [7, 8]
        for adapter, reused in [("pirate", 0), (None, 49)]:
            request = model.request(turn, Options(max_new_tokens=5, adapter=adapter))
            model.engine.add(request)
            while model.engine.busy:
                model.advance()
            assert request.reused == reused
            assert request.tokens == turn + loaded.generate([turn], 5, adapter=adapter)[0]


def test_generation_ends_on_the_models_stop_token(loaded):
    sampled = {"temperature": 2, "seed": 0, "max_new_tokens": 2000}
    [whole] = loaded.generate([[5]], ignore_eos=True, **sampled)
    [completion] = loaded.complete([[5]], **sampled)
    assert completion.tokens == whole[: whole.index(2) + 1]
    assert completion.finish_reason == "stop"


def test_a_stream_adds_up_to_the_text_before_the_stop_string(loaded):
    sampled = {"temperature": 1, "seed": 3, "max_new_tokens": 40, "ignore_eos": True}
    [whole] = loaded.complete(["Hello"], **sampled)
    assert (whole.text, whole.finish_reason) == (loaded.tokenizer.decode(whole.tokens), "length")
    stop = whole.text[20:23]
    pieces = list(loaded.stream("Hello", stop=stop, **sampled))
    assert "".join(piece.text for piece in pieces) == whole.text.split(stop)[0]
    assert [piece.finish_reason for piece in pieces[-2:]] == [None, "stop"]


def test_closing_a_stream_frees_its_row(loaded):
    stream = loaded.stream([5], ignore_eos=True)
    next(stream)
    stream.close()
    loaded.advance()
    assert not loaded.engine.busy


def test_logprobs_are_the_eager_models(llama, loaded):
    [completion] = loaded.complete(
        [PROMPTS[0]], max_new_tokens=6, temperature=2, seed=1, logprobs=3
    )
    logits = tiny.logits(llama.base, [PROMPTS[0] + completion.tokens])[0, 2:-1]
    rows = torch.tensor(logits).log_softmax(-1)
    for entry, row in zip(completion.logprobs, rows, strict=True):
        assert entry.logprob == pytest.approx(row[entry.token].item(), abs=1e-4)
        assert list(entry.top) == row.topk(3).indices.tolist()


def test_generation_ends_at_the_context(loaded):
    assert len(loaded.generate([[5] * 4090], 50, ignore_eos=True)[0]) == 6


@pytest.mark.parametrize(
    ("prompts", "options", "cause"),
    [
        ([[]], {}, "empty"),
        ([[128]], {}, "0 to 127"),
        ([1, 2], {}, "list of token ids"),
        ("text", {}, "list of prompts"),
        ([[5] * 4096], {}, "context of 4096"),
        (["a" * 5000], {}, "5000 tokens"),
        (["\udc80"], {}, "not valid Unicode"),
        ([[5]], {"adapter": "poet"}, "no adapter 'poet'; it has pirate"),
        ([[5]], {"max_new_tokens": -1}, "max_new_tokens"),
        ([[5]], {"temperature": float("nan")}, "temperature"),
        ([[5]], {"beams": 2}, "beams"),
    ],
)
def test_bad_requests_are_refused(loaded, prompts, options, cause):
    with pytest.raises(InputError, match=cause):
        loaded.generate(prompts, **options)
    assert not loaded.engine.busy


class Mixer(torch.nn.Module):
    """A language model whose positions meet in `mix`."""

    def __init__(self, mix):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.head = torch.nn.Embedding(128, 16), torch.nn.Linear(16, 128)
        self.mix = mix

    def forward(self, input_ids):
        return self.head(self.mix(self.table(input_ids)))


@pytest.mark.parametrize(
    ("mix", "cached"),
    [
        (lambda x: gated_scan(x.sigmoid(), x), True),
        (lambda x: x - x.mean(1, keepdim=True) / 2, False),
    ],
    ids=["scan", "no cache"],
)
def test_models_without_attention_generate(compiled, mix, cached):
    module, prompts = Mixer(mix), [*PROMPTS, [3, 4] * 150]
    with compiled(module, (torch.tensor(tiny.ids()),), max_batch=4, prefix_cache_mb=1) as model:
        assert model.manifest.decoder.cached == cached
        for _ in range(2):  # The second turn starts from the first one's states.
            tokens = model.generate(prompts, 10)
            assert tokens == [greedy(module, prompt, 10) for prompt in prompts]
            prompts = [old + new + [9] for old, new in zip(prompts, tokens, strict=True)]


def test_speculation_saves_steps_where_text_repeats_and_changes_no_token(compiled):
    module = tiny.model(num_hidden_layers=1, max_position_embeddings=256)
    # With little left of attention, each token decides the next, so the text soon cycles.
    module.model.layers[0].self_attn.o_proj.weight.data *= 0.01
    with compiled(module) as model:
        for prompts in (PROMPTS[:1], PROMPTS[:3]):
            plain, plain_steps = steps_taken(model, prompts, 200, speculate=False)
            fast, fast_steps = steps_taken(model, prompts, 200)
            assert fast == plain
            assert fast_steps < plain_steps / 2


def test_the_cache_is_refilled_where_the_rope_changes(compiled):
    factors = {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    rope = {"rope_type": "longrope", "rope_theta": 100.0, **factors}
    module = tiny.model("phi3", original_max_position_embeddings=16, rope_parameters=rope)
    with compiled(module, prefix_cache_mb=1) as model:
        assert model.manifest.decoder.refill_at == [16]
        for prompt in (PROMPTS[3][:10], PROMPTS[3], PROMPTS[3][:12], [5, 6] * 5):
            expected = greedy(module, prompt, 12)
            assert model.generate([prompt], 12, ignore_eos=True) == [expected]


def test_a_bundle_with_no_tokenizer_reads_and_writes_ids(compiled):
    module = Mixer(torch.tanh)
    with compiled(module, (torch.tensor(tiny.ids()),)) as model:
        [completion] = model.complete(["[1, 2, 3]"], max_new_tokens=4)
        assert completion.text.split() == list(map(str, greedy(module, [1, 2, 3], 4)))
        with pytest.raises(InputError, match="no tokenizer"):
            model.complete(["Hello"])


def test_logits_that_are_not_finite_are_an_error_not_a_token(compiled):
    with compiled(Mixer(torch.log), (torch.tensor(tiny.ids()),)) as model:
        with pytest.raises(RankError, match="not finite"):
            model.generate([[1, 2]])
        assert not model.engine.busy


def test_the_command_prints_only_the_new_text(llama, loaded, capsys, tmp_path):
    (tmp_path / "prompt.txt").write_bytes(b"\xef\xbb\xbfHi\r\nthere\r\n")
    [plain, chat] = loaded.complete(
        ["Hi\nthere", [{"role": "user", "content": "Hi"}]], max_new_tokens=9, adapter="pirate"
    )
    command = ["generate", str(llama.bundle), "--max-new-tokens", "9", "--adapter", "pirate"]
    assert main([*command, "--prompt-file", str(tmp_path / "prompt.txt")]) == 0
    assert main([*command, "--prompt", "Hi", "--chat"]) == 0
    assert capsys.readouterr().out == f"{plain.text}\n{chat.text}\n"
    assert main([*command, "--prompt", "Hi", "--top-p", "2"]) == 2
    assert "top_p" in capsys.readouterr().err
