"""Faults that a real model's own rounding once hid. benchmarks/faults.py sweeps every block."""

import breakages
import hub
import pytest

import lora_graph
from lora_graph import VerificationError


@pytest.mark.parametrize(
    ("precision", "module", "factor"),
    [("int8", "mlp.down_proj", 0.5), ("int4", "self_attn.o_proj", 0)],
)
def test_a_fault_in_one_block_of_thirty_is_named(precision, module, factor, tmp_path):
    passes = breakages.changed_weight(f"model.layers.15.{module}.weight", lambda w: w.mul_(factor))
    options = {"precision": precision, "ranks": 1, "passes": passes, "out": tmp_path / "bundle"}
    with pytest.raises(VerificationError, match=r"differs is model\.layers\.15\b"):
        lora_graph.compile(hub.GENERATORS[0], **options)
