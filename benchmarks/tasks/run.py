"""A fine-tune on its own task, beside both peers: python benchmarks/tasks/run.py

It trains an adapter for each task, and exports it with each engine in int8; both are kept in the
work folder. The engines then take turns at each unseen prompt, from its ids to its answer's last
token. The peers write as many tokens as our answer has.
"""

import argparse
import json
import sys
from contextlib import ExitStack
from pathlib import Path

from data import EXAMPLES, MODEL, TASKS, chats
from huggingface_hub import snapshot_download

sys.path.append(str(Path(__file__).parents[1] / "speed"))

import peers
from processes import Worker, measure
from report import Row, record, write_page

from lora_graph.runtime import load


def prepare(task: str, work: Path) -> Path:
    folder, base = work / "tasks" / task, snapshot_download(MODEL, ignore_patterns=["*onnx*"])
    adapter = folder / "adapter"
    if not adapter.exists():
        measure(sys.executable, Path(__file__).with_name("train.py"), task, adapter)
    lines = [json.dumps({"messages": chat}) for chat in chats(task, EXAMPLES, test=False)]
    (folder / "examples.jsonl").write_text("\n".join(lines))
    if not (folder / "ours").exists():
        options = "--ranks", 1, "--precision", "int8", "--out", folder / "ours"
        measure(sys.executable, "-m", "lora_graph.export", "--adapter", adapter, *options)
    for peer in peers.PEERS:
        if not (folder / peer).exists():
            peers.export(peer, work, base, adapter, "int8", folder / peer)
    return folder


def race(task: str, folder: Path, work: Path, count: int) -> None:
    tests, ours = chats(task, count, test=True), folder / "ours"
    with load(ours, draft_examples=folder / "examples.jsonl") as model:
        prompts, steps = (
            [model.tokenizer.encode_chat(chat[:-1]) for chat in tests],
            model.runner.steps,
        )
        answers = [model.complete([prompt], max_new_tokens=128)[0] for prompt in prompts]
        steps = model.runner.steps - steps
    right = sum(x.text == chat[-1]["content"] for x, chat in zip(answers, tests, strict=True))
    tokens = sum(len(answer.tokens) for answer in answers)
    print(f"\n{task}: {right} of {count} answers exactly right; {tokens} tokens in {steps} steps")
    with ExitStack() as stack:
        plain = stack.enter_context(Worker("ours", ours))
        drafting = Worker("ours", ours, draft_examples=str(folder / "examples.jsonl"))
        looking_up = peers.worker("openvino", work, folder / "openvino", prompt_lookup=True)
        sides = {
            "lora-graph, --draft-examples": (stack.enter_context(drafting), {"speculate": True}),
            "lora-graph": (plain, {"speculate": True}),
            "lora-graph, --no-speculate": (plain, {}),
            "OpenVINO GenAI, prompt lookup": (
                stack.enter_context(looking_up),
                {"num_assistant_tokens": 5, "max_ngram_size": 3},
            ),
        }
        for peer, name in peers.PEERS.items():
            sides[name] = stack.enter_context(peers.worker(peer, work, folder / peer)), {}
        seconds = dict.fromkeys(sides, 0.0)
        for index in [0, *range(count)]:  # The first turn warms each engine up.
            for name, (worker, options) in sides.items():
                spent = worker("generate", [prompts[index]], len(answers[index].tokens), **options)
                seconds[name] = spent[1] + seconds[name] * (index > 0)
    best = min(spent for name, spent in seconds.items() if not name.startswith("lora-graph"))
    for name, spent in seconds.items():
        print(f"| {name} | {1000 * spent / count:.0f} ms | {best / spent:.2f}× |")
    figures = {
        peer: min(x for side, x in seconds.items() if side.startswith(name))
        for peer, name in peers.PEERS.items()
    }
    figures["ours"] = seconds["lora-graph, --draft-examples"]
    each = {side: spent / count for side, spent in figures.items()}
    record(Row(f"A fine-tune's answer, {task}", "135M", "int8", each, target=2.5))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=Path("build/benchmark"))
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--prompts", type=int, default=16)
    arguments = parser.parse_args()
    for name in arguments.tasks:
        prepared = prepare(name, arguments.work.resolve())
        if arguments.prompts:
            race(name, prepared, arguments.work.resolve(), arguments.prompts)
            write_page()
