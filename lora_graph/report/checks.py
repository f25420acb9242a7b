"""What `lora-graph verify` found, as text."""

import json
from pathlib import Path
from typing import TYPE_CHECKING

from lora_graph.report.text import LABEL_WIDTH, count, figures, table

if TYPE_CHECKING:
    from lora_graph.verify.answers import Answers, Choice
    from lora_graph.verify.replay import Replay


def describe_replay(replay: "Replay", bundle: Path) -> str:
    ranks = f"rank{'s' * (len(replay.ranks) > 1)} {', '.join(map(str, replay.ranks))}"
    rows = [("checksums", [f"every file and weight agrees, on {ranks}"])]
    if replay.probes:
        error = f"rms error {replay.error:.1e} (limit {replay.limit:.1e})"
        rows.append(("replayed", [f"{count(replay.probes, 'stored probe')}, {error}"]))
    if replay.verdict:
        rows.append(("at export" if replay.stored else "compared", figures(replay.verdict)))
    rows.append(("notes", [*replay.notes, *(replay.verdict.notes if replay.verdict else [])]))
    outcome = "verified" if replay.probes or not replay.stored else "checksums only"
    return f"{bundle}: {outcome}\n{table(rows)}"


def describe_answers(answers: list["Answers"]) -> list[str]:
    """A paragraph for each prompt."""
    return [_paragraph(number, found) for number, found in enumerate(answers, 1)]


def _paragraph(number: int, found: "Answers") -> str:
    prompt = found.prompt if isinstance(found.prompt, str) else found.prompt[-1].get("content")
    texts = {"base": found.base, "adapted": found.adapted, "bundle": found.bundle}
    lines = [f"Prompt {number}: {_quoted(prompt)}"]
    lines += [f"  {who:<{LABEL_WIDTH}}{_quoted(t)}" for who, t in texts.items() if t is not None]
    if difference := found.difference:
        lines.append(
            f"  The first token that differs is number {difference.index + 1}: the adapted model "
            f"chose {_choice(difference.adapted)}, and the bundle {_choice(difference.bundle)}."
        )
    else:
        lines.append("  No token differs between the adapted model and the bundle.")
    return "\n".join(lines)


def _choice(choice: "Choice") -> str:
    return f"{_quoted(choice.text)} (id {choice.id}, probability {choice.probability:.3f})"


def _quoted(text: object) -> str:
    """On one line, with no control character left for the terminal to act on."""
    return json.dumps(text, ensure_ascii=False)
