"""Open a bundle, run its ranks and generate. Nothing here imports torch, onnx or transformers."""

from lora_graph.runtime.model import Model
from lora_graph.runtime.opening import load
from lora_graph.runtime.request import Completion, Options
from lora_graph.runtime.sampling import Logprob
from lora_graph.runtime.sessions import share_threads

__all__ = ["Completion", "Logprob", "Model", "Options", "load", "share_threads"]
