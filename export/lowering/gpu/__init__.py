"""Translations for `--target gpu`, by operators that the CUDA, WebGPU and CPU providers all have.

Below fp32, products and cached attention compute in fp16. The residual stream, norms and
recurrences stay in fp32, since that is where activations outgrow fp16.
"""

from lora_graph.export.lowering.gpu import (  # noqa: F401  (they register)
    attention,
    products,
    scan,
    trigonometry,
)
