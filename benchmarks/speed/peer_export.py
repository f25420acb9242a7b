"""A peer's whole export in one process, as its users would run it."""

import argparse
import gc
import runpy
import sys
import tempfile
from pathlib import Path


def merge(base, adapter, out):
    import peft
    import torch
    import transformers

    # In fp32, as we fold: a merge in bf16 rounds much of the adapter away.
    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    peft.PeftModel.from_pretrained(model, adapter).merge_and_unload().save_pretrained(out)
    transformers.AutoTokenizer.from_pretrained(base).save_pretrained(out)


def genai(model, scratch, options):
    sys.argv[1:] = ["-i", model, "-o", options.out, "-c", f"{scratch}/cache", "-e", "cpu"]
    sys.argv += ["-p", options.precision, "--extra_options", "fuse_mlp_gate_up=true"]
    sys.argv += [f"prune_lm_head={str(not options.all_logits).lower()}"]
    runpy.run_module("onnxruntime_genai.models.builder", run_name="__main__")


def openvino(model, scratch, options):
    from optimum.commands.optimum_cli import main

    sys.argv[1:] = ["export", "openvino", "-m", model, "--task", "text-generation-with-past"]
    sys.argv += ["--weight-format", options.precision, options.out]
    sys.argv += ["--group-size", "64"] * (options.precision == "int4")
    main()


if __name__ == "__main__":
    exports = {"genai": genai, "openvino": openvino}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=exports)
    for name in ("base", "precision", "out", "--adapter"):
        parser.add_argument(name)
    parser.add_argument("--all-logits", action="store_true", help="not just the last token's")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=Path(options.out).parent) as scratch:
        if options.adapter:
            merge(options.base, options.adapter, scratch)
            gc.collect()
        exports[options.peer](scratch if options.adapter else options.base, scratch, options)
