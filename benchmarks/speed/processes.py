"""Child processes: a command that is timed, and an engine that waits for its turn.

This imports little, since a child's peak memory starts from its parent's.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import AbstractContextManager
from pathlib import Path

HERE = Path(__file__).parent
NO_TELEMETRY = dict.fromkeys(
    ["ORT_DISABLE_TELEMETRY", "OPENVINO_TELEMETRY_OPTOUT", "NNCF_CI", "HF_HUB_DISABLE_TELEMETRY"],
    "1",
)


def _start(command, errors, **streams):
    arguments, environment = list(map(str, command)), os.environ | NO_TELEMETRY
    return subprocess.Popen(arguments, env=environment, stderr=errors, text=True, **streams)


def _fail(process, errors):
    errors.seek(0)
    sys.exit(f"{' '.join(process.args)} failed:\n{errors.read()[-3000:]}")


def measure(*command):
    """The command's seconds, and its peak RSS in bytes."""
    os.sync()  # or it pays for the last command's writes
    with tempfile.TemporaryFile("w+") as errors:
        start = time.perf_counter()
        process = _start(command, errors, stdout=errors)
        _, process.returncode, usage = os.wait4(process.pid, 0)
        if process.returncode:
            _fail(process, errors)
        return time.perf_counter() - start, usage.ru_maxrss * 1024


class Worker(AbstractContextManager):
    """A class of `engines.py` in a process of its own, since each library has its own threads.

    `worker("generate", prompts, 8)` calls that method. `launch` is the command that runs Python.
    """

    def __init__(self, engine, folder, launch=(sys.executable,), **options):
        self.errors = tempfile.TemporaryFile("w+")  # noqa: SIM115
        command = *launch, HERE / "engines.py", engine, folder, json.dumps(options)
        self.process = _start(command, self.errors, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.load_seconds = self._answer()

    def __call__(self, method, *arguments, **options):
        time.sleep(0.05)  # for the last engine's threads to stop spinning
        print(json.dumps([method, arguments, options]), file=self.process.stdin, flush=True)
        return self._answer()

    def _answer(self):
        return json.loads(self.process.stdout.readline() or _fail(self.process, self.errors))

    def __exit__(self, *_):
        self.process.communicate()
        self.errors.close()
