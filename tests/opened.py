"""What an opened Source computes, without compiling it, and the adapters that are tried on it."""

import json
from dataclasses import dataclass, field

import numpy as np
import peft
import safetensors.torch
import tiny
import torch
import transformers
from peft.tuners.lora import config as variants

from lora_graph.weights.read import read
from lora_graph.weights.recipes import folded


def folded_output(source, **inputs):
    """The output of the source's module, with its updates folded into its weights."""
    values = {
        path: read(folded(recipe, source.updates.get(path, ())))
        for path, recipe in source.weights.items()
    }
    with torch.no_grad():
        return torch.func.functional_call(
            source.module, values, (), inputs | source.constants, tie_weights=False
        )


def assert_computes(source, expected, output="logits", **inputs):
    """Both the folded module and the streaming reference give `expected`."""
    inputs = {name: torch.as_tensor(value) for name, value in inputs.items()}
    with torch.no_grad():
        streamed = source.build_reference().module(**inputs, **source.constants)
    for result in (folded_output(source, **inputs), streamed):
        tiny.assert_matches(result if output is None else result[output], expected)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(path, change):
    tensors = safetensors.torch.load(path.read_bytes())
    safetensors.torch.save_file(change(tensors), path, metadata={"format": "pt"})


def grown(folder, rows=136, tied=False, **options):
    """An adapter for a base of 128 rows, with a tokenizer of 129 whose last token stops."""
    model = tiny.model(tie_word_embeddings=tied)
    base = tiny.save(model, folder / "base", tiny.tokenizer())
    tokenizer = tiny.tokenizer(chat_template="{{ messages[0].content }}<done>")
    tokenizer.add_special_tokens({"eos_token": "<done>"})
    model.resize_token_embeddings(rows, mean_resizing=False)
    saving = {"save_embedding_layers": options.pop("save_embedding_layers", "auto")}
    adapted = tiny.adapt(model, **options)
    return adapted, tiny.save(adapted, folder / "adapter", tokenizer, base, **saving)


def four_bit(folder, nested=True, storage="uint8", **options):
    """A model trained on an NF4 base, its adapter's folder, and its twin on dequantised weights."""
    plain = tiny.save(tiny.model().bfloat16(), folder / "plain")
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=nested,
        bnb_4bit_quant_storage=storage,
    )
    load = transformers.AutoModelForCausalLM.from_pretrained
    quantised = load(plain, quantization_config=config, device_map="cpu")
    base = tiny.save(quantised, folder / "nf4")
    trained = tiny.adapt(quantised, **options)
    twin = tiny.adapt(load(base, device_map="cpu").dequantize().float(), **options)
    factors = {path: value for path, value in trained.state_dict().items() if "lora_" in path}
    twin.load_state_dict(factors, strict=False)
    return trained, tiny.save(trained, folder / "adapter", base=base), twin


@dataclass
class Case:
    options: dict
    model: dict = field(default_factory=dict)

    def save(self, folder):
        """The base, and the model that is trained on it, each saved under `folder`."""
        base = tiny.model(**self.model)
        adapted = tiny.adapt(base, **self.options)
        tiny.save(base, folder / "base")
        tiny.save(adapted, folder / "adapter", base=folder / "base")
        return base, adapted


EVERY_ID = np.arange(128).reshape(4, 32)
BIASED = {"attention_bias": True, "mlp_bias": True}
TIED = {"tie_word_embeddings": True}
GPT2 = {"model_type": "gpt2"}
TABLES = ["embed_tokens", "lm_head"]
EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
PATTERNS = {"rank_pattern": {"q_proj": 2, r"1\.mlp\..*": 6}, "alpha_pattern": {"o_proj": 5}}

CASES = {
    "plain": Case({"lora_dropout": 0.5, "task_type": "CAUSAL_LM"}),
    "rslora": Case({"use_rslora": True}),
    "patterns": Case(PATTERNS),
    "regex": Case({"target_modules": r".*\.1\..*(q|down)_proj"}),
    "excluded": Case({"exclude_modules": ["k_proj", "layers.0.mlp.up_proj"]}),
    "layers": Case(
        {"target_modules": tiny.PROJECTIONS, "layers_to_transform": [1], "layers_pattern": "layers"}
    ),
    "dora": Case({"use_dora": True}, BIASED),
    "dora-tables": Case({"use_dora": True, "target_modules": TABLES}),
    "dora-conv1d": Case({"use_dora": True, "fan_in_fan_out": True}, GPT2),
    "conv1d": Case({"target_modules": ["c_attn", "wte", "wpe"]}, GPT2),
    "tied-head": Case({"target_modules": ["lm_head"]}, TIED),
    "tied-embedding": Case({"target_modules": ["embed_tokens"]}, TIED),
    "scaled-embedding": Case({"target_modules": TABLES}, {"model_type": "gemma3_text"}),
    "bias-all": Case({"bias": "all", "target_modules": ["q_proj"]}, BIASED),
    "bias-lora-only": Case({"bias": "lora_only", "target_modules": ["o_proj"]}, BIASED),
    "lora-bias": Case({"lora_bias": True}, {"attention_bias": True}),
    "saved-head": Case({"modules_to_save": ["lm_head"]}),
    "saved-tied-head": Case({"modules_to_save": ["lm_head"]}, TIED),
    "saved-tables": Case({"modules_to_save": [*TABLES, "input_layernorm"]}, TIED),
    "saved-block": Case({"target_modules": ["up_proj"], "modules_to_save": ["0.self_attn"]}),
    "tying-saved": Case({"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}, TIED),
    "tying-targets": Case({"target_modules": TABLES, "ensure_weight_tying": True}, TIED),
    "tokens": Case({"trainable_token_indices": [3, 77, 64]}),
    "tokens-tied": Case({"trainable_token_indices": [127, 0]}, TIED),
    "tokens-apart": Case({"trainable_token_indices": {"embed_tokens": [5], "lm_head": [9]}}, TIED),
    "replication": Case({"layer_replication": [[0, 2], [1, 2]]}),
    "experts": Case(
        {"target_modules": ["q_proj"], "target_parameters": EXPERTS}, {"model_type": "qwen3_moe"}
    ),
    "experts-all-linear": Case({}, {"model_type": "mixtral", "intermediate_size": 32}),
    "experts-transposed": Case(
        {"target_modules": [], "target_parameters": EXPERTS},
        {"model_type": "gpt_oss", "intermediate_size": 32},
    ),
    "parameter": Case({"target_modules": [], "target_parameters": ["o_proj.weight"]}),
    "gaussian": Case({"init_lora_weights": "gaussian"}),
    "random": Case({"init_lora_weights": False}),
    "orthogonal": Case({"init_lora_weights": "orthogonal"}),
    "eva": Case({"init_lora_weights": "eva"}),
    "mica": Case({"init_lora_weights": "mica", "target_modules": ["v_proj"]}),
    "nora": Case({"init_lora_weights": "nora"}),
    "pissa": Case({"init_lora_weights": "pissa"}),
    "pissa-conv1d": Case({"init_lora_weights": "pissa", "fan_in_fan_out": True}, GPT2),
    "pissa-tied-head": Case({"init_lora_weights": "pissa", "target_modules": ["lm_head"]}, TIED),
    "olora": Case({"init_lora_weights": "olora"}),
    "olora-dora": Case({"init_lora_weights": "olora", "use_dora": True, "use_rslora": True}),
    "kasa": Case({"kasa_config": variants.KasaConfig(), "target_modules": ["v_proj", "o_proj"]}),
    "velora": Case({"velora_config": variants.VeloraConfig()}),
    "monteclora": Case({"monteclora_config": variants.MontecloraConfig()}),
    "block-diagonal": Case(
        {
            "target_modules": ["up_proj", "down_proj"],
            "use_bdlora": peft.BdLoraConfig(["down_proj"], ["up_proj"], nblocks=2),
        }
    ),
    "combined": Case(
        PATTERNS
        | {
            "use_rslora": True,
            "use_dora": True,
            "bias": "all",
            "modules_to_save": ["lm_head"],
            "trainable_token_indices": [3, 77],
        },
        BIASED,
    ),
}
