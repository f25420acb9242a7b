"""The benchmark's parts. Each takes a model's `Exports` and a precision, and yields rows."""

import json
import random
import statistics
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from exports import KEPT
from processes import HERE, Worker, measure
from report import Row

PREFILL, DECODE, EIGHT = "Prefill, 256 tokens", "Decode step", "Eight requests at once"
LONG_PREFILL, LONG_DECODE = "Prefill, 4,000 tokens", "Decode step after 4,000 tokens"
LOAD = "Load, to the first token"
EXPORT, VERIFIED = "Export, unverified", "Export, verified"

# How many times the faster peer's speed we aim for.
TARGETS = {
    ("1B", "int8"): {PREFILL: 1.5, DECODE: 1.15, EIGHT: 1.25, EXPORT: 5, VERIFIED: 1.5},
    ("1B", "int4"): {PREFILL: 0.95, DECODE: 1.7, EIGHT: 1.15, EXPORT: 5, VERIFIED: 1.5},
    ("135M", "int8"): {PREFILL: 1, DECODE: 1.5, EIGHT: 1, LONG_PREFILL: 0.7, LONG_DECODE: 1},
    ("135M", "int4"): {DECODE: 1.25},
}
KL_TARGETS = {"int8": 1, "int4": 1 / 0.6}
FRESH = ["Write a short story about a lighthouse.", "Why is the sky blue?"]
STEPS = 24


def _prompts(seed, count, length):
    """New ones in each round, so that no engine's prefix cache helps it."""
    draw = random.Random(f"{seed} {length}")
    return [draw.choices(range(100, 40000), k=length) for _ in range(count)]


def _steps(worker, seed, length=256):
    first, total = worker("generate", _prompts(seed, 1, length), STEPS + 1)
    return first, (total - first) / STEPS


def _eight(worker, seed, **options):
    return worker("generate", _prompts(seed, 8, 64), 32, **options)[1:]


def _medians(rounds):
    """For each figure, each side's median. A round holds each side's figures."""
    sides = {side: zip(*(x[side] for x in rounds), strict=True) for side in rounds[0]}
    medians = [map(statistics.median, figures) for figures in sides.values()]
    return [dict(zip(sides, figure, strict=True)) for figure in zip(*medians, strict=True)]


def _turns(jobs, rounds):
    return [{side: job(seed) for side, job in jobs.items()} for seed in range(rounds)]


def _in_turns(jobs, rounds):
    return _medians(_turns(jobs, rounds))


def _each(workers, job, **options):
    return {side: partial(job, worker, **options) for side, worker in workers.items()}


def _row(model, precision, work, figures, **fields):
    target = TARGETS.get((model.name, precision), {}).get(work)
    return Row(work, model.name, precision, figures, **{"target": target} | fields)


def _openings(model, precision):
    """The workers, warmed up, and the seconds that each took to load and give a first token.

    They come three times, since where its memory lies makes one process up to a fifth slower.
    """
    opens = {peer: partial(model.peer_worker, peer, precision) for peer in model.peers}
    opens |= {side: partial(Worker, side, model.ours(precision)) for side in ("ours", "bare")}
    for _ in range(3):
        workers, loading = {}, {}
        with ExitStack() as stack:
            for side, start in opens.items():
                workers[side] = worker = stack.enter_context(start())
                loading[side] = [worker.load_seconds + worker("generate", _prompts(0, 1, 8), 1)[1]]
                worker("generate", _prompts("warm", 1, 256), 3)
            del loading["bare"]
            yield workers, loading


def steps(model, precision):
    single, eight, loads = [], [], []
    for workers, loading in _openings(model, precision):
        loads.append(loading)
        single += _turns(_each(workers, _steps), 5 if model.name == "135M" else 2)
        for worker in workers.values():
            worker("generate", _prompts("warm", 8, 8), 2)
        eight += _turns(_each(workers, _eight), 1)
    figures = *_medians(single), *_medians(eight), *_medians(loads)
    yield from map(partial(_row, model, precision), (PREFILL, DECODE, EIGHT, LOAD), figures)


def long(model, precision):
    rounds = []
    for workers, _ in _openings(model, precision):
        rounds += _turns(_each(workers, _steps, length=4000), 1)
    yield from map(partial(_row, model, precision), (LONG_PREFILL, LONG_DECODE), _medians(rounds))


def kept(model, precision):
    row = partial(_row, model, precision)
    with (
        Worker("ours", model.ours(precision)) as plain,
        Worker("ours", model.with_kept(precision)) as keeping,
    ):
        for worker, adapters in (plain, [None] * 8), (keeping, KEPT):
            worker("generate", _prompts("warm", 8, 8), 2, adapters=adapters)
        jobs = {
            "ours": partial(_eight, keeping, adapters=KEPT),
            "own": partial(_eight, plain, adapters=[None] * 8),
        }
        title = "Eight requests on eight kept adapters, against eight on none"
        yield row(title, *_in_turns(jobs, 2), target=1 / 1.5)
        _, decode = _in_turns(_each({"ours": keeping, "own": plain}, _steps, length=16), 3)
        yield row("Decode step with kept adapters unused, against none kept", decode, target=0.95)


def mpi(model, precision):
    launch = Path(sys.executable).with_name("mpiexec"), "-n", 2, sys.executable
    with (
        Worker("ours", model.ours(precision, ranks=2), launch, transport="mpi") as ranks,
        Worker("ours", model.ours(precision)) as one,
    ):
        jobs = _each({"ours": ranks, "own": one}, _steps)
        _in_turns(jobs, 1)
        for work, figures in zip((PREFILL, DECODE), _in_turns(jobs, 3), strict=True):
            title = f"{work} on two MPI ranks, against one rank"
            yield _row(model, precision, title, figures, target=0.9)


def fresh(model, precision):
    def answer(worker, speculate, _):
        chats = ([[{"role": "user", "content": text}]] for text in FRESH)
        times = [worker("generate", chat, 64, speculate=speculate) for chat in chats]
        return [statistics.fmean(total - first for first, total in times) / 63]

    with Worker("ours", model.ours(precision)) as worker:
        jobs = {"ours": partial(answer, worker, True), "own": partial(answer, worker, False)}
        title = "Decode step on fresh text with speculation, against without"
        yield _row(model, precision, title, *_in_turns(jobs, 7), target=0.95)


def export(model, precision):
    """The peers neither verify nor refit, so each of ours is set beside their one export."""
    bundles = {
        EXPORT: partial(model.ours, precision),
        VERIFIED: partial(model.ours, precision, verify=True),
        "Refit, unverified": partial(model.refitted, precision),
    }
    rounds = []
    for _ in range(3):
        model.discard_ours()
        theirs = {peer: model.peer_export(peer, precision) for peer in model.peers}
        rounds.append(theirs | {work: model.costs[make()] for work, make in bundles.items()})
    medians = _medians(rounds)
    for work in bundles:
        seconds, memory = ({"ours": x[work], **{p: x[p] for p in model.peers}} for x in medians)
        yield _row(model, precision, work, seconds, memory=memory)


def scale(model, precision):
    """How an export's time and memory grow with the weights and with the ranks."""
    for ranks in (4, 16):
        bundle = model.ours(precision, ranks)
        seconds, memory = ({"ours": cost} for cost in model.costs[bundle])
        yield _row(model, precision, f"{EXPORT}, {ranks} ranks", seconds, memory=memory)


def quality(model, precision):
    prompts, script = model.folder / "prompts.json", (sys.executable, HERE / "quality.py")
    if not prompts.exists():
        measure(*script, "prompts", model.base, prompts)
    scores = {}
    for side in ("ours", *model.peers):
        logits = model.folder / f"score-{side}-{precision}.npy"
        if side == "ours" or not logits.with_suffix(".json").exists():
            with model.scorer(side, precision) as worker:
                worker("logits", json.loads(prompts.read_text()), str(logits))
            measure(*script, "score", prompts, logits)
            logits.unlink()
        scores[side] = json.loads(logits.with_suffix(".json").read_text())
    kl, top1 = ({side: score[i] for side, score in scores.items()} for i in (0, 1))
    yield _row(model, precision, "KL", kl, target=KL_TARGETS[precision], top1=top1)


BOTH = ["int8", "int4"]

# Each part's models and precisions.
PARTS = {
    export: (["1B"], BOTH),
    steps: (["135M", "1B"], BOTH),
    long: (["135M"], ["int8"]),
    kept: (["1B"], ["int8"]),
    mpi: (["1B"], ["int8"]),
    fresh: (["135M"], BOTH),
    quality: (["135M", "360M"], BOTH),
    scale: (["1B", "8B"], ["int4"]),
}
