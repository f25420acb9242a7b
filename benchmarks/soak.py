"""Soak the server with mixed requests from many clients: python benchmarks/soak.py BUNDLE

It sends every kind of call that the bundle can answer, and reloads its adapters meanwhile. It fails
on any error, on an answer that differs from a solo run's, and on memory that grows.
"""

import argparse
import itertools
import json
import random
import signal
import statistics
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import openai
import psutil
from serving import serving

from lora_graph.manifest import Manifest

TOPICS = ["rivers", "bread", "chess", "the moon", "sorting a list", "bees", "trains", "sleep"]
PREAMBLES = ["", "Answer briefly. ", "You are a patient teacher who loves examples. " * 6]
GROWTH_LIMIT = 1.05  # the last quarter's memory, against the second quarter's
RELOAD_EVERY = 100  # requests


class Question(NamedTuple):
    model: str
    text: str
    tokens: int

    def options(self, **more: Any) -> dict:
        return {"model": self.model, "max_tokens": self.tokens, "temperature": 0} | more

    def chat(self, **more: Any) -> dict:
        return self.options(messages=[{"role": "user", "content": self.text}], **more)


# A call returns what a solo run must return too, or None. `seed` is new for each request.
Call = Callable[[openai.OpenAI, Question, int], Any]


def completion(client, question, seed):
    return client.completions.create(prompt=question.text, **question.options()).choices[0].text


def chat(client, question, seed):
    return client.chat.completions.create(**question.chat()).choices[0].message.content


def streamed_chat(client, question, seed):
    chunks = client.chat.completions.create(**question.chat(stream=True))
    return "".join(chunk.choices[0].delta.content for chunk in chunks)


def abandoned(client, question, seed):
    with client.chat.completions.create(**question.chat(stream=True, n=2)) as chunks:
        next(chunks)


def sampled(client, question, seed):
    more = {"temperature": 0.8, "top_p": 0.9, "frequency_penalty": 0.5, "seed": seed, "n": 2}
    client.chat.completions.create(**question.chat(prompt_cache_key=str(seed % 50), **more))


def scored(client, question, seed):
    asked = question.options(prompt=question.text, max_tokens=1, echo=True, logprobs=5)
    return client.completions.create(**asked).choices[0].logprobs.token_logprobs[1:]


def schema_of(seed):
    """A new one each time, so that a cache of grammars with no bound would show."""
    fields = {"n": {"const": seed}}
    return {
        "type": "object",
        "properties": fields,
        "required": ["n"],
        "additionalProperties": False,
    }


def structured(client, question, seed):
    shape = {"type": "json_schema", "json_schema": {"name": "n", "schema": schema_of(seed)}}
    reply = client.chat.completions.create(**question.chat(response_format=shape, max_tokens=200))
    return json.loads(reply.choices[0].message.content) == {"n": seed}


def tool_call(client, question, seed):
    tool = {"type": "function", "function": {"name": "note", "parameters": schema_of(seed)}}
    asked = question.chat(tools=[tool], tool_choice="required", parallel_tool_calls=False)
    reply = client.chat.completions.create(**asked | {"max_tokens": 200})
    return [
        json.loads(x.function.arguments) == {"n": seed} for x in reply.choices[0].message.tool_calls
    ]


def response(client, question, seed):
    asked = {"input": question.text, "max_output_tokens": question.tokens, "temperature": 0}
    *_, last = client.responses.create(model=question.model, stream=True, **asked)
    return last.response.output_text


def post(client, path, **body):
    return client.post(str(client.base_url.join(path)), cast_to=object, body=body)


def tokenized(client, question, seed):
    tokens = post(client, "/tokenize", prompt=question.text)["tokens"]
    return post(client, "/detokenize", tokens=tokens)["prompt"]


def embed(client, question, seed):
    texts = [question.text, *TOPICS[: question.tokens]]
    return [x.embedding for x in client.embeddings.create(model=question.model, input=texts).data]


def rerank(client, question, seed):
    reply = post(client, "/v1/rerank", model=question.model, query=question.text, documents=TOPICS)
    return [result["relevance_score"] for result in reply["results"]]


def classify(client, question, seed):
    reply = post(client, "/classify", model=question.model, input=[question.text, *TOPICS])
    return [entry["probs"] for entry in reply["data"]]


def transcribed(client, question, seed):
    command = ["espeak-ng", "--stdout", question.text]
    file = "speech.wav", subprocess.run(command, check=True, capture_output=True).stdout
    return client.audio.transcriptions.create(model=question.model, file=file, language="en").text


def calls_for(manifest: Manifest) -> list[Call]:
    if manifest.task:
        own = {"embed": embed, "rerank": rerank, "classify": classify}[manifest.task.kind]
        return [own, own, own, tokenized]
    if manifest.speech:
        return [transcribed, tokenized]
    if manifest.encoder_decoder:
        return [completion, tokenized]
    tools = [tool_call] if manifest.text.chat_format.reply.calls else []
    others = [abandoned, sampled, scored, structured, response, tokenized, *tools]
    return [completion, chat, streamed_chat] * 2 + others


def alike(ours: Any, solo: Any) -> bool:
    if isinstance(solo, list):
        return np.shape(ours) == np.shape(solo) and np.allclose(ours, solo, atol=1e-3)
    return ours == solo


def soak(client: openai.OpenAI, server: psutil.Process, args: argparse.Namespace) -> bool:
    draw, processes = random.Random(0), [server, *server.children(recursive=True)]
    models, calls = (
        [model.id for model in client.models.list()],
        calls_for(Manifest.read(args.bundle)),
    )
    questions = [
        Question(draw.choice(models), f"{preamble}Tell me about {topic}.", draw.randint(1, 24))
        for preamble, topic in itertools.product(PREAMBLES, TOPICS)
    ]
    plan = [(draw.choice(calls), draw.choice(questions), seed) for seed in range(args.requests)]
    solo = {(call, question): call(client, question, 0) for call, question in {x[:2] for x in plan}}
    memory: list[float] = []

    def outcome(call: Call, question: Question, seed: int) -> str:
        if seed % RELOAD_EVERY == 0:
            server.send_signal(signal.SIGUSR1)
        try:
            answer = call(client, question, seed)
        except (openai.OpenAIError, ValueError) as error:
            print(call.__name__, error, file=sys.stderr)
            return "error"
        memory.append(sum(process.memory_info().rss for process in processes) / 2**20)
        return "ok" if alike(answer, solo[call, question]) else "differs"

    start = time.perf_counter()
    with ThreadPoolExecutor(args.clients) as pool:
        outcomes = list(pool.map(lambda step: outcome(*step), plan))
    size = len(memory) // 4
    quarters = [statistics.median(memory[part * size :][:size]) for part in range(4)]
    print("calls:", *sorted({call.__name__ for call in calls}))
    print(f"{args.requests} requests, {args.clients} clients, {time.perf_counter() - start:.0f} s")
    print(f"errors: {outcomes.count('error')}; unlike the solo run: {outcomes.count('differs')}")
    print("memory by quarter, MiB:", *(f"{quarter:.0f}" for quarter in quarters))
    return set(outcomes) == {"ok"} and quarters[3] <= GROWTH_LIMIT * quarters[1]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "bundle", type=Path, help="any that can be served; a decoder needs a chat template"
    )
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--transport", choices=["local", "mpi"], default="local")
    args, serve_flags = parser.parse_known_args()
    warnings.filterwarnings("ignore", "deprecated")  # as the openai package marks /v1/completions

    # Without equal bits, a near tie could fall another way than in the solo run.
    manifest = Manifest.read(args.bundle)
    flags = ["--batch-invariant"] if manifest.decoder and not manifest.encoder_decoder else []
    with serving(args.bundle, *flags, *serve_flags, mpi=args.transport == "mpi") as (url, pid):
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)
        return 0 if soak(client, psutil.Process(pid), args) else 1


if __name__ == "__main__":
    sys.exit(main())
