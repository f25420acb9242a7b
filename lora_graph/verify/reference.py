"""Runs probes through the user's model in eager torch."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from lora_graph.graph.capture import name_outputs
from lora_graph.manifest import Manifest
from lora_graph.models.source import Source
from lora_graph.verify.limits import ROUTER_NOISE
from lora_graph.verify.probe import Outputs, Probe

Hook = Callable[[nn.Module, Any, Any], Any]


class Eager:
    """A source's reference. Each call of it reads all the weights, so probes share calls."""

    def __init__(self, source: Source, manifest: Manifest) -> None:
        self.source, self.manifest = source, manifest
        self.reference = source.build_reference()
        self._can_skip_logits = (
            "logits_to_keep" in inspect.signature(source.module.forward).parameters
        )

    def run(self, probes: Sequence[Probe]) -> list[Outputs]:
        batches = defaultdict(list)
        for index, probe in enumerate(probes):
            # Only a decoder's rows are known not to affect each other.
            widths = tuple(array.shape[1:] for array in probe.inputs.values())
            batches[(widths, probe.first) if self.manifest.decoder else index].append(index)
        results: dict[int, Outputs] = {}
        for indices in batches.values():
            results |= zip(indices, self._run_batch([probes[i] for i in indices]), strict=True)
        return [results[index] for index in range(len(probes))]

    def run_noisy(self, probes: Sequence[Probe], rounding: float, reroute: bool) -> list[Outputs]:
        """With noise, of `rounding` times its size, on the output of each owner of a matrix.

        With `reroute`, close choices of experts may go either way.
        """
        generator = torch.Generator().manual_seed(0)

        def add_noise(module: nn.Module, inputs: Any, output: Any) -> Any:
            if not (torch.is_tensor(output) and output.is_floating_point() and output.ndim):
                return output
            size = output.norm(dim=-1, keepdim=True) / output.shape[-1] ** 0.5
            noise = torch.randn(output.shape, generator=generator)
            return noise.mul_(size.nan_to_num(posinf=0) * rounding).add_(output)

        owners = [
            module
            for module in self.reference.module.modules()
            if any(weight.ndim > 1 for weight in module.parameters(recurse=False))
        ]
        with (
            hooked(dict.fromkeys(owners, add_noise)),
            _Rerouted(generator) if reroute else nullcontext(),
        ):
            return self.run(probes)

    def call(self, inputs: Mapping[str, np.ndarray], first: int = 0) -> tuple[Outputs, int]:
        """The outputs by name, and the position that they begin at, which is at most `first`."""
        arguments: dict[str, Any] = {name: torch.tensor(array) for name, array in inputs.items()}
        if decoder := self.manifest.decoder:
            ids = arguments[decoder.ids]
            for name in self.source.examples.keys() - arguments.keys():
                fill = self.source.defaults.get(name, 1)
                arguments[name] = torch.full(
                    ids.shape, fill, dtype=self.source.examples[name].dtype
                )
        first = first if self._can_skip_logits else 0
        if first:
            arguments["logits_to_keep"] = ids.shape[1] - first
        with torch.no_grad():
            result = self.reference.module(**self.source.constants | arguments)
        named = name_outputs(result)
        return {o.name: named[o.name].detach().numpy() for o in self.manifest.outputs}, first

    def _run_batch(self, probes: list[Probe]) -> Iterator[Outputs]:
        if self.manifest.decoder is None:
            outputs, _ = self.call(probes[0].inputs)
            yield {name: probes[0].compared(value) for name, value in outputs.items()}
            return
        name = self.manifest.decoder.ids
        ids = np.concatenate([probe.inputs[name] for probe in probes])
        outputs, start = self.call({name: ids}, probes[0].first)
        row = 0
        for probe in probes:
            yield {name: probe.compared(value[row:], start) for name, value in outputs.items()}
            row += len(probe.inputs[name])


class _Rerouted(TorchFunctionMode):
    """`topk` chooses by noisy scores, and returns the true scores of its choices."""

    def __init__(self, generator: torch.Generator) -> None:
        super().__init__()
        self.generator = generator

    def __torch_function__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op not in (torch.topk, torch.Tensor.topk) or not args:
            return op(*args, **kwargs)
        scores, *rest = args
        noise = torch.randn(scores.shape, generator=self.generator)
        spread = scores.float().nan_to_num(0, 0, 0).std(correction=0)
        indices = op(scores + noise * spread * ROUTER_NOISE, *rest, **kwargs).indices
        dim = rest[1] if len(rest) > 1 else kwargs.get("dim", -1)
        return torch.return_types.topk((scores.gather(dim, indices), indices))


@contextmanager
def hooked(hooks: Mapping[nn.Module, Hook]) -> Iterator[None]:
    with ExitStack() as stack:
        for module, hook in hooks.items():
            stack.enter_context(module.register_forward_hook(hook))
        yield
