"""A tiny config for any of transformers' model types, made by shrinking its default one.

It keeps a layer of each kind, and windows, chunks and budgets that a short text outgrows.
"""

import dataclasses

import transformers

# A size, and the names that model types give it.
SIZES = [
    (64, "hidden_size d_model n_embd embed_dim emb_dim dim embedding_size word_embed_proj_dim"),
    (
        64,
        "embedding_dim input_embedding_size output_embedding_size attention_hidden_size lru_width",
    ),
    (128, "intermediate_size ffn_dim n_inner d_ff dff d_inner decoder_ffn_dim encoder_ffn_dim"),
    (128, "ffn_hidden_size dim_ff intermediate_size_mlp dense_intermediate_size"),
    (128, "mlp_intermediate_size prefix_dense_intermediate_size"),
    (32, "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size"),
    (32, "expert_ffn_hidden_size moe_shared_expert_intermediate_size q_lora_rank kv_lora_rank"),
    (2, "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers"),
    (2, "num_decoder_layers num_encoder_layers depth num_blocks"),
    (4, "num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads"),
    (4, "encoder_attention_heads num_decoder_attention_heads num_encoder_attention_heads"),
    (2, "num_key_value_heads num_kv_heads num_global_key_value_heads"),
    (16, "head_dim d_head dim_head kv_channels v_head_dim global_head_dim attention_head_size"),
    (8, "qk_rope_head_dim qk_nope_head_dim rotary_dim"),
    (4, "num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num"),
    (2, "num_experts_per_tok moe_topk moe_k top_k_experts"),
    (24, "index_n_heads"),  # with few, scores tie at zero, and torch breaks ties in no set order
    (
        1,
        "n_group topk_group n_shared_experts first_k_dense_replace num_dense_layers mamba_n_groups",
    ),
    (
        131,
        "shape_vocab_size pronunciation_vocab_size vocab_size "
        "vocab_size_per_layer_input encoder_hash_byte_group_vocab",
    ),
    (128, "max_position_embeddings n_positions max_seq_len max_target_positions"),
    (6, "sliding_window window_size attention_window_size"),
    (16, "hidden_size_per_layer_input linear_key_head_dim linear_value_head_dim index_head_dim"),
    (2, "linear_num_key_heads o_groups kv_n_heads index_num_heads attn_layer_period n_groups"),
    (4, "linear_num_value_heads linear_num_heads"),
    (16, "linear_head_dim o_lora_rank hc_lowrank pronunciation_embed_dim shape_embed_dim"),
    (8, "rel_extent index_topk attention_chunk_size floor_scale mamba_dt_rank time_step_rank"),
    (32, "shared_experts_intermediate_size mlp_only_intermediate_size ple_embed_dim"),
    (64, "hidden_size_global adapter_in_dim adapter_out_dim adapter_input_size"),
    (1, "attn_layer_offset"),
    (8, "mamba_n_heads mamba_num_heads mamba_d_state state_size ssm_state_size laurel_rank"),
    (16, "mamba_d_head mamba_head_dim mamba_chunk_size chunk_size"),
    (128, "mamba_d_ssm"),
    (0, "num_kv_shared_layers num_nextn_predict_layers"),
    (32, "image_size index_num_local_tokens"),
]
SMALL = {name: size for size, names in SIZES for name in names.split()}
TOKEN_IDS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}

_INDEXER = {"indexer_n_heads": 24, "indexer_kv_heads": 1, "indexer_head_dim": 16}
_INDEXER |= {"indexer_budget": 8, "indexer_compress_ratio": 2}
_SHORT_CONV = {"layer_types": ["conv", "full_attention"], "full_attn_idxs": [1]}
_SHARED_KEYS = {"num_hidden_layers": 4, "num_kv_shared_layers": 2}
_TIED_BLOCKS = {
    "num_hidden_layers": 3,
    "layers_block_type": ["hybrid", "linear_attention", "hybrid"],
}
_TIED_BLOCKS |= {"attention_hidden_size": 128, "attention_head_dim": 32, "num_key_value_heads": 4}
_ROPE = {"rope_type": "default", "rope_theta": 10000.0}

# By a config's own type: what its defaults lack, be it a kind of layer or a setting that must fit.
SETTINGS = {
    "bamba": {"attn_layer_indices": [1]},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _ROPE}, "logit_scale": 1.0},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 10000.0, "clip_qkv": 8}},
    "deepseek_v4": {"num_key_value_heads": 1},
    "dots3_note_text": {"head_dim": 16, "num_key_value_heads": 4, "per_layer_config": {}},
    "gemma3n_text": _SHARED_KEYS,
    "gemma4_text": _SHARED_KEYS,
    "gemma4_unified_text": _SHARED_KEYS,
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"]},
    "lfm2": _SHORT_CONV,
    "lfm2_moe": _SHORT_CONV,
    "llama4_text": {"moe_layers": [0], "num_experts_per_tok": 1},
    "longcat_flash": {"head_dim": 8, "qk_head_dim": 16, "num_key_value_heads": 4},
    "mamba2": {"num_heads": 8},
    "nemotron_h": {"layers_block_type": ["linear_attention", "moe", "full_attention", "mlp"]},
    "qwen4_exp_text": _INDEXER,
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local", "lsh"], "hash_seed": 0},
    "xmod": {"default_language": "en_XX"},
    "zamba": _TIED_BLOCKS,
    "zamba2": _TIED_BLOCKS,
}

# Tried in turn, until transformers runs the model.
VARIANTS = [
    {},
    {"num_key_value_heads": 4, "num_kv_heads": 4},
    {"num_key_value_heads": 4, "head_dim": None},
    {"num_hidden_layers": 4, "num_layers": 4},
    {"num_heads": 8},
    {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0},
    {"num_experts_per_tok": 1},
    {"head_dim": 64, "v_head_dim": 64},
]


def tiny_configs(model_type):
    """Candidates, as functions that build a config."""
    for variant in VARIANTS:
        yield lambda variant=variant: _shrink(
            transformers.CONFIG_MAPPING[model_type], SMALL | variant
        )


def _shrink(cls, sizes, default=None):
    default = default or cls()
    settings = SETTINGS.get(cls.model_type, {})
    fields = {field.name: vars(default).get(field.name) for field in dataclasses.fields(cls)}
    per_layer = {name: x for name, x in fields.items() if _is_per_layer(x, default)}
    kinds = max([len(_kinds(x)) for name, x in per_layer.items() if "type" in name], default=0)
    sizes = sizes | {"num_hidden_layers": max(sizes["num_hidden_layers"], kinds)} | settings
    given = {}
    for name, value in fields.items():
        if name in settings:
            continue
        if isinstance(value, transformers.PreTrainedConfig):
            given[name] = _shrink(type(value), sizes, value)
        elif name in TOKEN_IDS and value is not None:
            given[name] = TOKEN_IDS[name]
        elif sizes.get(name) is not None and not isinstance(value, list | tuple):
            optional = name in ("q_lora_rank", "sliding_window", "zero_expert_num")
            if value is not None or not optional:
                given[name] = sizes[name]
        elif name == "per_layer_config":
            continue  # derived from the sizes
        elif name == "attention_types" and value:
            given[name] = [[kinds, sizes["num_layers"] // len(kinds)] for kinds, _ in value]
        elif name == "is_decoder":
            given[name] = True
        elif name in per_layer:
            each = [sizes[name]] if sizes.get(name) else _kinds(value)
            given[name] = [each[layer % len(each)] for layer in range(sizes["num_hidden_layers"])]
    config = cls(**given | settings)
    if lost := set(_layer_types(default)) - set(_layer_types(config)):
        raise ValueError(f"its shrunken config has no layer of the kind {min(lost)}")
    return config


def _is_per_layer(value, config):
    layers = getattr(config, "num_hidden_layers", None)
    return isinstance(value, list | tuple) and len(value) == layers


def _kinds(values):
    return [value for index, value in enumerate(values) if value not in values[:index]]


def _layer_types(config):
    names = ("layer_types", "layers_block_type", "mlp_layer_types")
    return [kind for name in names for kind in getattr(config, name, None) or ()]
