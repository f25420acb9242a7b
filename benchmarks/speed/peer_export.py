"""The peer's export, in one process: python peer_export.py BASE ADAPTER PRECISION OUT"""

import gc
import runpy
import sys
import tempfile

import peft
import torch
import transformers

base, adapter, precision, out = sys.argv[1:]
with tempfile.TemporaryDirectory(dir=base + "/..") as merged:
    # In fp32, as we fold: a merge in bf16 rounds much of the adapter away.
    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    peft.PeftModel.from_pretrained(model, adapter).merge_and_unload().save_pretrained(merged)
    transformers.AutoTokenizer.from_pretrained(base).save_pretrained(merged)
    del model
    gc.collect()
    sys.argv[1:] = ["-i", merged, "-o", out, "-c", f"{merged}/cache", "-p", precision, "-e", "cpu"]
    sys.argv += ["--extra_options", "prune_lm_head=true", "fuse_mlp_gate_up=true"]
    runpy.run_module("onnxruntime_genai.models.builder", run_name="__main__")
