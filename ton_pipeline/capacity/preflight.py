"""Checks a run's settings against this machine before any model loads: packages, GPUs, memory and disk."""

import json
import math
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

import psutil

from ton_pipeline import machine
from ton_pipeline.errors import TonError
from ton_pipeline.project import Project
from ton_pipeline.runtime.experiment.placement import Execution
from ton_pipeline.runtime.outputs import Outputs
from ton_pipeline.runtime.params import ModelParams
from ton_pipeline.runtime.plan import Node

MOST_BYTES_PER_PARAMETER = 64
"""An upper bound for each parameter of the decoder's layers. Full tuning takes 20; the rest covers other weights."""


def preflight(project: Project, nodes: Iterable[Node]) -> list[str]:
    """Raises for what cannot work, and returns warnings."""
    warnings, nodes = list[str](), list(nodes)
    for node in nodes:
        node.stage.check(node.params, node.placement)
        if node.uses_model:
            _check_placement(node)
            warnings += _speed_warnings(node)
    return list(dict.fromkeys([*warnings, *_check_memory(project, nodes)]))


def _check_placement(node: Node) -> None:
    placement, engine = node.placement, node.params.engine
    if placement.execution.backend == "ray" and not machine.has("ray"):
        raise TonError("execution.backend: Ray is not installed. Use `uv run --extra ray ton ...`.")
    footprint = node.stage.footprint(node.params)
    if footprint and footprint.trained and footprint.trained.four_bit and not machine.has("bitsandbytes"):
        raise TonError("tuning.bits: bitsandbytes is not installed. Use `uv run --extra 4bit ton ...`.")
    if node.stage.trains:
        _check_gpus("execution.devices", placement.execution.devices, placement.execution)
        for tracker in placement.report_to:
            if not machine.has(tracker):
                raise TonError(f"report_to: `{tracker}` is not installed. Use `uv run --with {tracker} ton ...`.")
    if engine == "server" and (name := placement.server.api_key_env) and not os.environ.get(name):
        raise TonError("server.api_key_env: that environment variable is not set. Export the key in it.")
    if engine != "vllm":
        return
    if (python := placement.vllm.python) and not Path(python).is_file():
        raise TonError(f"vllm.python: there is no interpreter {python}. Name the `python` of vLLM's environment.")
    if not python and not machine.has("vllm"):
        raise TonError(
            f"{node.asset} asks for vLLM, which is not installed. Use `uv run --extra vllm ton ...`, set `vllm.python` "
            "to an environment that has it, or set the stage's `engine: transformers`."
        )
    _check_gpus("vllm.tensor_parallel", placement.vllm.tensor_parallel, placement.execution)


def _check_gpus(key: str, wanted: int, execution: Execution) -> None:
    if execution.backend == "local" and 0 < len(machine.gpus()) < wanted:
        raise TonError(f"{key} is {wanted}, and this machine shows {len(machine.gpus())} GPUs. Lower it.")


def _speed_warnings(node: Node) -> Iterator[str]:
    if node.params.engine == "transformers" and (warning := machine.missing_vllm_warning()):
        yield warning
    for key, value in node.auto.items():
        if value != (best := machine.best_value(key)) and node.placement.execution.backend == "local":
            yield (
                f"`{key}: auto` has meant {value} since {node.experiment} first ran, and this machine suits {best} "
                f"better. Setting `{key}: {best}` would redo the stages that use it."
            )


def _check_memory(project: Project, nodes: list[Node]) -> list[str]:
    """Raises if a stage can never fit, or the disk is too small. Warns if only long examples would not fit."""
    local = [node for node in nodes if node.uses_model and node.placement.execution.backend == "local"]
    if not machine.gpu_memory():
        local = [node for node in local if not _is_small(project, node, psutil.virtual_memory().total)]
    if not local:
        return []
    from ton_pipeline.capacity import estimate  # it loads torch

    found = estimate.known_estimates(project, local, estimate.Devices.of_this_machine())
    for each in found:
        if each.never_fits:
            raise TonError(f"{each.problem()} `ton estimate` shows every stage.")
    needed, free = estimate.disk_bytes(found), shutil.disk_usage(project.root).free
    if needed > free:
        raise TonError(
            f"The run needs about {needed / 1e9:.1f} GB for models and checkpoints, and the project's disk has "
            f"{free / 1e9:.1f} GB free. Free some with `ton gc`, move the project, or run fewer arms with `--arm`."
        )
    return [f"If its examples are as long as the limits allow, {each.problem()}" for each in found if not each.fits]


def _is_small(project: Project, node: Node, memory: int) -> bool:
    """Whether the model is far too small to fill the memory. A CPU run then saves the seconds of the estimate."""
    params = Outputs(project).params(node)
    assert isinstance(params, ModelParams)
    try:
        if params.model_files:
            file = project.path(params.model) / "config.json"
        else:
            from huggingface_hub import hf_hub_download

            file = Path(hf_hub_download(params.model, "config.json", revision=params.commit or params.revision))
        config = json.loads(file.read_bytes())
    except (OSError, ValueError):  # its stage will say what is wrong
        return True
    text = config.get("text_config") or config
    parameters = 12 * text.get("num_hidden_layers", math.inf) * text.get("hidden_size", math.inf) ** 2
    return bool(parameters * MOST_BYTES_PER_PARAMETER < memory)
