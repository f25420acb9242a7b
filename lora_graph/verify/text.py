"""Holds the bundle's tokenizer, chat template and stop tokens to transformers'."""

from typing import Any

from lora_graph.errors import InputError, VerificationError
from lora_graph.models.source import Source
from lora_graph.runtime.bundle import Bundle
from lora_graph.runtime.text.messages import adapt
from lora_graph.runtime.text.tokenizer import Tokenizer

TEXTS = [
    "Hello, world. It's 12:45, isn't it ?",
    "  Two spaces,\ta tab\r\nand lines\n\n",
    "Naïve café, 東京, привет 🙂 <b>&amp;</b>",
    "a long text " * 400,  # shows truncation that was left on from training
]
QUESTION = {"role": "user", "content": 'What\'s 2 + 2? Say "four" <in> één word. '}
CHATS = [
    [QUESTION],
    [QUESTION, {"role": "assistant", "content": "Four."}, {"role": "user", "content": "Why?\n"}],
    [{"role": "system", "content": "Be brief."}, QUESTION],
]


def check_text(source: Source, bundle: Bundle) -> list[str]:
    """Returns notes."""
    manifest, theirs = bundle.manifest, source.tokenizer
    if manifest.decoder:
        eos = getattr(theirs, "eos_token_id", None)
        stops = source.stop_tokens if eos is None else [*source.stop_tokens, eos]
        bound = next(spec.bound for spec in manifest.inputs if spec.name == manifest.decoder.ids)
        reachable = {token for token in stops if bound is None or token < bound}
        if missing := sorted(reachable - set(manifest.decoder.stop_tokens)):
            raise VerificationError(f"The bundle would not stop on the stop tokens {missing}.")
    if theirs is None or manifest.text is None:
        return []

    ours = Tokenizer.of(bundle)
    # transformers warns of a text that is longer than the model takes.
    quiet = {"verbose": False} if callable(theirs) else {}
    for text in [*TEXTS, " and ".join(map(str, theirs.special_tokens_map.values()))]:
        _compare(ours.encode(text), theirs.encode(text, **quiet), f"the text {text[:40]!r}")
    if not (theirs.chat_template and hasattr(theirs, "apply_chat_template")):
        return []
    checked = [_check_chat(ours, theirs, chat) for chat in CHATS]
    if manifest.decoder:
        _check_words_arrive(ours)
    return [] if any(checked) else ["The chat template refuses plain chats, and was not checked."]


def _check_chat(ours: Tokenizer, theirs: Any, chat: list[dict[str, str]]) -> bool:
    def expected() -> list[int]:
        return theirs.apply_chat_template(given, add_generation_prompt=True, return_dict=False)

    try:
        given = adapt(chat, ours.chat.format)  # transformers leaves strings or parts to its caller.
        before = expected()
    except Exception:  # A template may refuse a system turn, say, in any way that it likes.
        return False
    subject = f"a chat of the turns {', '.join(turn['role'] for turn in chat)}"
    try:
        ids = ours.encode_chat(chat)
    except InputError as error:
        raise VerificationError(f"The bundle cannot render {subject}: {error}") from error
    if ids != before:  # Templates print the time, which may just have moved on.
        _compare(ids, expected(), subject)
    return True


def _check_words_arrive(ours: Tokenizer) -> None:
    """Equal ids prove nothing where transformers drops a user's words too."""
    for contents in (TEXTS[:2], [[{"type": "text", "text": words}] for words in TEXTS[:2]]):
        try:
            first, second = (ours.render_chat([{"role": "user", "content": x}]) for x in contents)
        except InputError:
            continue  # A caller is told so too.
        if first == second:
            raise VerificationError(
                "The chat template drops a user's words, whether they come as a string or in "
                "parts. Mend the template, or remove it to serve plain prompts."
            )


def _compare(ours: list[int], theirs: list[int], subject: str) -> None:
    if ours != theirs:
        at = first_mismatch(ours, theirs)
        raise VerificationError(
            f"The bundle's ids for {subject} differ from transformers' at token {at}: "
            f"{ours[at : at + 5]} against {theirs[at : at + 5]}."
        )


def first_mismatch(first: list[int], second: list[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((at for at, (a, b) in pairs if a != b), min(len(first), len(second)))
