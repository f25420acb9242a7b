"""How a pass says why it left a node as it was."""

import logging
from typing import Any

from torch import fx

from lora_graph.graph.program import name_of

logger = logging.getLogger("lora_graph.passes")


def declined(node: fx.Node, rewrite: str, reason: str) -> Any:
    """Log that `node` nearly suits `rewrite`. The record has all three as attributes.

    Returns None, which is how a rule declines.
    """
    about = {"node": node, "rewrite": rewrite, "reason": reason}
    where = name_of(node), node.name
    logger.info("%s (%s): no %s, as %s", *where, rewrite, reason, extra=about, stacklevel=2)
