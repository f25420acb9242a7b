from dataclasses import dataclass
from pathlib import Path

import peft
import pytest
import tiny
import transformers


@dataclass
class Shop:
    """A saved base, and adapters for it."""

    folder: Path
    model: transformers.PreTrainedModel

    @property
    def base(self):
        return self.folder / "base"

    def adapter(self, name, tokenizer=None, **options) -> tuple[Path, peft.PeftModel]:
        adapted = tiny.adapt(self.model, seed=sum(name.encode()), **options)
        return tiny.save(adapted, self.folder / name, tokenizer, self.base), adapted


@pytest.fixture(scope="session")
def open_shop(tmp_path_factory):
    def open_shop(model_type="llama", **sizes):
        model = tiny.model(model_type, **{"num_hidden_layers": 1} | sizes)
        shop = Shop(tmp_path_factory.mktemp(model_type), model)
        tiny.save(model, shop.base, tiny.tokenizer())
        return shop

    return open_shop


@pytest.fixture(scope="session")
def shop(open_shop):
    return open_shop(tie_word_embeddings=True)


@pytest.fixture(scope="session")
def contents():
    def contents(folder):
        files = (path for path in sorted(folder.rglob("*")) if path.is_file())
        return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}

    return contents
