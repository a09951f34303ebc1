"""Teach a vision-language model when to think.

The names below are the public ones. They load on first use, so that `ton` starts quickly.
"""

import importlib
import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ton_pipeline.answers.completion import Completion
    from ton_pipeline.cli.notebook import open_project
    from ton_pipeline.data.rows import Row
    from ton_pipeline.errors import TonError
    from ton_pipeline.example import Example
    from ton_pipeline.serving.model import Model
    from ton_pipeline.serving.predicting import Reply

# On a GPU, transformers would download kernels from the Hub and run them, whatever `trust_remote_code` says. Every
# process of ours imports this package before it loads a model, and vLLM's and the servers' inherit the variable.
os.environ["USE_HUB_KERNELS"] = "0"

__all__ = ["Completion", "Example", "Model", "Reply", "Row", "TonError", "open_project"]
_HOMES = {
    "Completion": "answers.completion",
    "Example": "example",
    "Model": "serving.model",
    "Reply": "serving.predicting",
    "Row": "data.rows",
    "TonError": "errors",
    "open_project": "cli.notebook",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'ton_pipeline' has no attribute '{name}'")
    return getattr(importlib.import_module(f"ton_pipeline.{_HOMES[name]}"), name)
