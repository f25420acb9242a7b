import os
import shutil
import time

import numpy as np
import onnxruntime
import psutil
import pytest
import tiny
import torch

from lora_graph import InputError
from lora_graph.runtime import load


@pytest.mark.parametrize("adapter", [None, "pirate"])
def test_logits_match_the_eager_model(llama, loaded, adapter):
    ids = tiny.ids(3, 11)
    expected = tiny.logits(llama.pirate if adapter else llama.base, ids)
    tiny.assert_matches(loaded.run({"input_ids": ids}, adapter)["logits"], expected)
    tiny.assert_matches(loaded.logits(ids[0], 4, adapter), expected[0])


@pytest.mark.parametrize("mask", ["111000000", "000000111", "010010010"])
def test_real_tokens_match_solo_runs_however_they_are_padded(llama, loaded, mask):
    real = np.array([[bit == "1" for bit in row] for row in (mask, "1" * 9, "0" * 9)])
    ids = np.where(real, tiny.ids(3, 9), -100)
    logits = loaded.run({"input_ids": ids, "attention_mask": real.astype(int)})["logits"]
    assert np.isfinite(logits).all()
    for row in range(2):
        solo = tiny.logits(llama.base, ids[row, real[row]][None])
        tiny.assert_matches(logits[row, real[row]], solo[0])


def test_results_are_not_overwritten_by_later_calls(loaded):
    first = loaded.run({"input_ids": [[5, 6]]})["logits"]
    before = first.copy()
    loaded.run({"input_ids": [[7, 8]]})
    np.testing.assert_array_equal(first, before)


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        ({}, "'input_ids' is missing"),
        ({"ids": [[1]]}, "no input 'ids'"),
        ([[1]], "dict of arrays"),
        ({"input_ids": [1, 2]}, r"shape \[2\]"),
        ({"input_ids": [[1], [2, 3]]}, "not a numpy array"),
        ({"input_ids": [[]]}, "at least 1"),
        ({"input_ids": [[1.5]]}, "cannot hold"),
        ({"input_ids": [["a"]]}, "takes int64"),
        ({"input_ids": [[128]]}, "holds 128.*0 to 127"),
        ({"input_ids": [[-1]]}, "holds -1"),
        ({"input_ids": [[1, 2]], "attention_mask": [[1]]}, "in the shape of input_ids"),
        ({"input_ids": [[1, 2]], "attention_mask": [[1, 2]]}, "only 0 and 1"),
    ],
)
def test_bad_inputs_are_refused(loaded, inputs, cause):
    with pytest.raises(InputError, match=cause):
        loaded.run(inputs)


def test_a_model_that_is_no_decoder_runs_and_refuses_to_generate(compiled):
    module = torch.nn.Sequential(torch.nn.Linear(6, 16), torch.nn.GELU(), torch.nn.Linear(16, 3))
    x = np.random.default_rng(0).normal(size=(6, 5)).T  # Neither contiguous nor fp32.
    with compiled(module, (torch.randn(2, 6),)) as model:
        tiny.assert_matches(model.run({"input": x})["output"], module(torch.tensor(x).float()))
        with pytest.raises(InputError, match="cannot generate"):
            model.generate([[1]])
    with pytest.raises(InputError, match="closed"):
        model.run({"input": x})


def test_twelve_ranks_match(compiled):
    module, ids = tiny.model(num_hidden_layers=1), tiny.ids()
    with compiled(module, ranks=12) as model:
        tiny.assert_matches(model.run({"input_ids": ids})["logits"], tiny.logits(module, ids))


def swap_ranks(bundle):
    for old, new in [("rank0", "spare"), ("rank1", "rank0"), ("spare", "rank1")]:
        (bundle / old).rename(bundle / new)


def take_weights_from_another_export(bundle):
    with (bundle / "rank1/weights").open("r+b") as file:
        file.write(b"lora-graph export zzzz")


def take_a_stage_from_another_rank(bundle):
    stage = min((bundle / "rank0").glob("stage*.onnx"))
    shutil.copy(stage, bundle / "rank1")


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (swap_ranks, "rank0/weights is from .* rank 1"),
        (take_weights_from_another_export, "rank1/weights is from 'lora-graph export zzzz"),
        (take_a_stage_from_another_rank, "rank1/stage.* another rank"),
        (lambda bundle: os.truncate(bundle / "rank1/weights", 5000), "cut short"),
        (lambda bundle: os.truncate(bundle / "tokenizer.json", 50), "cut short"),
        (lambda bundle: shutil.rmtree(bundle / "rank1"), "Cannot read .*rank1"),
        (lambda bundle: (bundle / "manifest.json").unlink(), "not a bundle"),
    ],
)
def test_mixed_missing_and_cut_short_files_are_refused(llama, tmp_path, damage, cause):
    damage(shutil.copytree(llama.bundle, tmp_path / "copy"))
    with pytest.raises(InputError, match=cause):
        load(tmp_path / "copy")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"transport": "tcp"}, "local, mpi"),
        ({"threads": 0}, "thread count"),
        ({"provider": "abacus"}, "CPUExecutionProvider"),
        ({"max_batch": 0}, "at least 1"),
    ],
)
def test_bad_options_are_refused(llama, options, cause):
    with pytest.raises(InputError, match=cause):
        load(llama.bundle, **options)


def test_each_load_gets_its_own_threads_and_gives_them_back(llama, loaded):
    def threads():
        return {thread.id for thread in psutil.Process().threads()}

    def settles_at(count):
        """A pool's threads stay, but one that is ending, or another library's, may pass by."""
        for _ in range(500):
            if len(threads() - before) == count:
                return True
            time.sleep(0.01)
        return False

    before = threads()
    for count in (3, 1, 2):
        with load(llama.bundle, threads=count, provider="cpu") as model:
            model.generate([[5]], 2)
            assert settles_at(count - 1)  # The caller's thread works too.
    assert settles_at(0)


def test_the_application_can_still_open_its_own_sessions(llama, loaded):
    stage = llama.bundle / "rank0" / loaded.manifest.schedule[0].file
    assert onnxruntime.InferenceSession(stage).get_outputs()
