"""Times generation, ours and the peer's in turns: python inference.py JOB OURS OTHER

Prints one JSON object: for each piece of work, our median seconds and the other's.
"""

import json
import os
import statistics
import sys
import textwrap
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pydoc_data.topics import topics

import numpy as np
import onnxruntime_genai as genai

from lora_graph.runtime import load

PREFILL, LONG_PREFILL, STEPS = 256, 2000, 24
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
QUOTING = [
    f"{request}\n\n{' '.join(topics[page].split()[10:170])}"
    for request, page in [
        ("Summarise this text.", "assignment"),
        ("Extract the sentences that mention exceptions.", "try"),
        ("Answer from the text: what does the statement do?", "while"),
    ]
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


def timed(engine, prompt, count, speculate=False):
    """Seconds to the first token, and seconds for each later one."""
    start = time.perf_counter()
    times = [time.perf_counter() for _ in engine.stream(prompt, count, speculate)]
    return times[0] - start, (times[-1] - times[0]) / max(count - 1, 1)


def ids(*shape):
    return np.random.default_rng(0).integers(100, 40000, shape).tolist()


def steps(engine, prefill=PREFILL):
    return timed(engine, ids(prefill), STEPS + 1)


def eight(engine):
    start = time.perf_counter()
    engine.batch(ids(8, 64), 32)
    return [time.perf_counter() - start]


def answering(engine, prompts, counts, speculate):
    """A token's mean time over the answers."""
    times = [timed(engine, *pair, speculate)[1] for pair in zip(prompts, counts, strict=True)]
    return [statistics.fmean(times, counts)]


def chats(ours, texts):
    """The prompts' ids, and their answers' lengths: to the stop token, or 96 tokens."""
    prompts = [ours.model.encode([{"role": "user", "content": text}]) for text in texts]
    answers = ours.model.generate(prompts, max_new_tokens=96, speculate=False)
    if answers != [ours.model.generate([prompt], max_new_tokens=96)[0] for prompt in prompts]:
        raise AssertionError("Speculation changed the tokens.")
    return prompts, list(map(len, answers))


class Apart:
    """An engine in a process of its own. In a shared one, the first to load runs a tenth slower."""

    engine = None

    def __init__(self, kind, folder, **options):
        self.pool = ProcessPoolExecutor(
            1, initializer=partial(Apart._load, kind, folder, **options)
        )

    def __call__(self, work, *arguments):
        time.sleep(0.1)  # for the other engine's threads to stop spinning
        return self.pool.submit(Apart._do, work, *arguments).result()

    @staticmethod
    def _load(kind, folder, **options):
        Apart.engine = kind(folder, **options)

    @staticmethod
    def _do(work, *arguments):
        return work(Apart.engine, *arguments)


def in_turns(*jobs, rounds):
    """For each figure that the jobs return, each job's median. A first round warms up."""
    results = [[engine(*work) for engine, *work in jobs] for _ in range(rounds + 1)][1:]
    return np.median(results, axis=0).T.tolist()


def main(job, folder, other):
    ours = Apart(Ours, folder)
    peer = Apart(Ours, other, threads=1) if job == "one-rank" else Apart(Peer, other)
    engines = [ours, peer] + [Apart(Ours, folder, batch_invariant=False)] * ("inexact" in job)
    # A small model's steps are quick, and vary more.
    prefill, decode = in_turns(
        *((engine, steps) for engine in engines), rounds=7 if "chats" in job else 5
    )
    results = {"prefill": prefill[:2], "decode": decode[:2]}
    if "inexact" in job:
        results["inexact"] = [decode[2], decode[1]]
    if "eight" in job:
        (results["eight"],) = in_turns(
            (ours, eight), (peer, eight), rounds=3 if "chats" in job else 1
        )
    if "chats" in job:
        long = ((engine, steps, LONG_PREFILL) for engine in (ours, peer))
        results["long prefill"], results["long decode"] = in_turns(*long, rounds=1)
        for name, texts, against in (
            ("copying", COPYING, peer),
            ("editing", EDITING, peer),
            ("quoting", QUOTING, peer),
            ("fresh", FRESH, ours),
        ):
            work = answering, *ours(chats, texts)
            (results[name],) = in_turns((ours, *work, True), (against, *work, False), rounds=2)
    return results


if __name__ == "__main__":
    print(json.dumps(main(*sys.argv[1:])))
