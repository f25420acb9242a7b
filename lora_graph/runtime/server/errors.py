"""Refusals and failures, in OpenAI's shape."""

from collections.abc import Iterator
from contextlib import contextmanager

from lora_graph.errors import InputError, LoraGraphError
from lora_graph.runtime.api import ContextError

_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, code: str | None = None, param: str | None = None
    ) -> None:
        self.status, self.code, self.headers = status, code, _HEADERS.get(status, {})
        kind = "server_error" if status >= 500 else "invalid_request_error"
        kind = "rate_limit_error" if status == 429 else kind
        self.error = {"message": message, "type": kind, "param": param, "code": code}

    @classmethod
    def of(cls, error: BaseException, param: str | None = None) -> "ApiError":
        if isinstance(error, ApiError):
            return error
        if isinstance(error, ContextError):
            return cls(400, str(error), "context_length_exceeded", param)
        if isinstance(error, InputError):
            return invalid(str(error), param)
        if isinstance(error, LoraGraphError):
            return cls(500, str(error), "model_failed")
        return cls(500, "The server failed. Its log has the cause.", "server_failed")


def invalid(message: str, param: str | None = None) -> ApiError:
    return ApiError(400, message, "invalid_value", param)


@contextmanager
def blaming(param: str) -> Iterator[None]:
    """What the runtime refuses in this block is a fault of the parameter `param`."""
    try:
        yield
    except InputError as error:
        raise ApiError.of(error, param) from error
