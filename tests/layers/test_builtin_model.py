import torch

from lora_graph.models import builtin
from lora_graph.nn import LoRALinear


def test_it_is_always_the_same_and_leaves_the_random_stream_alone():
    state = torch.get_rng_state()
    first = builtin.build_model()
    assert torch.equal(torch.get_rng_state(), state)
    torch.rand(1)
    torch.testing.assert_close(
        builtin.build_model().state_dict(), first.state_dict(), rtol=0, atol=0
    )


def test_its_vocabulary_is_tied_and_does_not_divide():
    model = builtin.build_model()
    assert model.embedding.weight is model.head.table.weight
    size = model(**builtin.example_inputs())["logits"].shape[-1]
    assert size == builtin.build_tokenizer().get_vocab_size()
    assert all(size % ranks for ranks in (2, 3, 4))


def test_each_adapter_shows_in_the_logits():
    model, inputs = builtin.build_model(), builtin.example_inputs()
    logits = model(**inputs)["logits"]
    layers = [layer for layer in model.modules() if isinstance(layer, LoRALinear)]
    assert len(layers) == 11
    for layer in layers:
        layer.alpha = 0
        assert (model(**inputs)["logits"] - logits).abs().max() > 0.005 * logits.abs().max()
        layer.alpha = builtin.LORA_ALPHA


def test_tokens_are_bytes():
    tokenizer, text = builtin.build_tokenizer(), "".join(map(chr, range(300))) + " 語🙂"
    assert tokenizer.encode(text).ids == list(text.encode())
    assert tokenizer.decode(list(text.encode())) == text
    assert tokenizer.encode(builtin.SPECIAL_TOKENS["eos_token"]).ids == [builtin.STOP_TOKEN]
