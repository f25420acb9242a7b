"""`lora-graph serve`: OpenAI's API, once this host has shown that it computes the right numbers."""

import argparse
import os
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from lora_graph.commands import loading
from lora_graph.errors import InputError

if TYPE_CHECKING:
    from lora_graph.runtime.comm.local import Transport

KEY_VARIABLE = "LORA_GRAPH_API_KEY"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    loading.add_arguments(parser)
    parser.add_argument("--host", default="127.0.0.1", metavar="H", help="default: %(default)s")
    parser.add_argument("--port", type=int, default=8000, metavar="P", help="default: %(default)s")
    parser.add_argument(
        "--api-key",
        default=os.environ.get(KEY_VARIABLE),
        metavar="KEY",
        help=f"require this key (default: ${KEY_VARIABLE}, which other users cannot see)",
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
    for flag, default, meaning in [
        ("--max-batch", 16, "sequences that run at once"),
        ("--max-queue", 256, "sequences that may wait"),
        ("--max-body-mb", 4, "size of a request"),
        ("--prefix-cache-mb", 1024, "memory for reusing prompts' work, over all ranks"),
    ]:
        limits.add_argument(
            flag, type=int, default=default, metavar="N", help=f"{meaning} (default: {default})"
        )


def run(args: argparse.Namespace) -> int:
    return loading.on_every_rank(args, _serve)


def _serve(args: argparse.Namespace, transport: "Transport") -> None:
    from lora_graph.runtime.server.app import Settings
    from lora_graph.runtime.server.host import claim_address, serve
    from lora_graph.verify.replay import check_loaded

    name = args.model_name or Path(os.path.abspath(args.bundle)).name  # noqa: PTH100 (keeps links)
    settings = Settings(name, args.api_key, args.max_queue, args.max_body_mb << 20)
    with ExitStack() as stack:
        with transport.together():
            if args.api_key is not None and not args.api_key.strip():
                raise InputError("The API key is empty. Give a key, or none to serve without one.")
            if args.max_queue < 0 or args.max_body_mb < 1:
                raise InputError("--max-queue must be at least 0, and --max-body-mb at least 1.")
            listener = None
            if transport.process == 0:
                listener = stack.enter_context(claim_address(args.host, args.port))
        model = loading.load_model(
            args,
            transport,
            max_batch=args.max_batch,
            kv_cache_mb=args.kv_cache_mb,
            prefix_cache_mb=args.prefix_cache_mb,
        )
        stack.enter_context(model)
        with transport.together():
            if not check_loaded(model) and transport.process == 0:
                print(
                    "The bundle was exported with --no-verify, so its numbers are not checked.",
                    file=sys.stderr,
                )
        serve(model, listener, settings)
