"""Open a bundle, run its ranks and generate. Nothing here imports torch, onnx or transformers."""

from lora_graph.runtime.api import Model
from lora_graph.runtime.engine.options import Options
from lora_graph.runtime.engine.request import Completion
from lora_graph.runtime.engine.sampling import Logprob
from lora_graph.runtime.execute.sessions import share_threads
from lora_graph.runtime.opening import load
from lora_graph.runtime.text.reply import ToolCall

__all__ = ["Completion", "Logprob", "Model", "Options", "ToolCall", "load", "share_threads"]
