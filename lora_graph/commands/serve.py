"""`lora-graph serve`: OpenAI's API, once this host has shown that it computes the right numbers."""

import argparse
import os
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from lora_graph.commands import loading
from lora_graph.errors import InputError

if TYPE_CHECKING:
    from lora_graph.runtime import Model
    from lora_graph.runtime.comm.local import Transport

KEY_VARIABLE, KEYS_VARIABLE = "LORA_GRAPH_API_KEY", "LORA_GRAPH_API_KEYS"

# Each limit's flag, default, least value and meaning.
_LIMITS = [
    ("--max-batch", 16, 1, "sequences that run at once"),
    ("--max-queue", 256, 0, "sequences that may wait"),
    ("--max-connections", 1024, 1, "open connections"),
    ("--max-body-mb", None, 1, "size of a request (default: 4, or 25 for speech)"),
    ("--request-memory-mb", 512, 1, "memory for requests and their replies, logprobs included"),
    ("--prefix-cache-mb", 1024, 0, "memory for reusing prompts' work, over all ranks"),
    ("--drain-seconds", 60, 0, "how long requests may go on after SIGTERM"),
]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    loading.add_arguments(parser)
    parser.add_argument("--host", default="127.0.0.1", metavar="H", help="default: %(default)s")
    parser.add_argument("--port", type=int, default=8000, metavar="P", help="default: %(default)s")
    parser.add_argument(
        "--api-key",
        action="append",
        metavar="KEY",
        help=f"require this key, or one of several (default: ${KEY_VARIABLE}, and those between "
        f"commas in ${KEYS_VARIABLE}; other users cannot see these)",
    )
    parser.add_argument(
        "--model-name",
        "--served-model-name",
        metavar="NAME",
        help="what clients call the model (default: BUNDLE's name)",
    )
    limits = parser.add_argument_group("limits")
    limits.add_argument(
        "--kv-cache-mb",
        type=int,
        metavar="N",
        help="memory for running requests' states, over all ranks (default: half of what the "
        "weights leave of the machine's)",
    )
    for flag, default, _, meaning in _LIMITS:
        shown = f"{meaning} (default: {default})" if default else meaning
        limits.add_argument(flag, type=int, default=default, metavar="N", help=shown)


def run(args: argparse.Namespace) -> int:
    return loading.on_every_rank(args, _serve)


def _serve(args: argparse.Namespace, transport: "Transport") -> None:
    from lora_graph.runtime.server.host import claim_address, serve
    from lora_graph.runtime.server.limits import Settings

    with ExitStack() as stack:
        with transport.together():
            for flag, _, least, _ in _LIMITS:
                given = getattr(args, flag[2:].replace("-", "_"))
                if given is not None and given < least:
                    raise InputError(f"{flag} must be at least {least}.")
            settings = Settings(
                args.model_name or Path(os.path.abspath(args.bundle)).name,  # noqa: PTH100 (keeps links)
                _keys(args),
                args.max_batch,
                args.max_queue,
                args.max_connections,
                (args.max_body_mb or 0) << 20,
                args.request_memory_mb << 20,
                args.drain_seconds,
            )
            listener = None
            if transport.process == 0:
                listener = stack.enter_context(claim_address(args.host, args.port))
        serve(partial(_load, args, transport), listener, settings)


def _keys(args: argparse.Namespace) -> tuple[str, ...]:
    one, several = os.environ.get(KEY_VARIABLE), os.environ.get(KEYS_VARIABLE)
    keys = [*([] if one is None else [one]), *([] if several is None else several.split(","))]
    keys = [key.strip() for key in args.api_key or keys]
    if not all(keys):
        raise InputError("An API key is empty. Give a key, or none to serve without one.")
    return tuple(keys)


def _load(args: argparse.Namespace, transport: "Transport") -> "Model":
    from lora_graph.verify.replay import check_loaded

    model = loading.load_model(
        args,
        transport,
        max_batch=args.max_batch,
        kv_cache_mb=args.kv_cache_mb,
        prefix_cache_mb=args.prefix_cache_mb,
    )
    with transport.together():
        if not (model.manifest.decoder or model.manifest.task):
            raise InputError(
                f"{args.bundle} does not generate, embed, rank or classify, so it cannot be "
                "served. Call it with `lora_graph.runtime.load(bundle).run(inputs)`."
            )
        if not check_loaded(model) and transport.process == 0:
            print(
                "The bundle was exported with --no-verify, so its numbers are not checked.",
                file=sys.stderr,
            )
    return model
