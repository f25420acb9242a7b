"""Eight bits in groups, for GPUs and for small matrices."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lora_graph.weights.quantised import Int4, Integers
from lora_graph.weights.storage import Part

GPU_GROUP = 32  # the one size that all of WebGPU's fast kernels take


@dataclass(frozen=True)
class GroupedInt8(Integers):
    """One scale a group, as MatMulNBits reads them. It takes floats, so nothing is rotated."""

    zero = 128

    group_size: int = GPU_GROUP

    @property
    def group(self) -> int:
        return self.group_size

    @property
    def rotation(self) -> int:
        return 1

    def layout(self) -> tuple[Part, ...]:
        groups = (*self.shape[:-1], self.groups)
        codes = Part(".codes", torch.uint8, (*groups, self.group))
        return codes, Part(".scales", torch.float32, groups)

    def pack(self, grouped: Tensor) -> tuple[Tensor, ...]:
        # A GPU's kernel takes its scales in fp16, so the codes are chosen for those.
        scales = (grouped.abs().amax(-1) / 127).clamp_(min=2**-24).half().float()
        codes = grouped.div_(scales.unsqueeze(-1)).round_().clamp_(-128, 127)
        return codes.add_(self.zero).to(torch.uint8), scales

    def unpack(self, codes: Tensor, scales: Tensor) -> Tensor:
        return (codes.float() - self.zero) * scales.unsqueeze(-1)


InGroups = Int4 | GroupedInt8  # those with a scale for each group, which MatMulNBits multiplies
