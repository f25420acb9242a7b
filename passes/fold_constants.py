"""f(weights), computed on every call  ->  one weight, whose recipe is f.

Expects no `lora` node. Leaves no op that reads weights alone, unless its result is far larger.
"""

from torch import fx

from lora_graph.graph.builder import Builder
from lora_graph.graph.constants import as_recipe, constant_name, constant_nodes
from lora_graph.graph.program import recipe_of, tidy


def fold_constants(program: fx.GraphModule) -> fx.GraphModule:
    constants = constant_nodes(program)
    for node in list(program.graph.nodes):
        if node in constants and not recipe_of(node):
            build = Builder(node)
            build.replace(build.weight(as_recipe(node), constant_name(node)))
    return tidy(program)
