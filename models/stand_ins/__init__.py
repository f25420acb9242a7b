"""Stand-ins for the parts of a transformers model that cannot be traced as they are written."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

from torch import nn

from lora_graph.models.stand_ins.recurrences import recurrence_for
from lora_graph.models.stand_ins.rope import unstretching_rope
from lora_graph.models.stand_ins.unpadded import unpadded_for


@contextmanager
def standing_in(module: nn.Module, unpadded: bool) -> Iterator[None]:
    """While `module` is traced. With `unpadded`, no row of its input has padding."""
    files = {type(part).__module__ for part in module.modules()} | {"transformers.masking_utils"}
    with ExitStack() as stack, unstretching_rope(module):
        for file in filter(None, map(sys.modules.get, files)):
            for name, function in list(vars(file).items()):
                if ours := recurrence_for(function) or (unpadded and unpadded_for(function)):
                    stack.enter_context(patch.object(file, name, ours))
        yield
