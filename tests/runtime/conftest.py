from types import SimpleNamespace

import pytest
import styles
import tiny

import lora_graph
from lora_graph.runtime import load


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """A two-rank bundle with a tokenizer and the kept adapter "pirate", and its eager models."""
    folder = tmp_path_factory.mktemp("llama")
    base = tiny.model(max_position_embeddings=4096)
    pirate = tiny.adapt(base)
    lora_graph.compile(
        str(tiny.save(base, folder / "base", tiny.tokenizer())),
        ranks=2,
        out=folder / "bundle",
        keep_adapters={"pirate": str(tiny.save(pirate, folder / "pirate", base=folder / "base"))},
    )
    return SimpleNamespace(bundle=folder / "bundle", base=base, pirate=pirate)


@pytest.fixture(scope="session")
def loaded(llama):
    with load(llama.bundle, threads=1) as model:
        yield model


@pytest.fixture
def compiled(tmp_path):
    def compile_and_load(module, inputs=None, ranks=2, precision="fp32", **options):
        out = tmp_path / "bundle"
        lora_graph.compile(module, inputs, ranks=ranks, precision=precision, out=out, verify=False)
        return load(out, threads=1, **options)

    return compile_and_load


@pytest.fixture(scope="session")
def talker(tmp_path_factory):
    """A two-rank bundle whose tokenizer spells any text, and whose template has tools."""
    folder, tokenizer = tmp_path_factory.mktemp("talker"), styles.tokenizer()
    sizes = {"vocab_size": styles.VOCABULARY, "max_position_embeddings": 2048}
    base = tiny.model(**sizes, eos_token_id=tokenizer.eos_token_id, num_hidden_layers=1)
    lora_graph.compile(
        str(tiny.save(base, folder / "base", tokenizer)), ranks=2, out=folder / "out"
    )
    with load(folder / "out", threads=1, prefix_cache_mb=8) as model:
        yield model
