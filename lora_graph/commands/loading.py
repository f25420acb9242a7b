"""The options with which `generate` and `serve` load a bundle."""

import argparse
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from lora_graph.errors import LoraGraphError

if TYPE_CHECKING:
    from lora_graph.runtime import Model
    from lora_graph.runtime.comm.local import Transport


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bundle", metavar="BUNDLE", help="a folder that `export` wrote")
    parser.add_argument(
        "--trust-special-tokens",
        action="store_true",
        help="let special tokens spelt out in users' and tools' messages count as those tokens",
    )
    ranks = parser.add_argument_group("running the ranks")
    ranks.add_argument(
        "--transport",
        choices=["local", "mpi"],
        default="local",
        help="all ranks in this process (the default), or one in each process under mpiexec",
    )
    ranks.add_argument(
        "--threads",
        type=int,
        metavar="N",
        help="for each process (default: its share of the cores)",
    )
    ranks.add_argument(
        "--provider",
        metavar="NAME",
        help="cuda, webgpu or another of ONNX Runtime's (default: cpu)",
    )
    ranks.add_argument(
        "--provider-option",
        type=_key_and_value,
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="for that provider, as ONNX Runtime names it; may be repeated",
    )
    ranks.add_argument(
        "--batch-invariant",
        action=argparse.BooleanOptionalAction,
        default=False,
        help="the same bits whatever the batch or speculation, at some cost in speed",
    )
    drafts = parser.add_argument_group("guessing tokens, for speed")
    drafts.add_argument(
        "--draft-examples",
        metavar="FILE",
        help="chats like those to come, such as the training set",
    )
    drafts.add_argument(
        "--draft-model", metavar="BUNDLE", help="a smaller model with the same tokens"
    )


def _key_and_value(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not key or not equals:
        raise argparse.ArgumentTypeError(f"{text!r} needs a key and a value, as in device_id=1")
    return key, value


def on_every_rank(
    args: argparse.Namespace, command: "Callable[[argparse.Namespace, Transport], None]"
) -> int:
    """Ranks agree on their errors, so only the first reports them."""
    from lora_graph.runtime.comm import open_transport

    transport = open_transport(args.transport)
    try:
        command(args, transport)
    except LoraGraphError as error:
        if transport.process == 0:
            raise
        return error.exit_status
    return 0


def load_model(args: argparse.Namespace, transport: "Transport", **options: Any) -> "Model":
    from lora_graph.runtime import load, share_threads

    threads = transport.default_threads() if args.threads is None else args.threads
    with transport.together():
        if transport.processes > 1 and threads > 1:
            share_threads(threads)
    options |= {"provider": args.provider, "batch_invariant": args.batch_invariant}
    options |= {"draft_examples": args.draft_examples, "draft_model": args.draft_model}
    options["trust_special_tokens"] = args.trust_special_tokens
    options["provider_options"] = dict(args.provider_option)
    return load(args.bundle, args.transport, threads, **options)
