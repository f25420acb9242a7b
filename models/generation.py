"""What a model's generation_config.json asks of `generate`."""

from typing import Any

from pydantic import ValidationError

from lora_graph.errors import InputError
from lora_graph.manifest.schema import first_problem
from lora_graph.manifest.text import GenerationSettings
from lora_graph.models.folders import Folder
from lora_graph.models.saved import MODEL_CONFIG
from lora_graph.models.text import GENERATION_FILE

# Other ways to search or sample, each with the value that turns it off.
_NOT_FOLLOWED = {
    "num_beams": 1,
    "penalty_alpha": 0,
    "dola_layers": None,
    "guidance_scale": 1,
    "force_words_ids": None,
    "constraints": None,
    "token_healing": False,
    "watermarking_config": None,
    "typical_p": 1,
    "top_h": None,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "max_time": None,
}


def stated_settings(live: Any, folders: list[Folder]) -> dict[str, Any]:
    """Those of the last folder that has the file, or else the `live` model's."""
    if having := [folder for folder in folders if GENERATION_FILE in folder.files]:
        given = having[-1].json(GENERATION_FILE)
    elif live is not None:
        given = dict(vars(live.generation_config))
    else:  # They once lay in config.json, where transformers still looks.
        given = folders[0].json(MODEL_CONFIG)
    return {name: value for name, value in given.items() if value is not None}


def generation_settings(live: Any, folders: list[Folder]) -> tuple[GenerationSettings, list[str]]:
    """The stated ones that a bundle follows, and notes."""
    given = stated_settings(live, folders)
    for name in ("forced_eos_token_id", "stop_strings"):
        given[name] = (
            [given[name]] if isinstance(given.get(name), int | str) else given.get(name, [])
        )
    if isinstance(given.get("sequence_bias"), dict):
        given["sequence_bias"] = list(given["sequence_bias"].items())
    try:
        settings = GenerationSettings.model_validate(given)
    except ValidationError as error:
        raise InputError(
            f"The model's generation settings are wrong at {first_problem(error)}. Mend its "
            f"{GENERATION_FILE}."
        ) from error
    others = [name for name, off in _NOT_FOLLOWED.items() if given.get(name, off) != off]
    note = (
        f"The model's generation settings name {', '.join(others)}, which the bundle does not "
        "follow: it decodes greedily or samples, as its caller asks."
    )
    return settings, [note] if others else []
