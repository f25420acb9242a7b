"""Soak the server with mixed requests from many clients: python benchmarks/soak.py BUNDLE

It fails on any error, on greedy text that differs from a solo run's, and on memory that grows.
"""

import argparse
import itertools
import random
import re
import shutil
import statistics
import subprocess
import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import openai
import psutil

from lora_graph.manifest import Manifest

TOPICS = ["rivers", "bread", "chess", "the moon", "sorting a list", "bees", "trains", "sleep"]
PREAMBLES = ["", "Answer briefly. ", "You are a patient teacher who loves examples. " * 6]
GROWTH_LIMIT = 1.05  # the last quarter's memory, against the second quarter's


@dataclass(frozen=True)
class Question:
    model: str
    text: str
    chat: bool
    tokens: int


def ask(client: openai.OpenAI, question: Question, manner: str, seed: int = 0) -> str:
    options: dict = {
        "model": question.model,
        "max_tokens": question.tokens,
        "temperature": 0.8 if manner == "sampled" else 0,
        "top_p": 0.9,
        "seed": seed,
        "stream": manner in ("streamed", "abandoned"),
    }
    if question.chat:
        messages: list = [{"role": "user", "content": question.text}]
        reply = client.chat.completions.create(messages=messages, **options)
    else:
        reply = client.completions.create(prompt=question.text, **options)
    if not options["stream"]:
        return reply.choices[0].message.content if question.chat else reply.choices[0].text
    with reply:
        chunks = itertools.islice(reply, 2 if manner == "abandoned" else None)
        choices = [chunk.choices[0] for chunk in chunks]
    return "".join(choice.delta.content if question.chat else choice.text for choice in choices)


def soak(client: openai.OpenAI, server: psutil.Process, args: argparse.Namespace) -> bool:
    draw, processes = random.Random(0), [server, *server.children(recursive=True)]
    models = [model.id for model in client.models.list()]
    questions = [
        Question(
            draw.choice(models), f"{preamble}Tell me about {topic}.", chat, draw.randint(1, 24)
        )
        for preamble, topic, chat in itertools.product(PREAMBLES, TOPICS, (False, True))
    ]
    solo = {question: ask(client, question, "whole") for question in questions}
    manners = draw.choices(
        ["whole", "streamed", "sampled", "abandoned"], [8, 8, 3, 1], k=args.requests
    )
    plan = [(draw.choice(questions), manner, seed) for seed, manner in enumerate(manners)]
    memory: list[float] = []

    def outcome(question: Question, manner: str, seed: int) -> str:
        try:
            text = ask(client, question, manner, seed)
        except openai.OpenAIError as error:
            print(error, file=sys.stderr)
            return "error"
        memory.append(sum(process.memory_info().rss for process in processes) / 2**20)
        return "differs" if manner in ("whole", "streamed") and text != solo[question] else "ok"

    start = time.perf_counter()
    with ThreadPoolExecutor(args.clients) as pool:
        outcomes = list(pool.map(lambda step: outcome(*step), plan))
    size = len(memory) // 4
    quarters = [statistics.median(memory[part * size :][:size]) for part in range(4)]
    print(f"{args.requests} requests, {args.clients} clients, {time.perf_counter() - start:.0f} s")
    print(f"errors: {outcomes.count('error')}; unlike the solo run: {outcomes.count('differs')}")
    print("memory by quarter, MiB:", *(f"{quarter:.0f}" for quarter in quarters))
    return set(outcomes) == {"ok"} and quarters[3] <= GROWTH_LIMIT * quarters[1]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path, help="with a tokenizer and a chat template")
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--transport", choices=["local", "mpi"], default="local")
    args, serve_flags = parser.parse_known_args()
    warnings.filterwarnings("ignore", "deprecated")  # as the openai package marks /v1/completions

    command = [sys.executable, "-m", "lora_graph", "serve", str(args.bundle), "--port", "0"]
    command += ["--transport", args.transport, *serve_flags]
    if args.transport == "mpi":
        mpiexec = shutil.which("mpiexec", path=Path(sys.executable).parent) or "mpiexec"
        command = [mpiexec, "-n", str(Manifest.read(args.bundle).ranks), *command]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        assert server.stderr
        try:
            for line in server.stderr:
                if url := re.search(r"http://\S+/v1", line):
                    client = openai.OpenAI(base_url=url[0], api_key="none", max_retries=0)
                    return 0 if soak(client, psutil.Process(server.pid), args) else 1
                sys.stderr.write(line)
            return 1
        finally:
            server.terminate()
            sys.stderr.write(server.stderr.read())


if __name__ == "__main__":
    sys.exit(main())
