"""Times each feature through the command line, Python, MPI and HTTP, and prints a Markdown table.

python benchmarks/interfaces.py [PART ...] [--bundle BUNDLE]

The parts are command_line, python, http, crowd, mpi and others. A BUNDLE saves exporting SmolLM2.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import openai
from serving import serving

import lora_graph
from lora_graph.runtime import load

SMOL, ENCODER = "HuggingFaceTB/SmolLM2-135M-Instruct", "sentence-transformers/all-MiniLM-L6-v2"
BIN = Path(sys.executable).parent
PROMPT, TOKENS = "Write a short story about a lighthouse.", 64
CLIENTS = 16


def seconds(work, rounds=3):
    times = []
    for _ in range(rounds):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


def show(interface, work, took, beside=""):
    print(f"| {interface} | {work} | {took * 1000:,.0f} ms | {beside} |", flush=True)


def ids(*shape, below=30000):
    return np.random.default_rng(1).integers(100, below, shape)


def command_line(bundle):
    def run(*words, status=0, launcher=()):
        done = subprocess.run([*launcher, BIN / "lora-graph", *words], capture_output=True)
        assert done.returncode == status, done.stderr

    generate = (
        "generate",
        bundle,
        "--prompt",
        PROMPT,
        "--max-new-tokens",
        str(TOKENS),
        "--ignore-eos",
    )
    mpi = {"launcher": [BIN / "mpiexec", "-n", "2"]}
    for work, call in {
        "`--help`": lambda: run("--help"),
        "Refusing a missing model": lambda: run("export", "--model", "./none", status=2),
        "`inspect`": lambda: run("inspect", bundle),
        "`verify`": lambda: run("verify", bundle),
        f"`generate`, {TOKENS} tokens": lambda: run(*generate),
        "The same under MPI": lambda: run(*generate, "--transport", "mpi", **mpi),
    }.items():
        show("Command line", work, seconds(call, rounds=2))


def python(bundle):
    show("Python", "`load`", seconds(lambda: load(bundle).close(), rounds=2))
    with load(bundle) as model:
        for name, options in {
            "greedy": {},
            "with top-p": {"temperature": 0.8, "top_p": 0.95},
        }.items():
            took = seconds(lambda o=options: model.generate([PROMPT], TOKENS, ignore_eos=True, **o))
            show("Python", f"{TOKENS} tokens, {name}", took)
        for length in (1000, 4000):
            took = seconds(lambda n=length: model.generate(ids(1, n), 1), rounds=1)
            show("Python", f"A prompt of {length:,} tokens", took)


def http(bundle):
    with serving(bundle) as (url, _):
        chat = openai.OpenAI(base_url=f"{url}/v1", api_key="none").chat.completions

        def ask(messages, count, **options):
            more = {"temperature": 0, "extra_body": {"ignore_eos": True}}
            return chat.create(
                model=bundle.name, messages=messages, max_tokens=count, **more, **options
            )

        story = [{"role": "user", "content": PROMPT}]
        took = seconds(lambda: list(ask(story, TOKENS, stream=True)))
        show("HTTP", f"{TOKENS} tokens, streamed", took)
        turns = [{"role": "user", "content": topics["types"][:4500]}]
        took = seconds(lambda: ask(turns, 1), rounds=1)
        show("HTTP", "A chat's first turn, about 1,000 tokens", took)
        turns += [{"role": "assistant", "content": "I see."}, *story]
        show("HTTP", "Its next turn", seconds(lambda: ask(turns, 1), rounds=1))


def crowd(bundle, mpi=False):
    """The same prompts over HTTP and in one Python call, in turns. Clients share the cores, so they
    only send and read: they parse nothing.
    """

    def send(prompt, count, stream):
        body = {"prompt": prompt, "max_tokens": count, "temperature": 0, "ignore_eos": True}
        connection = HTTPConnection(url.removeprefix("http://"))
        connection.request("POST", "/v1/completions", json.dumps(body | {"stream": stream}))
        reply = connection.getresponse()
        assert b'"length"' in reply.read(), reply.status
        connection.close()

    with (
        serving(bundle, "--prefix-cache-mb", "0", mpi=mpi) as (url, _),
        load(bundle) as model,
        ThreadPoolExecutor(CLIENTS) as clients,
    ):
        for count, given, new, stream in [
            (1, 32, 32, True),
            (CLIENTS, 32, 32, False),
            (CLIENTS, 32, 32, True),
            (CLIENTS, 8, 1, False),
        ]:
            prompts, ours, direct = ids(count, given).tolist(), [], []
            for _ in range(3):
                asks = prompts, [new] * count, [stream] * count
                ours.append(seconds(lambda x=asks: list(clients.map(send, *x)), rounds=1))
                call = partial(model.complete, prompts, max_new_tokens=new, ignore_eos=True)
                direct.append(seconds(call, rounds=1))
            work = f"{count} × {given} tokens in and {new} out{', streamed' * stream}"
            beside = f"{min(direct) * 1000:,.0f} ms in Python"
            show("HTTP under MPI" if mpi else "HTTP", work, min(ours), beside)


def mpi(bundle):
    crowd(bundle, mpi=True)


def beside_torch(title, model, folder, shapes, vocabulary):
    import torch  # The other parts start faster without it.

    lora_graph.compile(model, out=folder, verify=False)
    with load(folder) as bundle, torch.no_grad():
        for shape in shapes:
            given = ids(*shape, below=vocabulary)
            eager = seconds(lambda x=given: model(input_ids=torch.from_numpy(x)))
            took = seconds(lambda x=given: bundle.run({"input_ids": x}))
            show(
                "Python",
                f"{title}, {shape[0]} × {shape[1]} tokens",
                took,
                f"{eager * 1000:,.0f} ms in eager torch",
            )


def others(bundle):
    import transformers

    with tempfile.TemporaryDirectory() as work:
        encoder = transformers.AutoModel.from_pretrained(ENCODER)
        beside_torch("MiniLM", encoder, Path(work, "encoder"), [(1, 16), (16, 256)], 30000)
        sizes = {
            "hidden_size": 512,
            "num_hidden_layers": 4,
            "num_attention_heads": 8,
            "head_dim": 64,
        }
        config = transformers.Qwen3MoeConfig(
            **sizes, vocab_size=8000, num_experts=64, moe_intermediate_size=256
        )
        experts = transformers.Qwen3MoeForCausalLM(config).eval()
        beside_torch(
            "64 experts, 8 chosen", experts, Path(work, "experts"), [(1, 1), (1, 512)], 8000
        )


def main():
    parts = {part.__name__: part for part in (command_line, python, http, crowd, mpi, others)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART")
    parser.add_argument("--bundle", type=Path)
    args = parser.parse_args()
    print("| Interface | Work | Time | Beside |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as work:
        if not (bundle := args.bundle):
            lora_graph.compile(SMOL, out=(bundle := Path(work, "smol")))
        for name in args.parts or parts:
            parts[name](bundle)


if __name__ == "__main__":
    main()
