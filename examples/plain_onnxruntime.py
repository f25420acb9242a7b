"""Generate from a bundle with only ONNX Runtime and the manifest, as C++ or C# would.

    python examples/plain_onnxruntime.py bundle 1 2 3

It takes token ids and prints the greedy ids that follow.
"""

import json
import sys
from pathlib import Path

import numpy as np
import onnxruntime

NEW_TOKENS = 16

bundle, prompt = Path(sys.argv[1]), [int(word) for word in sys.argv[2:]]
manifest = json.loads((bundle / "manifest.json").read_text("utf-8"))
decoder, schedule, ranks = manifest["decoder"], manifest["schedule"], range(manifest["ranks"])

options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1  # For more, give all sessions one global thread pool.
sessions = [
    [onnxruntime.InferenceSession(bundle / f"rank{r}" / stage["file"], options) for r in ranks]
    for stage in schedule
]


def empty_states(rank):
    """Zeros, for a batch of one, with room for the whole text."""
    states, capacity = {}, len(prompt) + NEW_TOKENS
    for state in manifest["shards"][rank]["states"]:
        shape = [capacity if isinstance(size, str) else size for size in state["shape"][1:]]
        states[state["past"]] = np.zeros([1, *shape], state["dtype"])
    return states


def step(values, new_tokens, past_length):
    """`values` holds each rank's tensors by name. Returns the last token's logits."""
    for own in values:
        own[decoder["ids"]] = np.array([new_tokens], np.int64)
        own["past_lengths"] = np.array([past_length], np.int64)
        own["new_lengths"] = np.array([len(new_tokens)], np.int64)
        own["wanted"] = np.array([[len(new_tokens) - 1]], np.int64)

    for stage, stage_sessions in zip(schedule, sessions, strict=True):
        for own, session in zip(values, stage_sessions, strict=True):
            outputs = session.run(None, {arg.name: own[arg.name] for arg in session.get_inputs()})
            own.update(zip([arg.name for arg in session.get_outputs()], outputs, strict=True))
        # With a process for each rank, these are MPI_Allreduce and MPI_Allgather.
        if collective := stage["collective"]:
            pieces = [own[collective["input"]] for own in values]
            if collective["kind"] == "all_reduce":
                result = np.asarray(sum(pieces))
            else:
                result = np.concatenate(pieces, collective["axis"])
            for own in values:
                own[collective["output"]] = result

    for own, shard in zip(values, manifest["shards"], strict=True):
        for state in shard["states"]:
            own[state["past"]] = own[state["present"]]
    return values[0][decoder["logits"]][0, 0]


tokens, seen = list(prompt), 0
for _ in range(NEW_TOKENS):
    if seen == 0 or seen in decoder["refill_at"] or not decoder["cached"]:
        values, seen = [empty_states(rank) for rank in ranks], 0
    logits = step(values, tokens[seen:], seen)
    seen = len(tokens)
    tokens.append(int(logits[: decoder["token_count"]].argmax()))
    if tokens[-1] in decoder["stop_tokens"]:
        break
print(*tokens[len(prompt) :])
