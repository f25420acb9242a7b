"""Times lora-graph beside OpenVINO GenAI and onnxruntime-genai, and writes docs/benchmarks.md.

A partial run replaces only its own rows. Run it on an idle machine, with 25 GB of disk and 20 GB of
memory free. The 8B model of `--parts scale` takes 25 GB more disk.
"""

import argparse
import compileall
from pathlib import Path

from exports import Exports
from peers import PEERS
from report import record, write_page
from rows import BOTH, PARTS

MODELS = ["135M", "360M", "1B", "8B"]


def arguments():
    parts = [part.__name__ for part in PARTS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=Path("build/benchmark"), help="kept for reuse")
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts[:-1])
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--precisions", nargs="+", choices=BOTH, default=BOTH)
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument(
        "--trial", action="store_true", help="any part on any model; record nothing"
    )
    return parser.parse_args()


def main():
    options = arguments()
    for folder in ("lora_graph", "export", "models", "passes"):  # as pip did for the peers
        compileall.compile_dir(Path(__file__).parents[2] / folder, quiet=1)
    for name in options.models:
        chosen = [
            (part, precision)
            for part, (models, precisions) in PARTS.items()
            for precision in options.precisions
            if part.__name__ in options.parts
            and (options.trial or (name in models and precision in precisions))
        ]
        if not chosen:
            continue
        model = Exports(options.work.resolve(), name, options.peers)
        for part, precision in chosen:
            for row in part(model, precision):
                print(row.line(), flush=True)
                if not options.trial:
                    record(row)

        model.discard_ours()
    if not options.trial:
        write_page()


if __name__ == "__main__":
    main()
