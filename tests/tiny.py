"""Tiny seeded models, adapters and tokenizers for the tests, and their eager reference."""

import copy
import dataclasses
import warnings

import numpy as np
import peft
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SIZES = {
    "num_hidden_layers": 2,
    "hidden_size": 128,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 16,
    "intermediate_size": 256,
    "vocab_size": 128,
    "max_position_embeddings": 128,
    "num_experts": 4,
    "num_local_experts": 4,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
    "hidden_dim": 256,
    "image_size": 16,
    "patch_size": 8,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "{{ message.role }}: {{ message.content }}{{ eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


def config(model_type="llama", **overrides):
    """Those of SIZES that the model type has, under `overrides`."""
    cls = transformers.CONFIG_MAPPING[model_type]
    known = {field.name for field in dataclasses.fields(cls)} | set(cls.attribute_map)
    sizes = {name: size for name, size in SIZES.items() if name in known} | overrides
    given = {cls.attribute_map.get(name, name): value for name, value in overrides.items()}
    return cls(**{cls.attribute_map.get(name, name): size for name, size in sizes.items()} | given)


def model(model_type="llama", auto=transformers.AutoModelForCausalLM, seed=0, **overrides):
    """By default a Llama: 2 layers, 8 heads of size 16, 4 KV heads, MLP 256, vocabulary 128."""
    torch.manual_seed(seed)
    built = auto.from_config(
        config(model_type, **overrides), attn_implementation="eager", experts_implementation="eager"
    )
    with torch.no_grad():
        for parameter in built.parameters():
            # Initial zeros and ones hide mistakes, and so does attention that is nearly uniform.
            parameter.add_(torch.randn_like(parameter), alpha=0.1 if parameter.ndim < 2 else 0.05)
    return built.eval()


def t5(**sizes):
    sizes = {"d_kv": 16, "d_ff": 128, "num_decoder_layers": 2, "initializer_factor": 1.0} | sizes
    built = model(
        "t5",
        transformers.AutoModelForSeq2SeqLM,
        feed_forward_proj="gated-gelu",
        decoder_start_token_id=0,
        **sizes,
    )
    built.shared.weight.data *= 0.05  # Or the tied table has every token answer with itself.
    return built


def adapt(base, seed=1, **options):
    """A PeftModel on a copy of `base`, with all that it trains moved off its initial value.

    By default rank 4 and alpha 16 on every linear but the head.
    """
    torch.manual_seed(seed)
    options = {"r": 4, "lora_alpha": 16, "target_modules": "all-linear"} | options
    with warnings.catch_warnings(action="ignore"):
        adapted = peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(**options))
    return perturb(adapted).eval()


def perturb(module, by=0.02):
    """Stand in for training."""
    with torch.no_grad():
        for parameter in module.parameters():
            if parameter.requires_grad:
                parameter.add_(torch.randn_like(parameter), alpha=by)
    return module


def tokenizer(vocab_size=128, chat_template=CHAT_TEMPLATE):
    """One token for each printable ASCII character, after <pad>, <s>, </s> and <unk>."""
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    tokens = [*special.values(), "\n", *map(chr, range(32, 127))]
    tokens += [chr(0x3B1 + index) for index in range(vocab_size - len(tokens))]
    vocabulary = {token: index for index, token in enumerate(tokens[:vocab_size])}
    backend = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.FixedLength(1)
    backend.decoder = decoders.Fuse()
    return transformers.TokenizersBackend(
        tokenizer_object=backend, chat_template=chat_template, **special
    )


def save(module, folder, tokenizer=None, base=None, **options):
    """Save a model or an adapter. An adapter names the folder `base` as its model."""
    if base is not None:
        module.active_peft_config.base_model_name_or_path = str(base)
    with warnings.catch_warnings(action="ignore"):
        module.save_pretrained(str(folder), **options)
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)
    return folder


def ids(batch=2, length=9, vocab_size=128, seed=0):
    return np.random.default_rng(seed).integers(0, vocab_size, (batch, length))


def logits(module, input_ids, **inputs):
    """The eager model's logits, as numpy."""
    tensors = {name: torch.as_tensor(value) for name, value in inputs.items()}
    with torch.no_grad():
        return module(input_ids=torch.as_tensor(input_ids), **tensors).logits.float().numpy()


def assert_matches(actual, expected, tolerance=1e-4):
    """Equal within `tolerance` of the largest expected value."""
    actual, expected = (torch.as_tensor(value).detach().double() for value in (actual, expected))
    assert actual.shape == expected.shape
    error = (actual - expected).abs().max() / expected.abs().max()
    assert error <= tolerance, f"off by {error:.2e} of the largest value"


transformers.logging.disable_progress_bar()
