"""embed, rerank and classify, against sentence-transformers and transformers' pipeline."""

import json
import sys
from types import SimpleNamespace

import numpy as np
import peft
import pytest
import tiny
import torch
import transformers
from running import MPIEXEC, finished
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import lora_graph
from lora_graph.errors import InputError
from lora_graph.runtime import load
from lora_graph.runtime.tasks.encoder import BATCH_TOKENS, Encoded

TEXTS = ["A longer text than the others, which is cut", "Short", "", "In between", "é ✓ " * 900]
PAIRS = [("Short", text) for text in TEXTS if text] + [(TEXTS[0], "b"), (TEXTS[0], TEXTS[0] + "!")]
CLASSIFIER = transformers.AutoModelForSequenceClassification


def tokenizer(length=24):
    characters = [chr(code) for code in range(33, 127) if not chr(code).isupper()]
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *characters]
    tokens += [f"##{x}" for x in characters if x.isalpha()]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    return transformers.BertTokenizer(vocabulary, do_lower_case=False, model_max_length=length)


def with_head(folder, base, labels, seed, **settings):
    """An adapter as a trainer saves it, and transformers' pipeline on the unmerged model."""
    names = {"id2label": dict(enumerate(labels)), "num_labels": len(labels)}
    torch.manual_seed(seed)
    model = CLASSIFIER.from_pretrained(base, ignore_mismatched_sizes=True, **names, **settings)
    model = tiny.perturb(tiny.adapt(model, seed, task_type="SEQ_CLS"), 0.05)
    model.config.save_pretrained(tiny.save(model, folder, base=base))
    return transformers.pipeline("text-classification", model, tokenizer=tokenizer(), device="cpu")


def assert_classifies(results, pipeline, items, tolerance=1e-4):
    items = [x if isinstance(x, str) else {"text": x[0], "text_pair": x[1]} for x in items]
    for ours, theirs in zip(results, pipeline(items, top_k=None, truncation=True), strict=True):
        assert ours == pytest.approx({x["label"]: x["score"] for x in theirs}, abs=tolerance)


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("embedder")
    base = tiny.model("bert", transformers.AutoModel, num_hidden_layers=1)
    first = modules.Transformer(
        str(tiny.save(base, folder / "plain", tokenizer())), max_seq_length=20, do_lower_case=True
    )
    steps = modules.Pooling(128, include_prompt=False), modules.Dense(128, 48), modules.Normalize()
    prompts = {"prompts": {"query": "Q: ", "passage": "A text: "}, "default_prompt_name": "query"}
    whole = SentenceTransformer(modules=[first, *steps], device="cpu", **prompts)
    whole.save(str(folder / "base"), create_model_card=False)
    models = {}
    for name in ("folded", "kept"):
        model = models[name] = SentenceTransformer(str(folder / "base"), device="cpu")
        model.add_adapter(peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))
        tiny.perturb(model[2].requires_grad_(), 0.1)
        model.save(str(folder / name), create_model_card=False)
    kept = {"kept": folder / "kept"}
    lora_graph.compile(adapter=folder / "folded", keep_adapters=kept, out=folder / "bundle")
    with load(folder / "bundle", threads=1) as model:
        yield SimpleNamespace(model=model, **models)


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    folder = tmp_path_factory.mktemp("classifier")
    base = tiny.model("bert", transformers.AutoModelForPreTraining, num_hidden_layers=1)
    base = tiny.save(base, folder / "base", tokenizer())
    multi = {"problem_type": "multi_label_classification"}
    pipelines = {
        None: with_head(folder / "folded", base, ["bad", "fair", "good"], 1),
        "topics": with_head(folder / "topics", base, ["art", "law", "sport"], 2, **multi),
        "spam": with_head(folder / "spam", base, ["ham", "spam"], 3),
        "rank": with_head(folder / "rank", base, ["relevant"], 4),
    }
    kept = {name: folder / name for name in ("topics", "spam")}
    lora_graph.compile(adapter=folder / "folded", keep_adapters=kept, out=folder / "bundle")
    lora_graph.refit(folder / "bundle", keep_adapters={"rank": folder / "rank"}, out=folder / "new")
    with load(folder / "new", threads=1) as model:
        yield SimpleNamespace(model=model, folder=folder, pipelines=pipelines)


@pytest.mark.parametrize("options", [{}, {"prompt_name": "passage"}, {"prompt": ""}])
@pytest.mark.parametrize("adapter", [None, "kept"])
def test_embeddings_are_sentence_transformers(embedder, adapter, options):
    expected = (embedder.kept if adapter else embedder.folded).encode(TEXTS, **options)
    tiny.assert_matches(embedder.model.embed(TEXTS, adapter=adapter, **options), expected)


def test_fewer_dimensions_and_ids_and_nothing(embedder):
    model, library = embedder.model, embedder.folded
    expected = library.encode(TEXTS, truncate_dim=8, normalize_embeddings=True)
    tiny.assert_matches(model.embed(TEXTS, dimensions=8), expected)
    ids = library.preprocess(["Short"])["input_ids"].tolist()
    tiny.assert_matches(model.embed(ids), library.encode(["Short"], prompt=""))
    assert model.embed([]).shape == (0, 48)


@pytest.mark.parametrize(
    ("texts", "options", "message"),
    [
        ("one text", {}, "a list of one"),
        ([None], {}, "a string, a pair"),
        ([[]], {}, "no tokens"),
        ([[1, 999]], {}, "ids run from"),
        ([[1] * 21], {}, "longer than 20"),
        (["\ud800"], {}, "not valid Unicode"),
        (["a", TEXTS[0]], {"truncate": False}, "Input 1 is longer than 20"),
        (["a"], {"prompt_name": "none"}, "passage, query"),
        (["a"], {"max_length": 2}, "no room"),
        (["a"], {"dimensions": 49}, "from 1 to 48"),
    ],
)
def test_bad_input_is_refused(embedder, texts, options, message):
    with pytest.raises(InputError, match=message):
        embedder.model.embed(texts, **options)


def test_a_call_that_the_model_is_not_for_is_refused(embedder, classifier):
    with pytest.raises(InputError, match="embeds text, so it cannot classify"):
        embedder.model.classify(["a"])
    with pytest.raises(InputError, match="classifies text, so it cannot rerank"):
        classifier.model.rerank("a", ["b"])


def test_batches_are_bounded_and_of_like_length(embedder):
    lengths = np.random.default_rng(0).integers(1, 300, 500)
    batches = embedder.model.encoder.batches([Encoded(ids=[1] * n) for n in lengths])
    assert sorted(index for batch in batches for index in batch) == list(range(500))
    sizes = [len(batch) * lengths[batch].max() for batch in batches]
    assert max(sizes) <= BATCH_TOKENS and sum(sizes) < 1.05 * lengths.sum() and len(sizes) < 125


@pytest.mark.parametrize("adapter", [None, "topics", "spam", "rank"])
def test_each_adapter_classifies_with_its_own_head(classifier, adapter):
    results = classifier.model.classify(TEXTS + PAIRS, adapter=adapter)
    assert_classifies(results, classifier.pipelines[adapter], TEXTS + PAIRS)


def test_scores_are_a_cross_encoder_s(classifier, tmp_path):
    merged = classifier.pipelines["rank"].model
    library = CrossEncoder(str(classifier.folder / "base"), num_labels=1, device="cpu")
    library[0].model = merged
    expected = library.predict([(TEXTS[0], text) for text in TEXTS])
    tiny.assert_matches(classifier.model.rerank(TEXTS[0], TEXTS, adapter="rank"), expected)


def test_a_kept_head_with_more_labels_is_refused(classifier, tmp_path):
    folder = classifier.folder
    with pytest.raises(InputError, match=r"its 3 labels.*room for 2.*--adapter"):
        lora_graph.refit(folder / "bundle", adapter=folder / "spam", out=tmp_path / "bundle")


def test_a_rounded_head_of_two_layers_is_kept(tmp_path):
    base = tiny.model("distilbert", transformers.AutoModel, num_hidden_layers=1)
    base = tiny.save(base, tmp_path / "base", tokenizer())
    with_head(tmp_path / "folded", base, list("abcdefghijklmnopqrstu"), 1)
    pipeline = with_head(tmp_path / "kept", base, list("xyz"), 2)
    options = {"keep_adapters": {"kept": tmp_path / "kept"}, "precision": "int8", "ranks": 3}
    lora_graph.compile(adapter=tmp_path / "folded", out=tmp_path / "bundle", **options)
    with load(tmp_path / "bundle", threads=1) as model:
        assert_classifies(model.classify(TEXTS, adapter="kept"), pipeline, TEXTS, 0.02)


def test_every_mpi_rank_classifies(classifier, tmp_path):
    program = (
        "import json, sys; from lora_graph.runtime import load;"
        "model = load(sys.argv[1], transport='mpi', threads=1);"
        "results = model.classify(json.loads(sys.argv[2]), adapter='spam');"
        "open(f'{model.transport.process}.json', 'w').write(json.dumps(results))"
    )
    arguments = classifier.model.bundle.path, json.dumps(PAIRS)
    result = finished(MPIEXEC, "-n", 2, sys.executable, "-c", program, *arguments, cwd=tmp_path)
    assert (result.returncode, result.stderr) == (0, "")
    for rank in range(2):
        results = json.loads((tmp_path / f"{rank}.json").read_text())
        assert_classifies(results, classifier.pipelines["spam"], PAIRS)
