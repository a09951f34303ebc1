"""The one way in which the fast path alters a layer: it sets the instance's `forward`.

The layer keeps its class, weights, names and hooks, so saving, sharding and PEFT see the model that they expect.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

Forward = Callable[..., Tensor]


def set_forward(layer: nn.Module, forward: Forward) -> None:
    """`forward` takes the layer first, as a method does."""
    vars(layer)["forward"] = functools.partial(forward, layer)


def original_forward(layer: nn.Module, *args: Any, **options: Any) -> Tensor:
    """Calls the `forward` of the layer's class."""
    output: Tensor = type(layer).forward(layer, *args, **options)
    return output


@contextmanager
def temporary_forwards(forwards: Mapping[nn.Module, Forward]) -> Iterator[None]:
    """Inside the block, a call of each layer goes to its function, which gets the call's arguments alone."""
    before = {layer: vars(layer).get("forward") for layer in forwards}
    for layer, forward in forwards.items():
        vars(layer)["forward"] = forward
    try:
        yield
    finally:
        for layer, previous in before.items():
            if previous is None:
                del vars(layer)["forward"]
            else:
                vars(layer)["forward"] = previous
