"""Real models from the hub, each with a random adapter, against the unmerged PEFT model."""

import numpy as np
import tiny
import torch
import transformers
from sentence_transformers import SentenceTransformer

import lora_graph
from lora_graph.runtime import load

GENERATORS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"]
ENCODERS = {
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": "ForSequenceClassification",
    "sentence-transformers/all-MiniLM-L6-v2": "",
    "google/vit-base-patch16-224": "ForImageClassification",
}
TEXTS = ["The three primary colours are red, yellow and", "It was late, and"]


def adapted(name, folder):
    """The unmerged model, whose adapter is saved in `folder`."""
    auto = getattr(transformers, "AutoModel" + ENCODERS.get(name, "ForCausalLM"))
    model = tiny.adapt(auto.from_pretrained(name, dtype=torch.float32), r=8, lora_alpha=8)
    tiny.save(model, folder)
    return model


def error(actual, expected):
    tiny.assert_matches(actual, expected)
    return np.abs(actual - np.asarray(expected)).max() / np.abs(np.asarray(expected)).max()


def check_generator(name, model, adapter, ranks, out):
    """The bundle's manifest, its error, and the text that it should generate from TEXTS[0]."""
    manifest = lora_graph.compile(name, adapter=adapter, ranks=ranks, out=out)
    assert manifest.decoder.cached
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    ids = tokenizer(TEXTS[0], return_tensors="pt").input_ids
    expected = model.generate(input_ids=ids, max_new_tokens=16, do_sample=False)[:, ids.shape[1] :]
    with load(out) as bundle:
        assert bundle.generate(ids.tolist(), max_new_tokens=16) == expected.tolist()
        off = error(bundle.run({"input_ids": ids.numpy()})["logits"], tiny.logits(model, ids))
    return manifest, off, tokenizer.decode(expected[0], skip_special_tokens=True)


@torch.no_grad()
def check_encoder(name, model, adapter, ranks, out):
    manifest = lora_graph.compile(name, adapter=adapter, ranks=ranks, out=out)
    if manifest.text:
        inputs = transformers.AutoTokenizer.from_pretrained(name)(
            TEXTS, padding=True, return_tensors="pt"
        )
    else:
        inputs = {"pixel_values": torch.rand(3, 3, 224, 224)}
    with load(out) as bundle:
        results = bundle.run({spec.name: inputs[spec.name].numpy() for spec in manifest.inputs})
    expected = dict(model(**inputs))
    if name.startswith("sentence-transformers/"):
        library = SentenceTransformer(name, device="cpu")
        library.load_adapter(str(adapter))
        expected["sentence_embedding"] = library.encode(TEXTS)
    assert set(results) == set(expected)
    return manifest, max(error(results[key], expected[key]) for key in results)
