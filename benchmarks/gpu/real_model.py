"""SmolLM2-135M with a random adapter must give transformers' greedy tokens on WebGPU, in fp32.

It runs at one rank, and at two both in one process and under MPI, where they share a device.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import transformers

import lora_graph

sys.path.append(str(Path(__file__).parents[2] / "tests"))
import hub

NAME, TOKENS = hub.GENERATORS[0], 12
RANK = """
import json, sys
from lora_graph.runtime import load
bundle, transport, prompts, count = sys.argv[1:]
model = load(bundle, transport, provider="webgpu", provider_options={"adapterIndex": 0})
tokens = model.generate(json.loads(prompts), int(count), temperature=0)
if model.transport.process == 0:
    print(json.dumps(tokens))
"""

with tempfile.TemporaryDirectory() as folder:
    adapter, out = Path(folder, "adapter"), Path(folder, "bundle")
    model, tokenizer = hub.adapted(NAME, adapter), transformers.AutoTokenizer.from_pretrained(NAME)
    prompts, expected = [], []
    for text in hub.TEXTS:
        ids = tokenizer(text, return_tensors="pt").input_ids
        answer = model.generate(input_ids=ids, max_new_tokens=TOKENS, do_sample=False)
        prompts.append(ids[0].tolist())
        expected.append(answer[0, ids.shape[1] :].tolist())
    del model
    for ranks, transports in ((1, ["local"]), (2, ["local", "mpi"])):
        lora_graph.compile(NAME, adapter=adapter, ranks=ranks, out=out, target="gpu")
        for transport in transports:
            launcher = [Path(sys.executable).with_name("mpiexec"), "-n", "2"] * (transport == "mpi")
            command = [sys.executable, "-c", RANK, out, transport, json.dumps(prompts), str(TOKENS)]
            actual = json.loads(subprocess.check_output([*launcher, *command]))
            assert actual == expected, f"{actual} is not {expected}"
            print(f"{ranks} ranks, {transport}: {tokenizer.batch_decode(actual)}", flush=True)
