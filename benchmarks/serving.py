"""Starts our own server on loopback, for the benchmarks. It imports only the standard library."""

import json
import re
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def serving(
    bundle: Path, *flags: str, mpi: bool = False, python: str = sys.executable
) -> Iterator[tuple[str, int]]:
    """Yields the server's URL, without /v1, and its process id. `python` has lora-graph."""
    command = [python, "-m", "lora_graph", "serve", str(bundle), *flags]
    command += ["--host", "127.0.0.1", "--port", "0"]
    if mpi:
        ranks = json.loads((bundle / "manifest.json").read_text())["ranks"]
        mpiexec = Path(python).with_name("mpiexec")
        launcher = [str(mpiexec) if mpiexec.exists() else "mpiexec", "-n", str(ranks)]
        command = [*launcher, *command, "--transport", "mpi"]
    pipes = {"stdin": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, text=True, **pipes) as server:
        relay = threading.Thread(target=_relay, args=[server.stderr])
        try:
            for line in server.stderr:
                if url := re.search(r"(http://\S+)/v1", line):
                    break
                sys.stderr.write(line)
            else:
                sys.exit("The server did not start.")
            relay.start()
            yield url[1], server.pid
        finally:
            server.terminate()
            if relay.ident:
                relay.join()


def _relay(lines: Iterator[str]) -> None:
    """Show what the server logs, but for its routine."""
    for line in lines:
        if '"event": "request"' not in line and '"outcome": "done"' not in line:
            sys.stderr.write(line)
