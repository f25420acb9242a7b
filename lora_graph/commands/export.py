"""lora-graph export: compile a model and its adapter into a verified bundle."""

import argparse
from pathlib import Path

import lora_graph
from lora_graph.errors import InputError
from lora_graph.manifest.bundle import PRECISIONS, TARGETS
from lora_graph.report import print_report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--model",
        metavar="ID_OR_DIR",
        help="a hub id or a folder (default: the adapter's base, or the built-in model)",
    )
    add("--adapter", metavar="ID_OR_DIR", help="the LoRA adapter to fold in")
    add("--ranks", metavar="N", type=int, help="how many ranks to split over (default: 2)")
    add("--out", metavar="DIR", type=Path, default="bundle", help="the bundle (default: bundle)")
    add("--precision", choices=PRECISIONS, default="fp32", help="of the weights (default: fp32)")
    add("--target", choices=TARGETS, default="cpu", help="where it is to run (default: cpu)")
    add("--vocab-layout", metavar="W0,W1,...", help="each rank's vocabulary rows (default: even)")
    add(
        "--keep-adapter",
        metavar="NAME=ID_OR_DIR",
        action="append",
        default=[],
        help="leave this adapter unfolded, to be chosen per call; may be repeated",
    )
    add("--no-verify", action="store_true", help="do not compare the bundle with the model")
    add("--dry-run", action="store_true", help="show the plan; read no weight and write no file")
    add("--json", action="store_true", help="print the report as one JSON object")


def run(args: argparse.Namespace) -> None:
    widths = None if args.vocab_layout is None else parse_widths(args.vocab_layout)
    ranks = args.ranks if args.ranks is not None else len(widths) if widths else 2
    kept = parse_kept(args.keep_adapter)
    manifest = lora_graph.compile(
        args.model,
        ranks=ranks,
        out=args.out,
        adapter=args.adapter,
        precision=args.precision,
        target=args.target,
        vocab_layout=widths,
        verify=not args.no_verify,
        keep_adapters=kept,
        dry_run=args.dry_run,
    )
    print_report(manifest, None if args.dry_run else args.out, as_json=args.json)


def parse_widths(text: str) -> list[int]:
    words = text.replace(",", " ").split()
    if not words or not all(word.isdecimal() and int(word) > 0 for word in words):
        raise InputError(
            f"--vocab-layout {text!r} cannot work. Give each rank a whole number of rows, at "
            "least 1, as in --vocab-layout 30000,20257."
        )
    return [int(word) for word in words]


def parse_kept(options: list[str]) -> dict[str, str]:
    """The sources that --keep-adapter names."""
    kept: dict[str, str] = {}
    for option in options:
        name, _, source = option.partition("=")
        if not name or not source:
            raise InputError(
                f"--keep-adapter {option!r} needs a name and a source, as in "
                "--keep-adapter support=./adapters/support."
            )
        if name in kept:
            raise InputError(f"--keep-adapter names {name!r} twice. Give each its own name.")
        kept[name] = source
    return kept
