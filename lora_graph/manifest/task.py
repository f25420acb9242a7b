"""What the outputs of a model that does not generate mean."""

from lora_graph.manifest.schema import Schema


class Task(Schema):
    """Present when the model embeds, ranks or classifies text."""
