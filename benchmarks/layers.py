"""Time the layers beside their peers, in one run: python benchmarks/layers.py

gated_scan meets the plain loop, and a column-row pair on two processes meets torch's DTensor.
"""

import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
import torch.multiprocessing
from torch import Tensor, nn

from lora_graph.nn import ColumnParallelLinear, RowParallelLinear, gated_scan

SCAN_SHAPE = (4, 2048, 256)
PAIRS = [(64, 256, 1024, 200), (512, 1024, 4096, 20)]  # tokens, width, hidden width, rounds


def race(name: str, runs: dict[str, Callable[[], object]], rounds: int, target: float) -> str:
    """Ours comes first. The two take turns, so that drift reaches both alike."""
    times: dict[str, list[float]] = {label: [] for label in runs}
    for turn in range(-3, rounds):
        for label in list(runs)[:: 1 if turn % 2 else -1]:
            start = time.perf_counter()
            runs[label]()
            if turn >= 0:
                times[label].append(1000 * (time.perf_counter() - start))
    medians = {label: statistics.median(values) for label, values in times.items()}
    ours, peer = medians.values()
    figures = ", ".join(f"{label} {median:.2f} ms" for label, median in medians.items())
    return f"{name}: {figures}: {peer / ours:.2f}x (target {target}x)"


def plain_loop(a: Tensor, b: Tensor) -> Tensor:
    """It unbinds, since the gradient of each `a[:, t]` would fill a whole tensor with zeros."""
    h, states = torch.zeros_like(b[:, 0]), []
    for a_t, b_t in zip(a.unbind(1), b.unbind(1), strict=True):
        h = a_t * h + b_t
        states.append(h)
    return torch.stack(states, 1)


def time_scan() -> None:
    a = torch.rand(SCAN_SHAPE, requires_grad=True)
    b = torch.randn(SCAN_SHAPE, requires_grad=True)
    weights = torch.randn(SCAN_SHAPE)
    runs = {
        "gated_scan": lambda: torch.autograd.grad(gated_scan(a, b), (a, b), weights),
        "plain loop": lambda: torch.autograd.grad(plain_loop(a, b), (a, b), weights),
    }
    torch.testing.assert_close(*(run() for run in runs.values()))
    print(race(f"scan {list(SCAN_SHAPE)}, forward and backward", runs, 30, 5), flush=True)


def training_step(model: nn.Module, x: Tensor) -> Callable[[], float]:
    optimiser = torch.optim.SGD(model.parameters(), lr=0.01)

    def step() -> float:
        optimiser.zero_grad()
        inputs = x.detach().requires_grad_()
        loss = model(inputs).square().mean()
        loss.backward()
        optimiser.step()
        # Reading the input's gradient waits for its all-reduce, which DTensor leaves running.
        assert inputs.grad is not None
        return loss.item() + inputs.grad.abs().sum().item()

    return step


def time_pairs(rank: int, store: str) -> None:
    from torch.distributed.tensor import parallel

    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", world_size=2, rank=rank)
    mesh = dist.init_device_mesh("cpu", (2,))
    for tokens, width, hidden, rounds in PAIRS:
        torch.manual_seed(0)
        up, down = nn.Linear(width, hidden), nn.Linear(hidden, width)
        x = torch.randn(tokens, width)
        ours = nn.Sequential(
            ColumnParallelLinear.from_full(up, gather_output=False),
            nn.GELU(),
            RowParallelLinear.from_full(down, input_is_parallel=True),
        )
        plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
        peer = parallel.parallelize_module(nn.Sequential(up, nn.GELU(), down), mesh, plan)
        runs = {"lora-graph": training_step(ours, x), "DTensor": training_step(peer, x)}
        for _ in range(2):
            torch.testing.assert_close(*(run() for run in runs.values()), rtol=1e-4, atol=0)
        line = race(f"training step, {tokens} tokens, {width} x {hidden}", runs, rounds, 1)
        if rank == 0:
            print(line, flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    time_scan()
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(time_pairs, (f"{folder}/store",), nprocs=2)
