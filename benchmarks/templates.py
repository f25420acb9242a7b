"""What is learnt from real chat templates, and whether it holds on the template's own tool calls.

    python benchmarks/templates.py Qwen/Qwen3-0.6B some/folder some/template.jinja

A lone template gets a tokenizer of bytes, with its tags as special tokens.
"""

import argparse
import json
import re
from pathlib import Path

import transformers
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, pre_tokenizers

from lora_graph.export.text import text_settings
from lora_graph.runtime.engine.grammar import Grammars
from lora_graph.runtime.text.controls import Signs, shared_start
from lora_graph.runtime.text.lark import Lark
from lora_graph.runtime.text.messages import adapt
from lora_graph.runtime.text.reply import Reply, ReplyReader
from lora_graph.runtime.text.stream import TextStream
from lora_graph.runtime.text.tokenizer import Tokenizer
from lora_graph.runtime.text.tools import by_name

TAG = r"<[|｜][^<>\s]+[|｜]>|\[/?[A-Z_]{4,}\]|</?(?:think|tool_call|tool_response|arg_\w+)>"
ARGUMENTS = {"city": 'São "Paulo"', "days": 3, "hourly": True}
KINDS = {"city": "string", "days": "integer", "hourly": "boolean"}
FUNCTION = {
    "name": "forecast",
    "description": "The weather.",
    "parameters": {
        "type": "object",
        "properties": {key: {"type": kind, "description": key} for key, kind in KINDS.items()},
        "required": ["city"],
    },
}
TOOLS = [{"type": "function", "function": FUNCTION}]
ASKED = [{"role": "user", "content": "Will it rain?"}]


def open_tokenizer(name):
    if not Path(name).is_file():
        return transformers.AutoTokenizer.from_pretrained(name)
    template, letters = Path(name).read_text("utf-8"), sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Backend(models.BPE({letter: at for at, letter in enumerate(letters)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    backend.add_special_tokens(sorted(set(re.findall(TAG, template))))
    return transformers.TokenizersBackend(
        tokenizer_object=backend, chat_template=template, bos_token="<s>", eos_token="</s>"
    )


def trial(name):
    theirs = open_tokenizer(name)
    ours = Tokenizer(text_settings(theirs), theirs.backend_tokenizer.to_str().encode())
    chat, form = ours.chat, ours.chat.format.reply
    found = {"reasoning": form.reasoning and "".join(form.reasoning[0].split())}
    if not form.calls:
        return found | {"tools": "refused"}
    count, tools = 2 if form.calls.next else 1, by_name(TOOLS)
    function = {"name": "forecast", "arguments": ARGUMENTS}
    calls = [{"id": f"abcdefgh{i}", "type": "function", "function": function} for i in range(count)]
    turn = {"role": "assistant", "content": "", "reasoning_content": "Ask.", "tool_calls": calls}
    results = [{"role": "tool", "tool_call_id": x["id"], "content": "Dry."} for x in calls]
    whole = [*ASKED, turn, *results]
    expected = theirs.apply_chat_template(
        adapt(whole, chat.format), TOOLS, add_generation_prompt=True, return_dict=False
    )

    written = ours.render_chat([*ASKED, turn], TOOLS, add_generation_prompt=False)
    thinking = {"enable_thinking": True} if "Ask." in written else None
    prompt = ours.render_chat(ASKED, TOOLS, thinking)
    texts = [x.partition(ASKED[0]["content"])[2] for x in (prompt, written)]
    start = re.sub("<[^>]*$", "", shared_start(*texts))
    answer = ours.encode(texts[1][len(start) :], add_special_tokens=False)
    state = chat.thinking(start)

    signs, read = Signs(chat.controls, ours.specials.spellings), Reply()
    stream = TextStream(ours, signs=signs, reader=ReplyReader(form, signs, state, tools))
    for token in answer:
        read.add(stream.push(token))
    lark = Lark(chat.controls)
    grammar = lark.grammar(lark.turn(form, state, "", lark.calls(form.calls, tools, True)))
    end = theirs.eos_token_id
    guide = Grammars(ours, chat.controls, [end], len(theirs)).guide(grammar, 0)
    masks = (guide.ceilings(answer[:at]) for at in range(len(answer) + 1))
    return found | {
        "tools": ("tags" if form.calls.tags else "JSON") + (", parallel" * (count > 1)),
        "same ids": ours.encode_chat(whole, TOOLS) == expected,
        "read back": [json.loads(x.arguments) for x in read.tool_calls] == [ARGUMENTS] * count
        and read.reasoning == "Ask." * bool(thinking),
        "grammar allows it": any(mask is not None and mask[end] > 0 for mask in masks),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", help="hub ids, folders or template files")
    for name in parser.parse_args().names:
        try:
            print(Path(name).name, trial(name))
        except Exception as error:
            print(Path(name).name, f"failed: {error!r:.200}")
