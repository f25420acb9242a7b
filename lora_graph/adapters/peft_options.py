"""What becomes of each option of PEFT's LoraConfig. Imports no torch."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import Field, FiniteFloat, NonNegativeInt, PositiveInt, TypeAdapter, ValidationError

from lora_graph.errors import InputError

MERGE = "Merge the adapter with PEFT's merge_and_unload, save the model, and export that."
_CONVERT = (
    "Save it with save_pretrained(..., path_initial_model_for_weight_conversion=...), which "
    "makes it a plain LoRA, or pass the trained PeftModel itself to lora_graph.compile."
)

FOLDED = frozenset(
    {
        "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern",
        "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern",
        "target_parameters", "fan_in_fan_out", "bias", "lora_bias", "modules_to_save",
        "trainable_token_indices", "ensure_weight_tying", "layer_replication",
        "init_lora_weights", "use_dora", "use_bdlora", "kasa_config",
    }
)  # fmt: skip
# These say what the adapter is, and which model it is for.
READ = frozenset(
    {
        "peft_type",
        "peft_version",
        "base_model_name_or_path",
        "revision",
        "task_type",
        "auto_mapping",
    }
)
# These act in training, or only beside an option that is refused.
INERT = frozenset(
    {
        "inference_mode", "lora_dropout", "runtime_config", "velora_config", "monteclora_config",
        "eva_config", "corda_config", "astra_config", "lora_ga_config", "loftq_config",
        "qalora_group_size", "megatron_core",
    }
)  # fmt: skip
REFUSED = {
    "alora_invocation_tokens": (
        "Activated LoRA acts only after its invocation tokens, so no fixed weights compute it. "
        "Serve it with PEFT, or train it again as a plain LoRA."
    ),
    "arrow_config": (
        "Arrow routes each token between adapters, so no fixed weights compute it. Export one of "
        "its adapters, or keep several with --keep-adapter."
    ),
    "use_qalora": (
        "QALoRA pools its inputs in groups, and PEFT computes it only inside GPTQ's own layers. "
        "Train a plain LoRA on that base."
    ),
    "megatron_config": (
        "Its factors are slices of Megatron's layers. Convert the model and adapter to "
        "transformers' layout, and save the adapter without this option."
    ),
}

# PEFT checks no option's type, and would take "false" for true.
_Version = Annotated[str, Field(pattern=r"^\d+(\.\d+)*(\.?(dev|rc|a|b|post)\d*)*([@+].*)?$")]
_Tokens = list[NonNegativeInt]
_TYPES: dict[str, tuple[Any, str]] = {
    "r": (PositiveInt, "a whole number above 0"),
    "lora_alpha": (FiniteFloat, "a number"),
    "rank_pattern": (dict[str, PositiveInt] | None, "an object of whole numbers above 0"),
    "alpha_pattern": (dict[str, FiniteFloat] | None, "an object of numbers"),
    "bias": (Literal["none", "all", "lora_only"], '"none", "all" or "lora_only"'),
    "layers_to_transform": (int | list[int] | None, "a layer's number, or a list of them"),
    "layer_replication": (list[list[int]] | None, "a list of [start, end] pairs"),
    "trainable_token_indices": (_Tokens | dict[str, _Tokens] | None, "ids, in a list or in lists"),
    "init_lora_weights": (bool | str | None, "true, false or a method's name"),
    "peft_version": (_Version | None, 'a version, such as "0.18.1"'),
    **dict.fromkeys(
        ["use_rslora", "use_dora", "fan_in_fan_out", "lora_bias", "ensure_weight_tying"],
        (bool | Literal[0, 1] | None, "true or false, without quotes"),
    ),
    **dict.fromkeys(
        ["target_modules", "exclude_modules", "layers_pattern"],
        (str | list[str] | None, "a pattern, or a list of names"),
    ),
    **dict.fromkeys(
        ["target_parameters", "modules_to_save"], (list[str] | None, "a list of names")
    ),
    **dict.fromkeys(["base_model_name_or_path", "revision", "task_type"], (str | None, "a name")),
    **dict.fromkeys(
        ["auto_mapping", "use_bdlora", "kasa_config"], (dict | Literal[False] | None, "an object")
    ),
}

# Values of init_lora_weights. Loading the first kind leaves the base as it is.
PLAIN_STARTS = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")
RESIDUAL_STARTS = ("pissa", "olora")
REFUSED_STARTS = {
    "pissa_niter": f"It changed the base by a random SVD, which cannot be repeated. {_CONVERT}",
    "corda": f"It changed the base by statistics that the adapter does not hold. {_CONVERT}",
    "astra": f"It changed the base by statistics that the adapter does not hold. {_CONVERT}",
    "lora_ga": f"It changed the base by gradients that the adapter does not hold. {_CONVERT}",
    "loftq": (
        "It replaced the base by a quantised one, whose rounding depends on the device. Save "
        "that base, set init_lora_weights to true, and name that base with --model."
    ),
}

# Other tools note these beside PEFT's options.
_METADATA_WORDS = frozenset(
    {
        "version", "unsloth", "axolotl", "trl", "metadata", "comment", "description", "author",
        "license", "created", "library", "note", "notes", "trained", "tags",
    }
)  # fmt: skip


def check_layers(options: Mapping[str, Any], adapter: str) -> None:
    """Refuse an adapter whose layers are not linear in their input."""
    if options.get("peft_type") != "LORA":
        raise InputError(
            f"{adapter} has peft_type {options.get('peft_type')}, and lora-graph folds only "
            f"LORA. {MERGE}"
        )
    for option, reason in REFUSED.items():
        if options.get(option):
            raise InputError(f"{adapter} sets {option}, which cannot be folded. {reason}")


def check_saved(options: Mapping[str, Any], adapter: str) -> None:
    """Also refuse what a saved adapter alone does not tell us how to repeat."""
    check_layers(options, adapter)
    for option, value in options.items():
        known = option in FOLDED | READ | INERT or option in REFUSED
        if value and not known and not _is_metadata(option):
            raise InputError(
                f"{adapter} sets {option}={value!r}, an option that lora-graph does not know. If "
                f"it does not change the model, delete it from adapter_config.json. Else: {MERGE}"
            )
        _check_type(option, value, adapter)
    start = start_of(options)
    if start not in PLAIN_STARTS + RESIDUAL_STARTS:
        unknown = f"lora-graph does not know what it does to the base. {MERGE}"
        reason = next((r for name, r in REFUSED_STARTS.items() if start.startswith(name)), unknown)
        raise InputError(f"{adapter} sets init_lora_weights={start!r}. {reason}")


def _check_type(option: str, value: Any, adapter: str) -> None:
    kind, wanted = _TYPES.get(option, (Any, ""))
    try:
        TypeAdapter(kind).validate_python(value, strict=True)
    except ValidationError:
        raise InputError(
            f"{adapter} sets {option}={value!r:.80}, but {option} must be {wanted}. Mend "
            "adapter_config.json."
        ) from None


def start_of(options: Mapping[str, Any]) -> str:
    return str(options.get("init_lora_weights", True) or False).lower()


def _is_metadata(option: str) -> bool:
    return option.startswith("_") or not _METADATA_WORDS.isdisjoint(option.lower().split("_"))
