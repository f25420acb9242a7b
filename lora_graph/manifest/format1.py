"""A format 1 manifest, as format 2 says the same. The bundle's other files serve as they are."""

from typing import Any

# Format 1 did not record it. This allows for 64 heads' scores, four times over, in fp32.
_PAIR_BYTES = 1024


def migrate(manifest: dict[str, Any]) -> dict[str, Any]:
    """It has no joined graph, so its ranks run stage by stage; and its slots take one adapter."""
    decoder = manifest.get("decoder")
    if decoder:
        longest = manifest.get("max_sizes", {}).get(manifest["inputs"][0]["shape"][1])
        decoder["context"] = min(filter(None, [decoder.get("context"), longest]), default=None)
        decoder["pair_bytes"] = 0 if decoder["cached"] else _PAIR_BYTES
    for state in (state for shard in manifest["shards"] for state in shard.get("states", [])):
        state["in_place"] = state["kind"] == "appended"
        state["kind"] = "recurrent" if state["kind"] == "replaced" else state["kind"]
    if (verdict := manifest.get("verdict")) and verdict.get("rms_with_int4") is not None:
        verdict |= {"rms_error": verdict["rms_with_int4"], "rms_limit": None}
    return manifest | {"format_version": 2, "entry": "step" if decoder else "forward"}
