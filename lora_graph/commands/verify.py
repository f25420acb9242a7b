"""lora-graph verify: check a bundle's files and numbers."""

import argparse
import json
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from lora_graph.commands.loading import on_every_rank
from lora_graph.errors import InputError, VerificationError
from lora_graph.manifest import Manifest
from lora_graph.prompt_file import Prompt, read_prompts
from lora_graph.report.checks import describe_answers, describe_replay

if TYPE_CHECKING:
    from lora_graph.runtime.comm.local import Transport


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("bundle", metavar="BUNDLE", type=Path, help="a folder that `export` wrote")
    add(
        "--transport",
        choices=("local", "mpi"),
        default="local",
        help="with mpi, each process needs only its own rank's folder (default: local)",
    )
    add("--json", action="store_true", help="print the result as one JSON object")
    add = parser.add_argument_group("your own prompts (needs torch and the sources)").add_argument
    add(
        "--prompts",
        metavar="FILE",
        type=Path,
        help="show the base's, the adapted model's and the bundle's answer to each line",
    )
    add("--chat", action="store_true", help="send each prompt as a user's turn")
    add("--max-new-tokens", metavar="N", type=int, default=32, help="per answer (default: 32)")
    add("--adapter", metavar="NAME", help="answer with this kept adapter")


def run(args: argparse.Namespace) -> int:
    _check_options(args)
    prompts = read_prompts(args.prompts, args.chat) if args.prompts else []
    if args.transport == "local":
        Manifest.read(args.bundle)  # Refuses what is no bundle, before ONNX Runtime loads.
    return on_every_rank(args, partial(_verify, prompts))


def _verify(prompts: list[Prompt], args: argparse.Namespace, transport: "Transport") -> None:
    from lora_graph.verify.replay import verify_bundle

    replay, answers = verify_bundle(args.bundle, args.transport), []
    if prompts:
        from lora_graph.verify.answers import answer

        answers = answer(args.bundle, prompts, args.max_new_tokens, args.adapter)
    if transport.process > 0:
        return
    if args.json:
        print(json.dumps(replay.model_dump() | {"answers": list(map(asdict, answers))}, indent=1))
    else:
        print(describe_replay(replay, args.bundle), *describe_answers(answers), sep="\n\n")
    for number, found in enumerate(answers, 1):
        if found.difference and found.difference.is_fault:
            raise VerificationError(
                f"The bundle's answer to prompt {number} differs from the adapted model's, by more "
                "than fp32's rounding explains."
            )


def _check_options(args: argparse.Namespace) -> None:
    if not args.prompts:
        if args.chat or args.adapter:
            raise InputError("--chat and --adapter apply to prompts. Add --prompts FILE.")
        return
    if args.transport != "local":
        raise InputError("--prompts runs in one process. Leave out --transport.")
    if args.max_new_tokens < 1:
        raise InputError(f"--max-new-tokens is {args.max_new_tokens}; it must be at least 1.")
    manifest = Manifest.read(args.bundle)
    if manifest.decoder is None or manifest.text is None:
        lack = "no tokenizer" if manifest.decoder else "no language model"
        raise InputError(f"{args.bundle} has {lack}, so it cannot answer. Leave out --prompts.")
