"""T5 and BART, against transformers' `generate` on the unmerged model."""

import json
import sys
from types import SimpleNamespace

import numpy as np
import openai
import pytest
import tiny
import torch
import transformers
from running import MPIEXEC, finished, serving

import lora_graph
from lora_graph.errors import InputError, VerificationError
from lora_graph.passes import PASSES, Builder, calls, name_of, rank_programs, tidy
from lora_graph.runtime import load
from lora_graph.runtime.api import ContextError
from lora_graph.verify.replay import verify_bundle

AUTO = transformers.AutoModelForSeq2SeqLM
PROMPTS = [(tiny.ids(1, length, 120, length)[0] + 4).tolist() for length in (9, 1, 40, 17)]


def bart():
    sizes = {"decoder_layers": 2, "decoder_attention_heads": 8, "max_position_embeddings": 48}
    model = tiny.model(
        "bart", AUTO, encoder_ffn_dim=128, decoder_ffn_dim=128, init_std=0.1, **sizes
    )
    model.generation_config.update(forced_bos_token_id=1, no_repeat_ngram_size=2)
    return model


def expected(model, prompts=PROMPTS, count=12, **options):
    rows = (torch.tensor([ids]) for ids in prompts)
    found = (model.generate(input_ids=x, max_new_tokens=count, **options) for x in rows)
    return [row[0, 1:].tolist() for row in found]


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder, base = tmp_path_factory.mktemp("t5"), tiny.t5()
    tiny.save(base, folder / "base", tiny.tokenizer(chat_template=None))
    models = {}
    for seed, name in enumerate(["folded", "kept"]):
        models[name] = tiny.adapt(base, seed, task_type="SEQ_2_SEQ_LM")
        tiny.save(models[name], folder / name, base=folder / "base")
    kept = {"kept": folder / "kept"}
    lora_graph.compile(adapter=folder / "folded", keep_adapters=kept, out=folder / "bundle")
    with load(folder / "bundle", threads=1, max_batch=3, prefix_cache_mb=8) as model:
        yield SimpleNamespace(model=model, folder=folder, **models)


def test_requests_come_and_go_with_their_own_sources_and_adapters(exported):
    model, prompts = exported.model, PROMPTS * 2
    wanted = [(count, name) for count in (12, 3, 7, 20) for name in (None, "kept")]
    options = [model.prompts.options(max_new_tokens=n, adapter=name) for n, name in wanted]
    requests = [model.request(*pair) for pair in zip(prompts, options, strict=True)]
    for request in requests:
        model.engine.add(request)
        model.advance()
    while model.engine.busy:
        model.advance()
    for request, ids, (count, name) in zip(requests, prompts, wanted, strict=True):
        reference = exported.kept if name else exported.folded
        assert [request.tokens[1:]] == expected(reference, [ids], count)
        assert request.memory is None
    assert len({tuple(request.tokens[:3]) for request in requests}) > 2


def test_the_encoder_runs_once_for_a_prompt(exported, monkeypatch):
    encoder, runs = exported.model.runner.ranks.encoder, []
    run = encoder.run
    monkeypatch.setattr(encoder, "run", lambda *x, **y: runs.append(x) or run(*x, **y))
    (completion,) = exported.model.complete(["Hello"], max_new_tokens=12)
    tokenizer = tiny.tokenizer()
    assert [completion.tokens] == expected(exported.folded, [tokenizer.encode("Hello")])
    assert completion.text == tokenizer.decode(completion.tokens, skip_special_tokens=True)
    assert len(runs) == 1


def test_run_takes_transformers_arguments(exported):
    mask = np.arange(9) < np.array([[9], [4]])
    inputs = {"attention_mask": mask, "decoder_input_ids": tiny.ids(2, 5, seed=1)}
    logits = exported.model.run({"input_ids": tiny.ids(), **inputs})["logits"]
    tiny.assert_matches(logits, tiny.logits(exported.folded, tiny.ids(), **inputs))
    with pytest.raises(InputError, match="input_ids and decoder_input_ids"):
        exported.model.run({"input_ids": tiny.ids()})


def test_what_cannot_work_is_refused(exported):
    model, bundle = exported.model, exported.folder / "bundle"
    with pytest.raises(ContextError, match="the encoder reads 4096"):
        model.generate([[5] * 4097])
    with pytest.raises(InputError, match="ids run from"):
        model.generate([[128]])
    with pytest.raises(InputError, match="has no logprobs"):
        model.complete(["a"], prompt_logprobs=True)
    with pytest.raises(InputError, match="does not hear speech"):
        model.transcribe(np.zeros(100))
    with pytest.raises(InputError, match="takes no batch_invariant"):
        load(bundle, threads=1, batch_invariant=True)


def test_the_sources_count_against_the_memory_budget(exported):
    with load(exported.folder / "bundle", threads=1, kv_cache_mb=1) as model:
        with pytest.raises(InputError, match="What the encoder makes of 400 tokens"):
            model.generate([[5] * 400], 4)
        for token in (5, 6):
            model.engine.add(model.request([token] * 150, model.prompts.options(max_new_tokens=4)))
        model.advance()
        assert model.engine.running == 1


def test_refit_folds_another_adapter(exported, tmp_path):
    lora_graph.refit(
        exported.folder / "bundle", adapter=exported.folder / "kept", out=tmp_path / "b"
    )
    assert verify_bundle(tmp_path / "b").probes
    with load(tmp_path / "b", threads=1) as model:
        assert model.generate(PROMPTS, 12) == expected(exported.kept)


def test_every_mpi_rank_generates(exported, tmp_path):
    program = (
        "import json, sys; from lora_graph.runtime import load;"
        "model = load(sys.argv[1], transport='mpi', threads=1);"
        "results = model.generate(json.loads(sys.argv[2]), 12, adapter='kept');"
        "open(f'{model.transport.process}.json', 'w').write(json.dumps(results))"
    )
    arguments = exported.folder / "bundle", json.dumps(PROMPTS)
    result = finished(MPIEXEC, "-n", 2, sys.executable, "-c", program, *arguments, cwd=tmp_path)
    assert (result.returncode, result.stderr) == (0, "")
    results = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    assert results == [expected(exported.kept)] * 2


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_bart_follows_its_generation_settings(ranks, tmp_path):
    adapted = tiny.adapt(bart())
    manifest = lora_graph.compile(adapted, ranks=ranks, out=tmp_path / "b", check_passes=ranks == 1)
    assert manifest.decoder.cached and manifest.verdict.adapter_slope == pytest.approx(1, abs=1e-3)
    with load(tmp_path / "b", threads=1) as model:
        assert model.generate(PROMPTS, 12) == expected(adapted)
        with pytest.raises(ContextError, match="the encoder reads 48"):
            model.generate([[5] * 49])
    if ranks == 1:  # The prompt is the encoder's, so it takes no room from the answer.
        with serving(tmp_path / "b") as server:
            client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
            body = {"prompt": PROMPTS[2], "max_tokens": 12, "temperature": 0}
            usage = client.post("/completions", cast_to=object, body=body)["usage"]
        assert usage["completion_tokens"] == len(expected(adapted)[2])


@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_a_fault_in_the_encoder_is_caught_and_named(precision, tmp_path):
    path, adapted = "encoder.block.1.layer.1.DenseReluDense.wo", tiny.adapt(tiny.t5())

    def halve(program):
        for part in rank_programs(program):
            (node,) = (x for x in calls(part, torch.ops.aten.linear.default) if name_of(x) == path)
            users = list(node.users)
            half = Builder(node.next).call(torch.ops.aten.mul.Tensor, node, 0.5)
            for user in users:
                user.replace_input_with(node, half)
        return tidy(program)

    options = {"precision": precision, "ranks": 1, "out": tmp_path / "b"}
    assert lora_graph.compile(adapted, **options).verdict.graph_error < 1e-4
    with pytest.raises(VerificationError, match=r"first module that differs is encoder\.block\.1"):
        lora_graph.compile(adapted, passes=[*PASSES, halve], **options)
