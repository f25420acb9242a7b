"""What verification found."""

from lora_graph.manifest.schema import Schema


class Verdict(Schema):
    """The figures of a verification that passed."""

    probes: int
    max_error: float  # against the largest reference value
    limit: float | None = None  # on max_error, in fp32; lower precisions have the three below
    rms_error: float | None = None  # against the root mean square of the reference's values
    rms_limit: float | None = None
    # In int4, rms_error is taken from a reference with the same 4-bit weights, and this is not.
    rms_with_int4: float | None = None
    kl: float | None = None
    kl_limit: float | None = None
    top1: float | None = None
    top1_limit: float | None = None
    adapter_slope: float | None = None  # None if there is no adapter, or it has no effect
    notes: list[str] = []
