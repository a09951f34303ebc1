"""Imports large libraries quickly, by keeping the garbage collector away from their objects."""

import gc
import importlib
from collections.abc import Iterable


def import_for_good(modules: Iterable[str]) -> None:
    """For the start of a process. What exists by then is never collected, and forked children keep sharing it."""
    gc.disable()
    try:
        for module in modules:
            importlib.import_module(module)
    finally:
        gc.freeze()
        gc.enable()
