"""`lora-graph generate`: continue a prompt, and print the new text as it comes."""

import argparse
import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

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
    choice.add_argument(
        "--max-new-tokens", type=int, metavar="N", help="default: the model's own, or 256"
    )
    choice.add_argument("--temperature", type=float, metavar="T", help="default: 0, greedy")
    choice.add_argument("--top-k", type=int, metavar="K", help="sample from the K likeliest")
    choice.add_argument(
        "--top-p", type=float, metavar="P", help="sample from this much probability"
    )
    choice.add_argument(
        "--min-p", type=float, metavar="P", help="drop tokens under P times the likeliest's chance"
    )
    choice.add_argument(
        "--repetition-penalty", type=float, metavar="X", help="default: the model's own, or 1"
    )
    choice.add_argument("--presence-penalty", type=float, metavar="X", help="default: 0")
    choice.add_argument("--frequency-penalty", type=float, metavar="X", help="default: 0")
    choice.add_argument("--seed", type=int, metavar="N", help="for the same sample each time")
    choice.add_argument(
        "--stop", action="append", metavar="TEXT", help="end before this; repeatable"
    )
    choice.add_argument("--ignore-eos", action="store_true", help="go on past a stop token")
    choice.add_argument(
        "--no-speculate", dest="speculate", action="store_false", help="one token in each step"
    )

    answer = parser.add_argument_group("the answer's form", argument_default=argparse.SUPPRESS)
    answer.add_argument(
        "--json-schema", dest="schema", metavar="SCHEMA", help="in JSON, or a file that holds it"
    )
    answer.add_argument("--json-object", action="store_true", help="any JSON object")
    answer.add_argument("--regex", metavar="PATTERN", help="which the whole answer matches")
    answer.add_argument(
        "--chat-template-kwargs",
        dest="variables",
        metavar="JSON",
        help="variables for the template, such as '{\"enable_thinking\": false}'",
    )
    answer.add_argument(
        "--keep-special-tokens", dest="skip_special_tokens", action="store_false", help="print them"
    )


def run(args: argparse.Namespace) -> int:
    return loading.on_every_rank(args, _generate)


def _generate(args: argparse.Namespace, transport: "Transport") -> None:
    from lora_graph.runtime import Options

    with transport.together():  # Only the first rank needs the files.
        asked = _read_request(args) if transport.process == 0 else None
        if asked:
            Options.checked(**asked[1])
    text, options = json.loads(transport.announce(json.dumps(asked).encode()))

    with loading.load_model(args, transport) as model, transport.together():
        for piece in model.stream(_as_chat(args, text) or text, **options):
            if transport.process == 0:
                print(piece.reasoning, end="", file=sys.stderr, flush=True)
                print(piece.text, end="\n" if piece.finish_reason else "", flush=True)


def _read_request(args: argparse.Namespace) -> tuple[str, dict[str, Any]]:
    from lora_graph.runtime import Options

    options = {name: value for name, value in vars(args).items() if name in Options.model_fields}
    for name, option in (("schema", "json_schema"), ("variables", "chat_template_kwargs")):
        if (given := getattr(args, name, None)) is not None:
            try:
                inline = given.lstrip().startswith("{")
                options[option] = json.loads(given if inline else _read(Path(given)))
            except (ValueError, RecursionError) as error:
                flag = option.replace("_", "-")
                raise InputError(f"--{flag} is not valid JSON: {error}.") from error
    return args.prompt if args.prompt_file is None else _read(args.prompt_file).rstrip(), options


def _read(file: Path) -> str:
    try:
        return file.read_text("utf-8-sig")
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{file} is not UTF-8. Save it as UTF-8.") from error


def _as_chat(args: argparse.Namespace, text: str) -> list[dict[str, str]]:
    system = [] if args.system is None else [{"role": "system", "content": args.system}]
    return [*system, {"role": "user", "content": text}] if args.chat or system else []
