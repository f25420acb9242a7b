"""What verification found."""

from lora_graph.manifest.schema import Schema


class Verdict(Schema):
    """The figures of a verification that passed."""

    probes: int
    max_error: float  # against the largest reference value
    limit: float | None = None  # on max_error, in fp32; lower precisions have those below
    # Apart from rounding: the largest error, or the rms error of a graph that computes in fp16.
    graph_error: float | None = None
    graph_limit: float | None = None
    rms_error: float | None = None  # against the root mean square of the reference's values
    rms_limit: float | None = None
    kl: float | None = None
    top1: float | None = None
    adapter_slope: float | None = None  # None if there is no adapter, or it has no effect
    notes: list[str] = []
