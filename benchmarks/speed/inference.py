"""Times generation, ours and the peer's in turns: python inference.py JOB OURS OTHER

Prints one JSON object: for each piece of work, our median seconds and the other's.
"""

import json
import os
import statistics
import sys
import textwrap
import time
from pydoc_data.topics import topics

import numpy as np
import onnxruntime_genai as genai

from lora_graph.runtime import load

PREFILL, STEPS, ROUNDS = 256, 24, 3
CORES = sorted(os.sched_getaffinity(0))

PASSAGE = " ".join(topics["objects"].split()[5:130])
CODE = textwrap.dedent("""
    def total_price(items, tax_rate):
        subtotal = 0
        for item in items:
            subtotal += item["price"] * item["quantity"]
        discount = 0.1 * subtotal if subtotal > 100 else 0
        taxed = (subtotal - discount) * (1 + tax_rate)
        return round(taxed, 2)
""")
COPYING = [f"Repeat the following text, and fix any spelling mistakes.\n\n{PASSAGE}"]
EDITING = [
    f"Rename the variable subtotal to amount in this code.\n```python{CODE}```",
    f"Add a docstring to this function.\n```python{CODE}```",
]
FRESH = ["Write a short story about a lighthouse.", "Why is the sky blue?"]


class Ours:
    def __init__(self, folder, **options):
        self.model = load(folder, **options)

    def stream(self, prompt, count, speculate=False):
        for piece in self.model.stream(
            prompt, max_new_tokens=count, ignore_eos=True, speculate=speculate
        ):
            yield piece.tokens

    def batch(self, prompts, count):
        self.model.generate(prompts, max_new_tokens=count, ignore_eos=True, speculate=False)


class Peer:
    def __init__(self, folder):
        config = genai.Config(folder)
        threads = {"session_options": {"intra_op_num_threads": len(CORES)}}
        config.overlay(json.dumps({"model": {"decoder": threads}}))
        self.model = genai.Model(config)

    def _start(self, prompts, count):
        params, length = genai.GeneratorParams(self.model), len(prompts[0]) + count
        params.set_search_options(
            do_sample=False, batch_size=len(prompts), min_length=length, max_length=length
        )
        generator = genai.Generator(self.model, params)
        generator.append_tokens(np.array(prompts, np.int32))
        return generator

    def stream(self, prompt, count, speculate=False):
        generator = self._start([prompt], count)
        for _ in range(count):
            generator.generate_next_token()
            yield generator.get_next_tokens().tolist()

    def batch(self, prompts, count):
        generator = self._start(prompts, count)
        for _ in range(count):
            generator.generate_next_token()


def timed(engine, prompt, count, **options):
    """Seconds to the first token, seconds for each later one, and the tokens."""
    time.sleep(0.1)  # for the other engine's threads to stop spinning
    start, first, tokens = time.perf_counter(), None, []
    for piece in engine.stream(prompt, count, **options):
        tokens += piece
        first = first or time.perf_counter()
    return first - start, (time.perf_counter() - first) / max(count - 1, 1), tokens


def in_turns(*jobs, rounds=ROUNDS):
    """Each job's median of each figure that it returns. The first round warms up."""
    results = [[job() for job in jobs] for _ in range(rounds + 1)][1:]
    return np.median(results, axis=0).T.tolist()


def ids(*shape):
    return np.random.default_rng(0).integers(100, 40000, shape).tolist()


def steps(engines):
    prefill, decode = in_turns(
        *(lambda e=e: timed(e, ids(PREFILL), STEPS + 1)[:2] for e in engines)
    )
    return {"prefill": prefill, "decode": decode}


def eight(engines):
    def job(engine):
        start = time.perf_counter()
        engine.batch(ids(8, 64), 32)
        return [time.perf_counter() - start]

    return {"eight": in_turns(*(lambda e=e: job(e) for e in engines), rounds=1)[0]}


def speculation(ours, peer):
    """A token's mean time over the answers, each cut at its stop token or at 96 tokens."""
    results = {}
    for name, texts, other in (
        ("copying", COPYING, peer),
        ("editing", EDITING, peer),
        ("fresh", FRESH, ours),
    ):
        prompts = [ours.model.encode([{"role": "user", "content": text}]) for text in texts]
        answers = ours.model.generate(prompts, max_new_tokens=96, speculate=False)
        if answers != [ours.model.generate([prompt], max_new_tokens=96)[0] for prompt in prompts]:
            sys.exit("Speculation changed the tokens.")
        counts = list(map(len, answers))

        def job(engine, speculate, prompts=prompts, counts=counts):
            times = [
                timed(engine, *pair, speculate=speculate)[1]
                for pair in zip(prompts, counts, strict=True)
            ]
            return [statistics.fmean(times, counts)]

        (results[name],) = in_turns(
            lambda: job(ours, True), lambda o=other: job(o, False), rounds=1
        )
    return results


def main(job, folder, other):
    ours = Ours(folder)
    if job == "one-rank":
        return steps([ours, Ours(other, threads=1)])
    peer = Peer(other)
    if ours.model.manifest.precision == "fp32":
        results = steps([ours, peer])
    else:
        results = steps([ours, peer, Ours(folder, batch_invariant=False)])
        results["inexact"] = [results["decode"].pop(), results["decode"][1]]
        results["prefill"].pop()
    if "eight" in job:
        results |= eight([ours, peer])
    if "speculation" in job:
        results |= speculation(ours, peer)
    return results


if __name__ == "__main__":
    print(json.dumps(main(*sys.argv[1:])))
