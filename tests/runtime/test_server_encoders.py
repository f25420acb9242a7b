"""An encoder's bundle over HTTP, against sentence-transformers and transformers' pipeline."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from calling import call, client_of, log_of
from running import serving
from test_encoders import TEXTS, assert_classifies, classifier, embedder  # noqa: F401


@pytest.mark.parametrize("ranks", [None, 2])
def test_embeddings(embedder, ranks):  # noqa: F811
    with serving(embedder.model.bundle.path, ranks=ranks) as server, client_of(server) as client:

        def embedded(texts, model="bundle", **more):
            reply = client.embeddings.create(model=model, input=texts, **more)
            assert [entry.index for entry in reply.data] == list(range(len(reply.data)))
            return np.array([entry.embedding for entry in reply.data])

        many = [f"Text {'x' * index}" for index in range(100)]
        asks = [(many, "bundle"), *(([x], name) for x in TEXTS for name in ("bundle", "kept"))]
        with ThreadPoolExecutor(8) as pool:
            results = list(pool.map(lambda ask: embedded(*ask), asks))
        for (texts, name), result in zip(asks, results, strict=True):
            reference = embedder.kept if name == "kept" else embedder.folded
            np.testing.assert_allclose(result, reference.encode(texts), atol=1e-4)

        short = embedded("Short", encoding_format="float", dimensions=8)
        expected = embedder.folded.encode(["Short"])[:, :8]
        np.testing.assert_allclose(short, expected / np.linalg.norm(expected), atol=1e-4)
        passage = embedded("Short", extra_body={"prompt_name": "passage"})
        expected = embedder.folded.encode(["Short"], prompt_name="passage")
        np.testing.assert_allclose(passage, expected, atol=1e-4)

        for path, body in [
            ("/v1/embeddings", {"input": "a", "dimensions": 49}),
            ("/v1/embeddings", {"input": ["a"] * 2049}),
            ("/v1/embeddings", {"input": []}),
            ("/v1/rerank", {"query": "a", "documents": ["b"]}),
            ("/v1/completions", {"prompt": "a"}),
        ]:
            assert call(server, path, body).status == 400
        refused = json.load(call(server, "/v1/embeddings", {"input": [[5]] * 40 + [[]]}))
        assert "Input 40 " in refused["error"]["message"]
        assert {line["event"] for line in log_of(server)} == {"request"}


def test_classifying_and_ranking_with_each_adapters_own_head(classifier):  # noqa: F811
    with serving(classifier.folder / "new") as server:
        for name in (None, "topics", "spam"):
            reply = json.load(call(server, "/classify", {"model": name, "input": TEXTS}))
            rows = [dict(zip(reply["labels"], x["probs"], strict=True)) for x in reply["data"]]
            assert_classifies(rows, classifier.pipelines[name], TEXTS)
            assert [x["label"] for x in reply["data"]] == [max(x, key=x.get) for x in rows]

        documents = [text for text in TEXTS if text]
        asked = {"model": "rank", "query": "Short", "top_n": 3}
        given = [{"text": documents[0]}, *documents[1:]]
        results = json.load(call(server, "/v1/rerank", asked | {"documents": given}))["results"]
        scores = classifier.model.rerank("Short", documents, adapter="rank")
        assert [x["index"] for x in results] == np.argsort(-scores)[:3].tolist()
        for result in results:
            assert result["document"]["text"] == documents[result["index"]]
            assert result["relevance_score"] == pytest.approx(scores[result["index"]], abs=1e-5)
