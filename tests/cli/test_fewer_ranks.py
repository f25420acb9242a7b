import pytest

from lora_graph.manifest import Manifest
from lora_graph.report.summary import summarise
from lora_graph.report.text import render


def report(ranks, megabytes, decoder=True):
    """Of a model with 30 blocks."""
    names = {"input": "x", "output": "y", "dtype": "float32", "module": "block"}
    stage = {"file": "stage.onnx", "collective": {"kind": "all_reduce", "shape": [64], **names}}
    flags = dict.fromkeys(["cached", "ragged", "split_logits"], True)
    manifest = Manifest(
        entry="step" if decoder else "forward",
        export_id="id",
        ranks=ranks,
        precision="int8",
        vocab_layout=None,
        inputs=[],
        outputs=[],
        decoder={"ids": "ids", "logits": "logits", **flags} if decoder else None,
        schedule=[stage] * 60 * (ranks > 1),
        shards=[{"weights": [], "weights_size": megabytes * 10**6 // ranks}] * ranks,
        model={"kind": "folder", "name": "model"},
    )
    return " ".join(render(summarise(manifest, None), True).split())


@pytest.mark.parametrize(
    ("ranks", "megabytes", "ending"),
    [
        (2, 135, "--ranks 1 would decode faster: the collectives cost more than splitting saves"),
        (16, 700, "with a socket for each rank, about 4 would decode fastest"),
        (4, 8000, "--ranks 1 is faster on one socket or one GPU"),
    ],
)
def test_the_report_says_when_fewer_ranks_would_be_faster(ranks, megabytes, ending):
    assert report(ranks, megabytes).endswith(ending)


def test_one_rank_gets_no_advice_and_an_encoder_none_about_decoding():
    assert "--ranks" not in report(1, 135)
    assert report(2, 135, decoder=False).endswith("on one socket or one GPU")
