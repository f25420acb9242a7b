import json
import os
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest
import tiny
from running import LIGHT_CLI, MPIEXEC, finished, rank_processes, serving, started

CALLS = """
ids = [[(7 * i) % 128 for i in range(length)] for length in (3, 200)]
results = {
    "greedy": model.generate(ids, 20, ignore_eos=True),
    "top_k": model.generate(ids, 20, temperature=1, top_k=5, seed=1),
    "top_p": model.generate(ids, 20, temperature=1, top_p=0.9, seed=1),
    "unseeded": model.generate(ids, 20, temperature=1),
    "logprob": model.complete(ids, max_new_tokens=1, logprobs=2)[0].logprobs[0].logprob,
    "logits": model.run({"input_ids": ids[1:]})["logits"][0, -1].tolist(),
}
"""
PROGRAM = """
import json, pathlib, sys
from lora_graph.runtime import load
model = load(sys.argv[1], transport="mpi", threads=2)
exec(sys.argv[2])
pathlib.Path(f"{model.transport.process}.json").write_text(json.dumps(results))
"""
GENERATE = ["--prompt", "Hello", "--chat", "--max-new-tokens", 12, "--transport", "mpi"]


def copy_for_rank(bundle, folder, rank):
    return shutil.copytree(bundle, folder, ignore=shutil.ignore_patterns(f"rank[!{rank}]"))


def test_every_rank_gets_the_local_transports_results(compiled, tmp_path):
    with compiled(tiny.model(vocab_size=131, max_position_embeddings=256), ranks=3) as model:
        exec(CALLS, local := {"model": model})
    program = [sys.executable, "-c", PROGRAM, model.bundle.path, CALLS]
    result = finished(MPIEXEC, "-n", 3, *program, cwd=tmp_path)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")
    first, *others = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(3))
    assert others == [first, first]
    for name in ("greedy", "top_k", "top_p"):
        assert first[name] == local["results"][name]
    for name in ("logits", "logprob"):
        np.testing.assert_allclose(first[name], local["results"][name], atol=1e-4)


@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_rounded_ranks_give_the_local_transports_very_logits(compiled, tmp_path, precision):
    """A last bit would grow from layer to layer, and change tokens."""
    with compiled(tiny.model(max_position_embeddings=256), precision=precision) as model:
        exec(CALLS, local := {"model": model})
    program = [sys.executable, "-c", PROGRAM, model.bundle.path, CALLS]
    assert finished(MPIEXEC, "-n", 2, *program, cwd=tmp_path).returncode == 0
    first = json.loads((tmp_path / "0.json").read_text())
    for name in ("greedy", "top_k", "logits"):
        assert first[name] == local["results"][name]


def test_a_wrong_process_count_is_refused_once(llama):
    result = finished(MPIEXEC, "-n", 3, *LIGHT_CLI, "generate", llama.bundle, *GENERATE)
    assert (result.returncode, result.stdout) == (2, "")
    assert result.stderr.count("has 2 ranks, but MPI started 3") == 1


def test_a_fault_in_one_ranks_files_is_refused_by_all(llama, tmp_path):
    bundle = copy_for_rank(llama.bundle, tmp_path / "bundle", 0)
    result = finished(MPIEXEC, "-n", 2, *LIGHT_CLI, "generate", bundle, *GENERATE)
    assert result.returncode == 2
    assert result.stderr.startswith("lora-graph: On rank 1: Cannot read")


def wire(host):
    return json.loads(finished("ip", "-n", host, "-j", "-s", "link", "show", "wire").stdout)[0]


@pytest.fixture
def hosts():
    """Two network namespaces, with a link between them and to nothing else."""
    names = [f"lora-graph-{os.getpid()}-{rank}" for rank in range(2)]
    if not shutil.which("ip") or finished("ip", "netns", "add", names[0]).returncode:
        assert not os.environ.get("CI"), "CI must be able to make network namespaces."
        pytest.skip("Network namespaces need root and iproute2.")
    commands = [
        f"netns add {names[1]}",
        f"link add wire netns {names[0]} type veth peer name wire netns {names[1]}",
    ]
    for rank, name in enumerate(names):
        steps = [
            f"address add 192.0.2.{rank + 1}/24 dev wire",
            "link set wire up",
            "link set lo up",
        ]
        commands += [f"-n {name} {step}" for step in steps]
    try:
        for command in commands:
            subprocess.run(["ip", *command.split()], check=True)
        for _ in range(100):  # MPI passes over a link that the kernel has not yet marked as up.
            if all(wire(name)["operstate"] == "UP" for name in names):
                break
            time.sleep(0.1)
        yield names
    finally:
        for name in names:
            finished("ip", "netns", "delete", name)


def test_ranks_on_two_hosts_each_need_only_their_own_folder(llama, loaded, hosts, tmp_path):
    command = [MPIEXEC]
    for rank, host in enumerate(hosts):
        bundle = copy_for_rank(llama.bundle, tmp_path / host, rank)
        command += ["-n", 1, "ip", "netns", "exec", host, *LIGHT_CLI, "generate", bundle]
        command += [*GENERATE, ":"]
    # No shared memory: all that the ranks say must cross the link.
    result = finished(*command[:-1], env={"MPIR_CVAR_NOLOCAL": "1", "UCX_TLS": "tcp,self"})
    [expected] = loaded.complete([[{"role": "user", "content": "Hello"}]], max_new_tokens=12)
    assert (result.returncode, result.stdout) == (0, expected.text + "\n"), result.stderr
    assert wire(hosts[1])["stats64"]["rx"]["packets"] > len(loaded.manifest.collectives)


def assert_all_end(launcher, ranks, cause):
    _, errors = launcher.communicate(timeout=60)
    assert launcher.returncode != 0
    assert cause in errors
    assert errors.count("lora-graph:") == 1
    _, alive = psutil.wait_procs(ranks.values(), timeout=0.2)
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in alive)


@pytest.mark.parametrize(
    ("rank", "number", "cause"),
    [
        (0, signal.SIGKILL, "rank 0 died"),
        (1, signal.SIGKILL, "rank 1 died"),
        (1, signal.SIGTERM, "rank 1 was interrupted"),
        (1, signal.SIGSTOP, "rank 1 was silent"),
    ],
)
def test_a_dead_rank_ends_the_others_with_an_error_that_names_it(llama, rank, number, cause):
    endless = [*GENERATE, "--max-new-tokens", 4000, "--ignore-eos", "--temperature", 1]
    command = [MPIEXEC, "-n", 2, *LIGHT_CLI, "generate", llama.bundle, *endless]
    timeout = {"LORA_GRAPH_RANK_TIMEOUT": "3"} if number == signal.SIGSTOP else {}
    with started(*command, env=timeout) as launcher:
        assert launcher.stdout.read(1)
        ranks = rank_processes(launcher)
        ranks[rank].send_signal(number)
        assert_all_end(launcher, ranks, cause)


def test_an_exception_on_one_rank_does_not_leave_the_others_waiting(llama):
    calls = "1 / (1 - model.transport.process); model.generate([[5]])"
    with started(MPIEXEC, "-n", 2, sys.executable, "-c", PROGRAM, llama.bundle, calls) as launcher:
        assert_all_end(launcher, {}, "rank 1 raised ZeroDivisionError")


def test_an_idle_server_sleeps_and_stops_with_any_rank(llama):
    with serving(llama.bundle, ranks=2) as server:
        ranks = rank_processes(server)
        before = ranks[1].num_ctx_switches().voluntary
        time.sleep(0.5)
        assert ranks[1].num_ctx_switches().voluntary > before + 5  # Spinning gives up no turn.
        ranks[1].terminate()
        assert_all_end(server, ranks, "rank 1 was told to stop")
