"""What sentence-transformers does around a model, read from its files. Imports no torch."""

from dataclasses import dataclass, field
from typing import Any

from lora_graph.errors import InputError
from lora_graph.models.folders import Folder

MODULES = "modules.json"
STEP_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_LIBRARY = "sentence_transformers"
_SETTINGS = "config_sentence_transformers.json"
_FAMILIES = ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
_MODEL_SETTINGS = [f"sentence_{family}_config.json" for family in _FAMILIES]
_TASK_TYPES = {"feature-extraction": "FEATURE_EXTRACTION", "sequence-classification": "SEQ_CLS"}


@dataclass
class Step:
    """One of the library's modules. Its weights are in `folder`, or else in `tensors`."""

    kind: str  # the library's name for its class, or the whole path of any other class
    settings: dict[str, Any]
    folder: Folder | None = None
    tensors: dict[str, Any] = field(default_factory=dict)


@dataclass
class Pipeline:
    name: str
    settings: dict[str, Any]
    model: Step
    steps: list[Step]  # after the model
    files: list[str] = field(default_factory=list)  # that say all this

    @property
    def task_type(self) -> str | None:
        """In PEFT's words."""
        return _TASK_TYPES.get(
            str(self.model.settings.get("transformer_task", "feature-extraction"))
        )


def read_pipeline(folder: Folder) -> Pipeline | None:
    modules = folder.json(MODULES, list)
    if not modules:
        return None
    steps: list[Step] = []
    files = [MODULES, _SETTINGS]
    for module in modules:
        match module:
            case {"type": str(kind), "path": str(path)}:
                inside = folder.sub(path)
                names = ["config.json"] if steps else _MODEL_SETTINGS
                steps.append(
                    Step(_kind(kind), next(filter(None, map(inside.json, names)), {}), inside)
                )
                files += [f"{path or '.'}/{name}" for name in names]
                files += [f"{path}/{name}" for name in STEP_WEIGHTS if path]
            case _:
                raise InputError(
                    f"The {MODULES} of {folder} has an entry without a type and a path. Save the "
                    "model again with sentence-transformers."
                )
    return Pipeline(folder.name, folder.json(_SETTINGS), steps[0], steps[1:], files)


def live_pipeline(model: Any) -> Pipeline | None:
    """Of a SentenceTransformer or a CrossEncoder. `model[0].auto_model` is its transformer."""
    if not any(cls.__module__.partition(".")[0] == _LIBRARY for cls in type(model).__mro__):
        return None
    first, *rest = [*model.children()] or [None]
    if not hasattr(first, "auto_model"):
        return None
    settings = {
        n: getattr(model, n, None) for n in ("prompts", "default_prompt_name", "truncate_dim")
    }
    if activation := getattr(model, "activation_fn", None):
        settings["activation_fn"] = _path(activation)
    steps = [
        Step(_kind(_path(part)), part.get_config_dict(), tensors=part.state_dict())
        for part in rest
        if part is not activation
    ]
    own = Step(
        _kind(_path(first)), first.get_config_dict() | {"max_seq_length": first.max_seq_length}
    )
    return Pipeline(type(model).__name__, settings, own, steps)


def _path(module: Any) -> str:
    return f"{type(module).__module__}.{type(module).__name__}"


def _kind(path: str) -> str:
    """The library has moved its classes between modules, and kept their names."""
    return path.rpartition(".")[2] if path.startswith(f"{_LIBRARY}.") else path
