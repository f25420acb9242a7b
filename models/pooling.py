"""sentence-transformers' steps after a model, as part of that model's forward."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lora_graph.errors import InputError
from lora_graph.manifest.task import EMBEDDING
from lora_graph.models.sentence import MODULES, STEP_WEIGHTS, Pipeline, Step
from lora_graph.phrases import summary
from lora_graph.weights.checkpoint import stored_tensors
from lora_graph.weights.lazy import lazy_parameter, recipe_of, replace_parameters

TOKENS, SCORES = "token_embeddings", "scores"
# In the order in which several are joined, each with the flag that older files have for it.
_MODES = {
    "cls": "cls_token",
    "max": "max_tokens",
    "mean": "mean_tokens",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean": "weightedmean_tokens",
    "lasttoken": "lasttoken",
}
_PLAIN_MODEL = {"method": "forward", "method_output_name": "last_hidden_state"}
_LOADING_OPTIONS = ("model_args", "model_kwargs", "config_args", "config_kwargs")


class Pooling(nn.Module):
    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__()
        flagged = [mode for mode, flag in _MODES.items() if settings.get(f"pooling_mode_{flag}")]
        modes = settings.get("pooling_mode", flagged or "mean")
        self.modes = [modes] if isinstance(modes, str) else list(modes)
        self.include_prompt = bool(settings.get("include_prompt", True))
        if not settings or not set(self.modes) <= _MODES.keys():
            raise ValueError(f"its mode is {modes}" if settings else "it has no config.json")

    def forward(self, x: Tensor, mask: Tensor, prompt_length: Tensor | None) -> Tensor:
        """`x` is [batch, seq, width], and `mask` marks its real tokens."""
        pooled = mask.to(x.dtype)
        places = pooled.cumsum(1)
        if prompt_length is not None:
            pooled = pooled * (places > prompt_length[:, None])
        return torch.cat([_pool(mode, x, pooled, places) for mode in self.modes], -1)

    def extra_repr(self) -> str:
        return ", ".join(self.modes)


def _pool(mode: str, x: Tensor, pooled: Tensor, places: Tensor) -> Tensor:
    if mode == "max":
        return x.masked_fill(pooled[..., None] == 0, -torch.inf).amax(1)
    if mode in ("cls", "lasttoken"):
        place = (pooled if mode == "cls" else pooled * places).argmax(1)
        return x.gather(1, place[:, None, None].expand(-1, 1, x.shape[2]))[:, 0]
    weights = pooled * places if mode == "weightedmean" else pooled
    total = weights.sum(1, keepdim=True).clamp(min=1e-9)
    summed = (x * weights[..., None]).sum(1)
    return summed / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)


class Dense(nn.Module):
    """Its parts have the names that its file gives them."""

    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__()
        sizes = settings["in_features"], settings["out_features"]
        self.linear = nn.Linear(*sizes, settings.get("bias", True))
        self.activation_function = _activation(settings.get("activation_function", "torch.nn.Tanh"))
        self.residual: nn.Module | None = None
        if settings.get("use_residual"):
            self.residual = nn.Identity() if sizes[0] == sizes[1] else nn.Linear(*sizes, False)

    def forward(self, x: Tensor) -> Tensor:
        y = self.activation_function(self.linear(x))
        return y if self.residual is None else y + self.residual(x)


class LayerNorm(nn.Module):
    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(settings["dimension"])

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(x)


class Normalize(nn.Module):
    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__()

    def forward(self, x: Tensor) -> Tensor:
        return F.normalize(x, dim=-1)


_KINDS = {cls.__name__: cls for cls in (Pooling, Dense, LayerNorm, Normalize)}


class Steps(nn.ModuleDict):
    """Each step reads one feature, and writes one."""

    def __init__(self, pipeline: Pipeline) -> None:
        super().__init__()
        self.wiring: list[tuple[str, str]] = []
        self.width = pipeline.settings.get("truncate_dim")
        known = {TOKENS}
        for step in pipeline.steps:
            if step.kind == "Dropout":
                continue
            self[str(len(self) + 1)] = _built(step, pipeline)
            reads = writes = step.settings.get("module_input_name", EMBEDDING)
            if step.kind == "Pooling":
                reads = TOKENS
            if reads not in known:
                raise _refusal(pipeline, f"its {step.kind} reads {reads}, which nothing makes")
            self.wiring.append((reads, step.settings.get("module_output_name") or writes))
            known.add(self.wiring[-1][1])
        self.output = SCORES if SCORES in known else EMBEDDING
        if self.output not in known:
            raise _refusal(pipeline, "it pools no embedding")

    @property
    def include_prompt(self) -> bool:
        return all(step.include_prompt for step in self.values() if isinstance(step, Pooling))

    @property
    def descriptions(self) -> list[str]:
        steps = [" ".join(repr(step).split()) for step in self.values()]
        return steps + [f"Truncate({self.width})"] * bool(self.width)

    def forward(self, tokens: Tensor, mask: Tensor, prompt_length: Tensor | None) -> Tensor:
        features = {TOKENS: tokens}
        for step, (reads, writes) in zip(self.values(), self.wiring, strict=True):
            more = (mask, prompt_length) if isinstance(step, Pooling) else ()
            features[writes] = step(features[reads], *more)
        return features[self.output][:, : self.width]


def add_steps(model: Any, pipeline: Pipeline) -> list[str]:
    """Give `model` the pipeline's result as one more output, and return any note."""
    own = pipeline.model.settings
    if model.base_model is not model:
        if not pipeline.steps or pipeline.task_type == "FEATURE_EXTRACTION":
            return []  # the head gives the result, or the adapter trained it for another task
        if model.can_generate():
            return [f"{pipeline.name} is exported to generate: its scoring of logits is left out."]
    text = (own.get("modality_config") or {"text": _PLAIN_MODEL}).get("text")
    if pipeline.model.kind != "Transformer":
        raise _refusal(pipeline, f"it starts with a {pipeline.model.kind}")
    if text != _PLAIN_MODEL or pipeline.task_type != "FEATURE_EXTRACTION":
        raise _refusal(pipeline, "it does not pool the model's last hidden state")
    for name in _LOADING_OPTIONS:
        if set(own.get(name) or ()) - {"trust_remote_code"}:
            raise _refusal(pipeline, f"it loads the model with {name}")
    model.sentence_steps = Steps(pipeline)
    model.forward = partial(_forward, model)
    return []


def _forward(
    model: Any,
    input_ids: Tensor,
    attention_mask: Tensor | None = None,
    token_type_ids: Tensor | None = None,
    prompt_length: Tensor | None = None,
    **rest: Any,
) -> dict[str, Any]:
    if token_type_ids is not None:
        rest["token_type_ids"] = token_type_ids
    outputs = type(model).forward(model, input_ids, attention_mask=attention_mask, **rest)
    mask = torch.ones_like(input_ids) if attention_mask is None else attention_mask
    steps = model.sentence_steps
    return {**outputs, steps.output: steps(outputs.last_hidden_state, mask, prompt_length)}


def _built(step: Step, pipeline: Pipeline) -> nn.Module:
    if step.kind not in _KINDS:
        raise _refusal(pipeline, f"it has a {step.kind} step")
    try:
        with torch.device("meta"):
            module = _KINDS[step.kind](step.settings)
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        raise _refusal(pipeline, f"its {step.kind} is not valid ({summary(error)})") from error
    recipes = {name: recipe_of(tensor) for name, tensor in step.tensors.items()}
    if step.folder and module.state_dict():
        recipes = stored_tensors(map(step.folder.fetch, step.folder.weight_files(*STEP_WEIGHTS)))
    shapes = {name: tuple(tensor.shape) for name, tensor in module.named_parameters()}
    if shapes != {name: recipe.shape for name, recipe in recipes.items()}:
        raise _refusal(pipeline, f"the weights of its {step.kind} do not fit its settings")
    replace_parameters(module, lambda path, _: lazy_parameter(recipes[path]))
    return module


def _activation(path: str) -> nn.Module:
    cls = getattr(nn, str(path).rpartition(".")[2], None)
    if not (
        str(path).startswith("torch.") and isinstance(cls, type) and issubclass(cls, nn.Module)
    ):
        raise ValueError(f"{path} is none of torch's modules")
    return cls()


def _refusal(pipeline: Pipeline, cause: str) -> InputError:
    return InputError(
        f"{pipeline.name} is a sentence-transformers model that lora-graph cannot repeat: {cause}. "
        f"Pass a module that computes it to lora_graph.compile, with example inputs. For the "
        f"transformer alone, remove {MODULES}."
    )
