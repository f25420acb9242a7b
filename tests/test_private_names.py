"""A private name of torch, transformers or PEFT appears only in lora_graph/private."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PRIVATE = ROOT / "lora_graph" / "private"
LIBRARIES = {"torch", "transformers", "peft"}
# Receivers whose underscores mean something else: ATen's op names, and the standard library's.
EXEMPT = {"aten", "os", "sys"}
NAMED_TUPLE = {"_asdict", "_fields", "_make", "_replace"}
REFLECTION = {"getattr", "setattr", "hasattr", "delattr"}


def is_private(name):
    return bool(re.fullmatch(r"_[A-Za-z]\w*", name))


def members(tree):
    """The names that a file's classes define."""
    for owner in ast.walk(tree):
        if isinstance(owner, ast.ClassDef):
            for node in ast.walk(owner):
                match node:
                    case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name):
                        yield name
                    case ast.Name(id=name, ctx=ast.Store()):
                        yield name
                    case ast.Attribute(value=ast.Name(id="self"), attr=name, ctx=ast.Store()):
                        yield name


def reached(node):
    """The private names that one node reaches."""
    names = []
    match node:
        case ast.Import() | ast.ImportFrom():
            for alias in node.names:
                parts = f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split(".")
                names += parts * (parts[0] in LIBRARIES)
        case ast.Attribute(value=receiver, attr=name):
            names = [name] * (ast.unparse(receiver).rpartition(".")[2] not in EXEMPT)
        case ast.Call(func=ast.Name(id=call), args=[_, ast.Constant(value=str(name)), *_]):
            names = [name] * (call in REFLECTION)
        case ast.Constant(value=str(text)) if text.partition(".")[0] in LIBRARIES:
            names = text.split(".")
    return list(filter(is_private, names))


def strays(tree, ours):
    return [(n.lineno, name) for n in ast.walk(tree) for name in reached(n) if name not in ours]


def test_private_names_are_confined():
    files = [
        f
        for top in ("lora_graph", "export", "models", "passes")
        for f in (ROOT / top).rglob("*.py")
    ]
    trees = {file: ast.parse(file.read_bytes()) for file in files if file.parent != PRIVATE}
    ours = NAMED_TUPLE | {name for tree in trees.values() for name in members(tree)}
    found = [
        f"{file.relative_to(ROOT)}:{line} {name}"
        for file, tree in trees.items()
        for line, name in strays(tree, ours)
    ]
    assert not found, "Reach these through lora_graph/private"


@pytest.mark.parametrize(
    "line",
    [
        "import torch._dynamo",
        "from torch.utils import _pytree",
        "from transformers._typing import x",
        "op._schema",
        "self._buffers",
        "getattr(config, '_commit_hash', None)",
        "import_module('torch._dynamo')",
    ],
)
def test_the_scan_sees_each_way_to_reach_one(line):
    assert strays(ast.parse(line), set())
