"""Starting the product's processes in tests, and references for what they should say."""

import os
import re
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import torch

MPIEXEC = str(Path(sys.executable).with_name("mpiexec"))

# The command line as on a serving host, which has none of the compiler's libraries.
LIGHT_CLI = [
    sys.executable,
    "-c",
    "import sys; heavy = 'torch transformers peft onnx onnx_ir onnxscript huggingface_hub';"
    "sys.modules.update(dict.fromkeys(heavy.split()));"
    "from lora_graph.cli import main; sys.exit(main())",
]


def greedy(module, prompt, count):
    """Greedy tokens from the eager model, with no cache."""
    tokens = list(prompt)
    with torch.no_grad():
        for _ in range(count):
            output = module(torch.tensor([tokens]))
            tokens.append(int(getattr(output, "logits", output)[0, -1].argmax()))
    return tokens[len(prompt) :]


@contextmanager
def started(*command, env=None, **options):
    process = subprocess.Popen(
        list(map(str, command)),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | (env or {}),
        **options,
    )
    with process:
        try:
            yield process
        finally:
            if process.poll() is None:
                for child in psutil.Process(process.pid).children(recursive=True):
                    with suppress(psutil.NoSuchProcess):
                        child.kill()
                process.kill()


def finished(*command, **options):
    with started(*command, **options) as process:
        stdout, stderr = process.communicate(timeout=120)
    return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)


@contextmanager
def serving(bundle, *flags, ranks=None, env=None, first=""):
    """The server's process, with its `url`. It runs the code `first` before the command."""
    launcher = [MPIEXEC, "-n", ranks] if ranks else []
    flags = [*flags, "--port", 0, "--threads", 1, "--transport", "mpi" if ranks else "local"]
    command = [*LIGHT_CLI[:2], f"{first}\n{LIGHT_CLI[2]}"]
    with started(*launcher, *command, "serve", bundle, *flags, env=env) as process:
        said = ""
        while not (found := re.search(r"(http://\S+)/v1", said)):
            line = process.stderr.readline()
            assert line, f"The server did not start: {said}"
            said += line
        process.url = found[1]
        yield process


def rank_processes(launcher):
    children = psutil.Process(launcher.pid).children(recursive=True)
    return {int(p.environ()["PMI_RANK"]): p for p in children if "PMI_RANK" in p.environ()}
