"""Teach a vision-language model when to think.

The names below are for users' own sources, rewards and prompts. They load on first use, so that `ton` starts quickly.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ton_pipeline.answers.completion import Completion
    from ton_pipeline.dataset.examples import Example
    from ton_pipeline.dataset.rows import Row

__all__ = ["Completion", "Example", "Row"]
_HOMES = {"Completion": "answers.completion", "Example": "dataset.examples", "Row": "dataset.rows"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'ton_pipeline' has no attribute '{name}'")
    return getattr(importlib.import_module(f"ton_pipeline.{_HOMES[name]}"), name)
