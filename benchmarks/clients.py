"""Runs LangChain, instructor and lm-evaluation-harness, with their defaults, against our server.

They pin versions of their own, so they get an environment of their own:

    python -m venv build/clients
    build/clients/bin/pip install langchain-openai instructor 'lm-eval[api]'
    build/clients/bin/python benchmarks/clients.py BUNDLE --python .venv/bin/python

BUNDLE is an instruction-tuned model whose template takes tools. The server listens on loopback, and
nothing else is called.
"""

import argparse
import os
import sys
import time
from pathlib import Path
from typing import Literal

os.environ |= {
    "LANGSMITH_TRACING": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_DATASETS_OFFLINE": "1",
    "DO_NOT_TRACK": "1",
    "OPENAI_API_KEY": "none",
    "NO_PROXY": "127.0.0.1",
}

import datasets
import instructor
import lm_eval
import openai
from langchain_core.messages import HumanMessage, ToolMessage
from langchain_openai import ChatOpenAI, OpenAIEmbeddings
from lm_eval.tasks import TaskManager
from pydantic import BaseModel
from serving import serving

MODEL = "model"
QUESTION = "Ada lives in Paris. In which city does Ada live?"
CAPITALS = {"France": "Paris", "Italy": "Rome", "Japan": "Tokyo", "Germany": "Berlin"}


class Home(BaseModel):
    """Where somebody lives."""

    city: Literal["Paris", "Rome", "Tokyo"]


def langchain_checks(url, **settings):
    chat = ChatOpenAI(base_url=f"{url}/v1", model=MODEL, **settings)
    brief = chat.bind(max_tokens=12)

    def tool_round():
        asked = chat.bind_tools([Home], tool_choice="Home").invoke(QUESTION)
        [call] = asked.tool_calls
        result = ToolMessage("Noted.", tool_call_id=call["id"])
        answer = chat.bind_tools([Home]).invoke(
            [HumanMessage(QUESTION), asked, result], max_tokens=12
        )
        return Home(**call["args"]), answer.text or answer.tool_calls

    def streamed_call():
        first, *others = chat.bind_tools([Home], tool_choice="Home").stream(QUESTION)
        return Home(**sum(others, first).tool_calls[0]["args"])

    def structured(**method):
        return lambda: chat.with_structured_output(Home, **method).invoke(QUESTION)

    return {
        "`invoke`": lambda: brief.invoke(QUESTION).text,
        "`stream`": lambda: "".join(chunk.text for chunk in brief.stream(QUESTION)),
        "`with_structured_output`": structured(),
        "The same, by a function call": structured(method="function_calling"),
        "`bind_tools`, and the tool's result": tool_round,
        "`bind_tools`, streamed": streamed_call,
    }


def instructor_checks(url):
    def extract(**mode):
        client = instructor.from_openai(openai.OpenAI(base_url=f"{url}/v1"), **mode)
        messages = [{"role": "user", "content": QUESTION}]
        return client.chat.completions.create(model=MODEL, messages=messages, response_model=Home)

    return {
        "`create`": extract,
        "The same, with a JSON schema": lambda: extract(mode=instructor.Mode.JSON_SCHEMA),
    }


def harness_checks(url):
    cities = list(CAPITALS.values())
    rows = [{"country": country, "city": city} for country, city in CAPITALS.items()]

    def evaluate(metric, **config):
        task = {
            "task": "capitals",
            "custom_dataset": lambda **_: {"test": datasets.Dataset.from_list(rows)},
            "test_split": "test",
            "doc_to_text": "The capital of {{country}} is",
            "doc_to_target": "{{city}}",
            "metric_list": [{"metric": metric}],
        }
        results = lm_eval.simple_evaluate(
            "local-completions",
            {"base_url": f"{url}/v1/completions", "model": MODEL},
            tasks=[task | config],
            task_manager=TaskManager(include_defaults=False),
        )
        return {metric: float(results["results"]["capitals"][f"{metric},none"])}

    choosing = {"doc_to_choice": cities, "doc_to_target": lambda row: cities.index(row["city"])}
    writing = {"generation_kwargs": {"until": [".", ","]}, "doc_to_target": " {{city}}"}
    return {
        "Multiple choice": lambda: evaluate("acc", output_type="multiple_choice", **choosing),
        "Generation": lambda: evaluate("exact_match", output_type="generate_until", **writing),
        "Perplexity": lambda: evaluate(
            "bits_per_byte",
            output_type="loglikelihood_rolling",
            doc_to_text="",
            doc_to_target="The capital of {{country}} is {{city}}.",
        ),
    }


def embedding_checks(url):
    # By default LangChain sends the ids of OpenAI's own tokenizer, which no other model can read.
    model = OpenAIEmbeddings(base_url=f"{url}/v1", model=MODEL, check_embedding_ctx_length=False)
    return {"`embed_documents`": lambda: list(map(len, model.embed_documents(list(CAPITALS))))}


def run(client, checks):
    passed = True
    for name, check in checks.items():
        start = time.perf_counter()
        try:
            result = check()
        except Exception as error:
            result, passed = f"FAILED: {error!r}", False
        passed &= bool(result)
        print(
            f"| {client} | {name} | {time.perf_counter() - start:.1f} s | {result!r} |", flush=True
        )
    return passed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--embedder", type=Path, help="a bundle that embeds text")
    parser.add_argument("--python", default=sys.executable, help="one that has lora-graph")
    args, flags = parser.parse_known_args()
    flags += ["--model-name", MODEL]
    print("| Client | Call | Time | Result |\n|---|---|---|---|")
    with serving(args.bundle, *flags, python=args.python) as (url, _):
        passed = [
            run("LangChain", langchain_checks(url)),
            run("LangChain, /v1/responses", langchain_checks(url, use_responses_api=True)),
            run("instructor", instructor_checks(url)),
            run("lm-evaluation-harness", harness_checks(url)),
        ]
    if args.embedder:
        with serving(args.embedder, *flags, python=args.python) as (url, _):
            passed.append(run("LangChain", embedding_checks(url)))
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
