"""Tells which modules were running when a node was traced.

torch's own `nn_module_stack` gives wrong paths once any module is registered twice, as a shared
activation is. An adapter applies only inside its module, so a wrong path would lose it.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial, update_wrapper
from typing import Any

from torch import fx, nn
from torch.fx.traceback import annotate, preserve_node_meta

_KEY = "lora_graph_scopes"


@contextmanager
def intercepting(modules: Mapping[str, nn.Module], forward: Callable[..., Any]) -> Iterator[None]:
    """Send each module's calls through `forward(path, original, *args, **kwargs)`."""
    own = {path: vars(module).get("forward") for path, module in modules.items()}
    for path, module in modules.items():
        module.forward = update_wrapper(partial(forward, path, module.forward), module.forward)
    try:
        yield
    finally:
        for path, module in modules.items():
            del module.forward
            if own[path]:
                module.forward = own[path]  # type: ignore[assignment]


@contextmanager
def noting_scopes(root: nn.Module) -> Iterator[None]:
    paths = defaultdict(list)
    for path, module in root.named_modules(remove_duplicate=False):
        paths[module].append(path)
    modules = dict(root.named_modules())
    running: list[tuple[str, ...]] = [("",)]

    def forward(path: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        running.append((*running[-1], *reversed(paths[modules[path]])))
        try:
            with annotate({_KEY: running[-1]}):
                return original(*args, **kwargs)
        finally:
            running.pop()

    with intercepting(modules, forward), preserve_node_meta():
        yield


def scopes_of(node: fx.Node) -> tuple[str, ...]:
    """The paths of the running modules, the innermost last."""
    return node.meta.get("custom", {}).get(_KEY, ("",))
