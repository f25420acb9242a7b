"""The heartbeat, with no model: whatever MPI's thread level or the launcher, no rank hangs."""

import sys

import pytest
from running import MPIEXEC, finished

PROGRAM = """
import os, signal, sys, threading, time
import numpy as np
exec(sys.argv[1])
from lora_graph.runtime.comm import open_transport
link = open_transport("mpi")
def meet():
    with link.in_step():
        link.gather(np.array(1), patient=True)
def freeze():
    os.kill(os.getpid(), signal.SIGSTOP)
meet()
exec(sys.argv[2])
"""


def ran(calls, threads="multiple", before=""):
    env = {"LORA_GRAPH_RANK_TIMEOUT": "2", "MPI4PY_RC_THREAD_LEVEL": threads}
    return finished(MPIEXEC, "-n", 2, sys.executable, "-c", PROGRAM, before, calls, env=env)


@pytest.mark.parametrize(
    ("calls", "threads", "cause"),
    [
        ("link.process and freeze(); meet()", "funneled", "rank 1 was silent"),
        ("link.process or meet()", "single", "rank 1 has exited"),
        ("link.process and freeze()", "multiple", "rank 1 was silent"),
        (  # It freezes on its way out.
            "t = threading.Timer(1, freeze); t.daemon = True\n"
            "t.start() if link.process else time.sleep(2)",
            "multiple",
            "rank 1 was silent",
        ),
    ],
    ids=["no-thread", "left-early", "at-exit", "while-exiting"],
)
def test_a_rank_that_stops_answering_is_named(calls, threads, cause):
    result = ran(calls, threads)
    assert result.returncode != 0
    assert cause in result.stderr


@pytest.mark.parametrize("threads", ["multiple", "funneled"])
def test_a_rank_may_go_on_with_its_own_work_after_the_others_end(threads):
    result = ran("link.process and (time.sleep(3), print('saved'))", threads)
    assert (result.returncode, result.stdout, result.stderr) == (0, "saved\n", "")


def test_under_another_launcher_with_a_pmi_socket_a_failure_aborts_the_job():
    """Slurm's srun gives a rank PMI_FD, and does not end the others when it exits."""
    as_srun = "from mpi4py import MPI; del os.environ['MPI_LOCALRANKID']"
    result = ran("1 / (1 - link.process); meet()", before=as_srun)
    assert result.returncode != 0
    assert "rank 1 raised ZeroDivisionError" in result.stderr
    assert "MPI_Abort" in result.stderr
