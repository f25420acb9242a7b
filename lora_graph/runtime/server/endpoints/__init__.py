"""The endpoints, as OpenAI defines them or else as vLLM does."""

from collections.abc import Awaitable, Callable

from lora_graph.runtime.server.call import Call
from lora_graph.runtime.server.endpoints.about import health, metrics, models, one_model
from lora_graph.runtime.server.endpoints.audio import transcribe, translate
from lora_graph.runtime.server.endpoints.chat import chat
from lora_graph.runtime.server.endpoints.completions import complete
from lora_graph.runtime.server.endpoints.encoders import classify, embed, rerank
from lora_graph.runtime.server.endpoints.responses import respond
from lora_graph.runtime.server.endpoints.tokens import detokenize, tokenize, tokenizer_info
from lora_graph.runtime.server.site import Site

MODEL_PATH = "/v1/models/NAME"

ROUTES: dict[str, tuple[str, Callable[[Site, Call], Awaitable[None]]]] = {
    "/health": ("GET", health),
    "/metrics": ("GET", metrics),
    "/v1/models": ("GET", models),
    MODEL_PATH: ("GET", one_model),
    "/v1/completions": ("POST", complete),
    "/v1/chat/completions": ("POST", chat),
    "/v1/responses": ("POST", respond),
    "/v1/embeddings": ("POST", embed),
    "/v1/rerank": ("POST", rerank),
    "/v2/rerank": ("POST", rerank),
    "/rerank": ("POST", rerank),
    "/v1/audio/transcriptions": ("POST", transcribe),
    "/v1/audio/translations": ("POST", translate),
    "/classify": ("POST", classify),
    "/tokenize": ("POST", tokenize),
    "/detokenize": ("POST", detokenize),
    "/tokenizer_info": ("GET", tokenizer_info),
}
