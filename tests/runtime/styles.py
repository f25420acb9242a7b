"""Chat templates in the styles that models use, and a byte tokenizer that has their tokens."""

import shutil

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from lora_graph.manifest import Manifest
from lora_graph.runtime import Options

SPECIAL = ["<|open|>", "<|shut|>", "<|lane|>", "<|body|>", "<|ring|>", "<|rest|>", "[CALLS]"]
ADDED = ["<muse>", "</muse>", "<call>", "</call>"]
MERGES = [("a", "n"), ("an", "d"), ("Ġ", "and"), ('"', ":"), ("{", '"'), ("Ġ", "æ")]
VOCABULARY = 256 + len(MERGES) + len(SPECIAL) + len(ADDED)


def _turns(answer, prompt="", content="m.content"):
    return (
        "{% if tools %}<|open|>tools\n{{ tools | tojson }}<|shut|>{% endif %}"
        "{% for m in messages %}<|open|>{{ m.role }}{{ m.name or '' }}{{ '\\n' }}"
        "{% if m.role == 'assistant' %}" + answer + "{% else %}{{ " + content + " }}{% endif %}"
        "<|shut|>{% endfor %}"
        "{% if add_generation_prompt %}<|open|>assistant{{ '\\n' }}" + prompt + "{% endif %}"
    )


_MUSING = "{% if loop.last %}<muse>\n{{ m.reasoning_content }}\n</muse>\n\n{% endif %}"
_EACH = "{% for call in m.tool_calls %}{% set f = call.function %}"
_WRAPPED = _turns(
    _MUSING + "{{ m.content }}" + _EACH + "{{ '\\n' if m.content or not loop.first }}<call>\n"
    '{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}\n</call>{% endfor %}',
    "{% if quiet %}<muse>\n\n</muse>\n\n{% endif %}",
)
_TAGGED = _turns(
    _MUSING + "{{ m.content }}" + _EACH + "{{ '\\n' if m.content or not loop.first }}<call>\n"
    "<use={{ f.name }}>\n{% for key, x in f.arguments | items %}<given={{ key }}>\n"
    "{{ x | tojson if x is iterable and x is not string else x }}\n</given>\n{% endfor %}"
    "</use>\n</call>{% endfor %}",
    "<muse>\n",
)
PLAIN = _turns("{{ m.content }}")
PARTS = _turns("{{ m.content[0].text }}", content="m.content | map(attribute='text') | join")
STYLES = {
    "wrapped": _WRAPPED,
    "tagged": _TAGGED,
    # The same, with markers that are no tokens.
    "wrapped in text": _WRAPPED.replace("muse>", "mull>").replace("call>", "do>"),
    "tagged in text": _TAGGED.replace("muse>", "mull>").replace("call>", "do>"),
    "bare": _turns(
        "{% if m.tool_calls | length > 1 %}{{ raise_exception('One at a time') }}{% endif %}"
        + _EACH
        + '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}'
        "{% else %}{{ m.content + '' }}{% endfor %}"
    ),
    "listed": _turns(
        "{{ m.content }}" + _EACH + "{{ '[CALLS][' if loop.first else ', ' }}"
        "{% if call.id | length != 9 %}{{ raise_exception('Nine letters') }}{% endif %}"
        '{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}, "id": "{{ call.id }}"}'
        "{{ ']' if loop.last }}{% endfor %}"
    ),
    "as text": _turns(
        "{{ m.content }}" + _EACH + "<call>{{ f.name }}\n```\n{{ f.arguments + '\\n' }}```</call>"
        "{% endfor %}"
    ),
    "lanes": (
        "{% for m in messages %}<|open|>{{ m.role }}{% if m.role != 'assistant' %}"
        "<|body|>{{ m.content }}<|rest|>{% else %}{% if m.thinking %}"
        "<|lane|>aside<|body|>{{ m.thinking }}<|rest|><|open|>assistant{% endif %}"
        "{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}"
        "{{ ' for=tool.' + f.name }}<|lane|>work json<|body|>{{ f.arguments | tojson }}<|ring|>"
        "{% else %}<|lane|>reply<|body|>{{ m.content }}<|shut|>{% endif %}{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<|open|>assistant{% endif %}"
    ),
}


def tokenizer(template=_WRAPPED, **settings):
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, MERGES)]
    backend = Tokenizer(models.BPE({piece: at for at, piece in enumerate(pieces)}, MERGES))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(SPECIAL)
    backend.add_tokens(ADDED)
    return transformers.TokenizersBackend(
        tokenizer_object=backend, chat_template=template, eos_token="<|shut|>", **settings
    )


def restyled(bundle, out, template):
    """The bundle with another template, of which it has learnt nothing, as in format 1."""
    manifest = Manifest.read(shutil.copytree(bundle, out))
    manifest.text.chat_template, manifest.text.chat_format = template, None
    manifest.write(out)
    return out


def scripted(model, prompt, answer, **options):
    """The pieces of a stream in which the model says `answer`, as far as it is allowed to."""
    tokens = model.tokenizer.encode(answer + "<|shut|>") if isinstance(answer, str) else answer
    request = model.request(prompt, Options.checked(**{"max_new_tokens": len(tokens)} | options))

    def say(so_far, scores, ids):
        scores[tokens[len(so_far) - request.prompt_length :][:1]] += 1e4

    request.processors.insert(0, say)
    model.engine.add(request)
    pieces = []
    while not request.finish_reason:
        model.advance()
        pieces += [request.take_news()] if request.has_news else []
    assert request.error is None
    return pieces


def whole(pieces):
    completion = type(pieces[0])()
    for piece in pieces:
        completion.extend(piece)
    return completion
