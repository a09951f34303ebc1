"""Finds, before any model loads, what would stop a run later."""

from collections.abc import Iterable
from pathlib import Path

from ton_pipeline import machine
from ton_pipeline.errors import TonError
from ton_pipeline.pipeline.plan import Node


def preflight(nodes: Iterable[Node]) -> list[str]:
    """Raises for what cannot work, and returns warnings."""
    warnings = []
    for node in nodes:
        if node.stage != "thoughts":
            continue
        python = node.placement.get("python")
        if node.params["thoughts"]["engine"] != "vllm":
            warnings.append(machine.missing_vllm_warning())
        elif python and not Path(python).is_file():
            raise TonError(
                f"thoughts.python: there is no interpreter {python}. Name the `python` of vLLM's environment."
            )
        elif not python and not machine.has_vllm():
            raise TonError(
                "thoughts.engine: vLLM is not installed. Use `uv run --extra vllm ton ...`, set `thoughts.python` "
                "to an environment that has it, or set `thoughts.engine: transformers`."
            )
    return list(dict.fromkeys(filter(None, warnings)))
