"""int4's head: rough logits for every token, and int8's for the best."""

import numpy as np
import onnxruntime as ort
import pytest
import tiny
import torch
from torch import nn

import lora_graph
from lora_graph.export.lowering.head import SHORTLIST
from lora_graph.manifest import Manifest
from lora_graph.runtime import load
from lora_graph.verify.judging import rounding

VOCABULARY, WIDTH = 9001, 100
IDS = tiny.ids(2, 5, VOCABULARY)
FINE, ROUGH = 0.02, 0.08  # of the product's spread: above int8's error, and below int4's


class Bigrams(nn.Module):
    """Its bias decides which tokens are best, and puts every logit below a padding row's zero."""

    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)
        self.head.weight.data.normal_(0, WIDTH**-0.5), self.head.bias.data.normal_(-50, 2)

    def forward(self, ids):
        return self.head(self.table(ids))


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    return Bigrams()


@pytest.fixture(scope="module")
def expected(model):
    return model(torch.from_numpy(IDS)).detach().numpy()


@pytest.fixture(scope="module", params=[[VOCABULARY], [4200, 5200]], ids=str)
def bundle(model, request, tmp_path_factory):
    out, widths = tmp_path_factory.mktemp("head") / "bundle", request.param
    options = {"ranks": len(widths), "vocab_layout": widths, "verify": False}
    lora_graph.compile(model, (torch.from_numpy(IDS),), precision="int4", out=out, **options)
    return out


def error_at(places, actual, expected):
    return np.take_along_axis(actual - expected, places, -1).std()


def test_the_best_tokens_are_scored_finely(bundle, expected):
    with load(bundle, threads=1) as loaded:
        (actual,) = loaded.run({"ids": IDS}).values()
    order = np.argsort(-expected)
    assert error_at(order[..., : SHORTLIST // 2], actual, expected) < FINE
    assert error_at(order[..., -100:], actual, expected) > ROUGH


def test_plain_onnx_runtime_can_prefer_other_tokens(bundle, expected):
    manifest = Manifest.read(bundle)
    file = manifest.joined.file if manifest.joined else f"rank0/{manifest.schedule[0].file}"
    session = ort.InferenceSession(bundle / file)
    worst, mask = np.argsort(expected)[..., :100], np.full_like(expected, -np.inf)
    np.put_along_axis(mask, worst, 0, -1)
    feeds = {"ids": IDS, "wanted": np.tile(np.arange(5), (2, 1)), manifest.decoder.preference: mask}
    if manifest.joined:
        feeds |= {"past_lengths": np.zeros(2, int), "new_lengths": np.full(2, 5)}
    (actual,) = session.run([manifest.decoder.logits], feeds)
    assert error_at(worst, actual, expected) < FINE


def test_verification_tries_the_rough_kernel(model, tmp_path, monkeypatch):
    monkeypatch.setattr(rounding, "KERNEL_ERROR", 1e-4)
    with pytest.raises(lora_graph.VerificationError, match=r"product of head is off by 0\.00"):
        lora_graph.compile(model, (torch.from_numpy(IDS),), precision="int4", out=tmp_path / "b")


def test_a_kept_adapter_may_change_the_head(open_shop, tmp_path):
    shop = open_shop(vocab_size=VOCABULARY)
    folder, adapted = shop.adapter("head", target_modules=["lm_head"], lora_alpha=256)
    options = {"ranks": 2, "precision": "int4", "verify": False}
    lora_graph.compile(shop.base, keep_adapters={"a": folder}, out=tmp_path / "b", **options)
    with load(tmp_path / "b", threads=1) as loaded:
        assert loaded.manifest.decoder.preference
        plain, changed = (loaded.run({"input_ids": IDS}, name)["logits"] for name in (None, "a"))
    effect = tiny.logits(adapted, IDS) - tiny.logits(shop.model, IDS)
    assert (changed - plain - effect).std() < 0.3 * effect.std()
