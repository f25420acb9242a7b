"""One model's folder under the work folder, and the exports that are made in it."""

import shutil
import sys

import peers
from processes import HERE, Worker, measure

KEPT = [f"kept{index}" for index in range(8)]


class Exports:
    """The model and the peers' exports are kept between runs. Ours are made afresh in each."""

    def __init__(self, work, name, chosen_peers):
        self.work, self.name, self.folder, self.peers = work, name, work / name, chosen_peers
        self.base, self.adapter = self.folder / "base", self.folder / "adapter"
        self.costs = {}  # of our bundles, by folder
        if not (self.folder / "made").exists():
            measure(sys.executable, HERE / "workloads.py", name, self.folder)

    def _command(self, label, *arguments):
        out = self.folder / "ours" / label
        if out not in self.costs:
            shutil.rmtree(out, ignore_errors=True)
            out.parent.mkdir(exist_ok=True)
            self.costs[out] = measure(sys.executable, "-m", "lora_graph", *arguments, "--out", out)
        return out

    def ours(self, precision, ranks=1, verify=False, adapted=True):
        arguments = ["--model", self.base, "--precision", precision, "--ranks", ranks]
        arguments += ["--adapter", self.adapter] * adapted + ["--no-verify"] * (not verify)
        label = f"{precision}-{ranks}" + "-verified" * verify + "-base" * (not adapted)
        return self._command(label, "export", *arguments)

    def refitted(self, precision):
        arguments = "refit", self.ours(precision), "--no-verify", "--adapter", self.folder / KEPT[0]
        return self._command(f"{precision}-refitted", *arguments)

    def with_kept(self, precision):
        kept = (f"--keep-adapter={name}={self.folder / name}" for name in KEPT)
        arguments = "refit", self.ours(precision), "--no-verify", *kept
        return self._command(f"{precision}-kept", *arguments)

    def discard_ours(self):
        shutil.rmtree(self.folder / "ours", ignore_errors=True)
        self.costs.clear()

    def peer_export(self, peer, precision):
        out = self.folder / f"{peer}-{precision}"
        return peers.export(peer, self.work, self.base, self.adapter, precision, out)

    def peer_worker(self, peer, precision):
        if not (out := self.folder / f"{peer}-{precision}").exists():
            self.peer_export(peer, precision)
        return peers.worker(peer, self.work, out)

    def scorer(self, side, precision):
        """A worker that gives the logits of every place, for the model with no adapter."""
        if side == "ours":
            return Worker("ours", self.ours(precision, adapted=False))
        if not (out := self.folder / f"quality-{side}-{precision}").exists():
            peers.export(side, self.work, self.base, None, precision, out, "--all-logits")
        return peers.worker(side, self.work, out, {"openvino": "openvino-model"}.get(side))
