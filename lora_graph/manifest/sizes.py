"""The input sizes for which a graph is right."""

from collections.abc import Mapping

from lora_graph.manifest.schema import Schema


class Sizes(Schema):
    max_sizes: dict[str, int] = {}  # the graph is wrong or fails on a longer axis
    min_sizes: dict[str, int] = {}  # likewise on a shorter one; 1 if absent

    def refusal(self, sizes: Mapping[str, int]) -> str | None:
        """Why the graph cannot take these sizes of its dynamic axes; None if it can."""
        for axis, size in sizes.items():
            least, most = self.min_sizes.get(axis, 1), self.max_sizes.get(axis, size)
            if not least <= size <= most:
                limit = f"at least {least}" if size < least else f"at most {most}"
                return f"The axis {axis!r} has the size {size}, but the model takes {limit}."
        return None
