"""Opens the sources of drafts that `load` is given."""

import json
import operator
import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

from lora_graph.errors import InputError
from lora_graph.manifest import Manifest
from lora_graph.manifest.bundle import TOKENIZER_FILE
from lora_graph.prompt_file import read_answers
from lora_graph.runtime.bundle import Bundle
from lora_graph.runtime.cache.kinds import Footprint, rewinds
from lora_graph.runtime.comm.local import Transport
from lora_graph.runtime.engine.drafters.costs import StepCosts
from lora_graph.runtime.engine.drafters.examples import Examples
from lora_graph.runtime.engine.drafters.model import ModelDrafter
from lora_graph.runtime.engine.engine import Engine
from lora_graph.runtime.engine.runner import Runner
from lora_graph.runtime.execute.ranks import Ranks
from lora_graph.runtime.text.tokenizer import Tokenizer

Location = str | os.PathLike[str]

_MOST_EXAMPLES, _MOST_TOKENS = 1000, 100_000  # More would slow loading, and teach little more.


def add_examples(engine: Engine, tokenizer: Tokenizer, file: Location) -> None:
    """Only the first rank needs the file."""
    link, stops = engine.runner.transport, engine.runner.decoder.stop_tokens
    with link.together():
        examples = list(_read_examples(Path(file), tokenizer, stops)) if link.process == 0 else []
    examples = json.loads(link.announce(json.dumps(examples).encode()))
    engine.drafters.insert(0, Examples(examples, tokenizer).drafter)


def add_draft_model(
    engine: Engine, tokenizer: Tokenizer, folder: Location, open_ranks: Callable[..., Ranks]
) -> None:
    """Only the first rank needs the bundle, and runs all of its ranks."""
    link, runner, token_bytes, seconds = engine.runner.transport, None, 0, 0.0
    with link.together():
        if link.process == 0:
            bundle = Bundle(folder)
            bundle.check()
            _check_model(bundle, engine.runner.manifest, tokenizer)
            ranks = open_ranks(bundle, bundle.manifest, transport=Transport())
            runner, token_bytes = (
                Runner(bundle.manifest, ranks),
                Footprint.of(bundle.manifest).token,
            )
            seconds = StepCosts.measured(runner).of(1)
    footprint = engine.limits.footprint
    footprint = replace(footprint, token=footprint.token + link.share(token_bytes))
    engine.scheduler.limits = replace(engine.limits, footprint=footprint)

    def price() -> float:
        """Each request runs the draft model apart, and all wait for it."""
        costs, rows = engine.scheduler.costs, max(engine.running, 1)
        return (rows * seconds + costs.of(2 * rows) - costs.of(rows)) / costs.of(rows)

    count = engine.runner.manifest.inputs[0].bound or 0
    engine.drafters.append(lambda _: ModelDrafter(runner, link, count, price))


def _check_model(bundle: Bundle, main: Manifest, tokenizer: Tokenizer) -> None:
    manifest, decoder = bundle.manifest, bundle.manifest.decoder
    if not (decoder and decoder.cached and rewinds(manifest.shards[0].states)):
        raise InputError(
            f"{bundle.path} cannot draft: that takes a language model whose only state is a KV "
            "cache. Name another --draft-model."
        )
    if manifest.text and main.text:
        theirs = Tokenizer(manifest.text, bundle.read(TOKENIZER_FILE)).vocabulary()
        ours = tokenizer.vocabulary()
        if sum(ours.get(token) == number for token, number in theirs.items()) < 0.9 * len(theirs):
            raise InputError(
                f"{bundle.path} has other tokens than the model, so its guesses would all be "
                "wrong. Name a --draft-model of the same family."
            )


def _read_examples(
    file: Path, tokenizer: Tokenizer, stops: list[int]
) -> Iterator[tuple[str, list[int]]]:
    """What the user said and the answer's tokens, from answers spread over the file."""
    answers, total = read_answers(file), 0
    for question, answer in answers[:: -(-len(answers) // _MOST_EXAMPLES)]:
        if isinstance(question, str):
            said, before = question, tokenizer.encode(question)
            whole = tokenizer.encode(question + str(answer))
        else:
            said = str([turn.get("content") for turn in question if turn.get("role") != "system"])
            before, whole = map(tokenizer.encode_chat, (question, [*question, answer]))
        shared = takewhile(bool, map(operator.eq, before, whole))
        tokens = whole[sum(shared) :]
        tokens = tokens[: next((at + 1 for at, x in enumerate(tokens) if x in stops), None)]
        yield said, tokens[: _MOST_TOKENS - total]
        if (total := total + len(tokens)) >= _MOST_TOKENS:
            return
