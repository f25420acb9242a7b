"""A tiny config for any of transformers' model types, made by shrinking its default one."""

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
    (2, "num_experts_per_tok moe_topk moe_k top_k_experts index_n_heads"),
    (
        1,
        "n_group topk_group n_shared_experts first_k_dense_replace "
        "num_dense_layers mamba_n_groups n_groups",
    ),
    (
        131,
        "shape_vocab_size pronunciation_vocab_size vocab_size "
        "vocab_size_per_layer_input encoder_hash_byte_group_vocab",
    ),
    (128, "max_position_embeddings n_positions max_seq_len max_target_positions"),
    (6, "sliding_window window_size attention_window_size"),
    (16, "hidden_size_per_layer_input linear_key_head_dim linear_value_head_dim index_head_dim"),
    (4, "linear_num_key_heads linear_num_value_heads"),
    (8, "mamba_n_heads mamba_num_heads mamba_d_state state_size ssm_state_size laurel_rank"),
    (16, "mamba_d_head mamba_head_dim mamba_chunk_size chunk_size"),
    (128, "mamba_d_ssm"),
    (0, "num_kv_shared_layers num_nextn_predict_layers"),
    (32, "image_size"),
]
SMALL = {name: size for size, names in SIZES for name in names.split()}
TOKEN_IDS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}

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
    given = {}
    for field in dataclasses.fields(cls):
        name, value = field.name, vars(default).get(field.name)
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
        elif _is_per_layer(field, value, default):
            given[name] = _each_kind(value, sizes["num_hidden_layers"], sizes.get(name))
    return cls(**given)


def _is_per_layer(field, value, config):
    layers = getattr(config, "num_hidden_layers", None)
    return isinstance(value, list | tuple) and len(value) == layers and field.init


def _each_kind(values, layers, size):
    """A list with one entry a layer, shortened so as to keep its different kinds of layer."""
    kinds = [size] if size else [value for i, value in enumerate(values) if value not in values[:i]]
    return [kinds[layer % len(kinds)] for layer in range(layers)]
