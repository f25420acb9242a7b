"""What an op that mixes tokens carries from one step of generation to the next."""

from lora_graph.passes.state import attention, positions, recurrences, sparse  # noqa: F401
