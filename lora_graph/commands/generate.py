"""`lora-graph generate`: continue a prompt, and print the new text as it comes."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from lora_graph.commands import loading
from lora_graph.errors import InputError

if TYPE_CHECKING:
    from lora_graph.runtime.comm.local import Transport


def add_arguments(parser: argparse.ArgumentParser) -> None:
    loading.add_arguments(parser)
    prompt = parser.add_mutually_exclusive_group(required=True)
    prompt.add_argument(
        "--prompt", metavar="TEXT", help="for a bundle with no tokenizer, token ids: '1 2 3'"
    )
    prompt.add_argument(
        "--prompt-file", type=Path, metavar="FILE", help="in UTF-8; trailing white space is dropped"
    )
    parser.add_argument("--chat", action="store_true", help="answer the prompt as a user's message")
    parser.add_argument("--system", metavar="TEXT", help="a system message; implies --chat")
    parser.add_argument("--adapter", metavar="NAME", help="a kept adapter")

    choice = parser.add_argument_group("choosing tokens", argument_default=argparse.SUPPRESS)
    choice.add_argument("--max-new-tokens", type=int, metavar="N", help="default: 256")
    choice.add_argument("--temperature", type=float, metavar="T", help="default: 0, greedy")
    choice.add_argument("--top-k", type=int, metavar="K", help="sample from the K likeliest")
    choice.add_argument(
        "--top-p", type=float, metavar="P", help="sample from this much probability"
    )
    choice.add_argument("--seed", type=int, metavar="N", help="for the same sample each time")
    choice.add_argument(
        "--stop", action="append", metavar="TEXT", help="end before this; repeatable"
    )
    choice.add_argument("--ignore-eos", action="store_true", help="go on past a stop token")
    choice.add_argument(
        "--no-speculate", dest="speculate", action="store_false", help="one token in each step"
    )


def run(args: argparse.Namespace) -> int:
    return loading.on_every_rank(args, _generate)


def _generate(args: argparse.Namespace, transport: "Transport") -> None:
    from lora_graph.runtime import Options

    options = {name: value for name, value in vars(args).items() if name in Options.model_fields}
    with transport.together():
        Options.checked(**options)
        text = _read_prompt(args) if transport.process == 0 else ""
    text = transport.announce(text.encode(errors="surrogatepass")).decode(errors="surrogatepass")

    with loading.load_model(args, transport) as model, transport.together():
        for piece in model.stream(_as_chat(args, text) or text, **options):
            if transport.process == 0:
                print(piece.text, end="\n" if piece.finish_reason else "", flush=True)


def _read_prompt(args: argparse.Namespace) -> str:
    if args.prompt_file is None:
        return args.prompt
    try:
        return args.prompt_file.read_text("utf-8-sig").rstrip()
    except OSError as error:
        raise InputError(f"Cannot read {args.prompt_file}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{args.prompt_file} is not UTF-8. Save it as UTF-8.") from error


def _as_chat(args: argparse.Namespace, text: str) -> list[dict[str, str]]:
    system = [] if args.system is None else [{"role": "system", "content": args.system}]
    return [*system, {"role": "user", "content": text}] if args.chat or system else []
