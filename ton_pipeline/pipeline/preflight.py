"""Finds, before any model loads, what would stop a run later. `models/fit.py` has the checks that need a tokenizer."""

import contextlib
import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from ton_pipeline import machine
from ton_pipeline.errors import TonError
from ton_pipeline.experiment.placement import Execution, Server, Vllm
from ton_pipeline.job import engine_of
from ton_pipeline.pipeline.plan import Node
from ton_pipeline.pipeline.stages import STAGES
from ton_pipeline.project import Project

BATCHES = {"sft": "batch_size", "grpo": "prompts_per_step"}


def preflight(project: Project, nodes: Iterable[Node]) -> list[str]:
    """Raises for what cannot work, and returns warnings."""
    warnings, nodes = [], list(nodes)
    for node in nodes:
        if not STAGES[node.stage].uses_model:
            continue
        execution, engine = Execution(**node.placement["execution"]), engine_of(node.params)
        if execution.backend == "ray" and not machine.has("ray"):
            raise TonError("execution.backend: Ray is not installed. Use `uv run --extra ray ton ...`.")
        if node.stage in BATCHES:
            _check_training(node, execution)
        if engine == "vllm":
            _check_vllm(node, execution, Vllm(**node.placement["vllm"]))
        elif engine == "server":
            if (name := Server(**node.placement["server"]).api_key_env) and not os.environ.get(name):
                raise TonError("server.api_key_env: that environment variable is not set. Export the key in it.")
        elif engine:
            warnings.append(machine.missing_vllm_warning())
    return list(dict.fromkeys(filter(None, [*warnings, *_check_memory(project, nodes)])))


def _check_memory(project: Project, nodes: list[Node]) -> list[str]:
    """For this machine's GPUs. The estimate takes the longest examples allowed, so a near miss is only a warning."""
    local = [node for node in nodes if node.placement.get("execution", {}).get("backend") == "local"]
    if not local or not (card := machine.gpu_memory()):
        return []
    from ton_pipeline.pipeline import estimate  # it loads torch

    found = []
    for node in local:
        with contextlib.suppress(estimate.NoEstimateError):  # its stage will say what is wrong, if anything is
            found += estimate.estimates(project, [node], estimate.Devices(card, len(machine.gpus())))
    for each in found:
        if each.hopeless:
            raise TonError(f"{each.problem()} `ton estimate` shows every stage.")
    needed, free = estimate.disk_bytes(found), shutil.disk_usage(project.root).free
    if needed > free:
        raise TonError(
            f"The run needs about {needed / 1e9:.1f} GB for models and checkpoints, and the project's disk has "
            f"{free / 1e9:.1f} GB free. Free some with `ton gc`, move the project, or run fewer arms with `--arm`."
        )
    return [f"If its examples are as long as the limits allow, {each.problem()}" for each in found if not each.fits]


def check_batch(node: Node) -> None:
    if node.stage not in BATCHES:
        return
    name, devices = BATCHES[node.stage], node.placement["execution"]["devices"]
    if (size := node.params[node.stage][name]) % devices:
        raise TonError(
            f"{node.stage}.{name} is {size}, which does not divide among {devices} devices. "
            f"Make it {(size // devices + 1) * devices}, or change `execution.devices`."
        )


def _check_training(node: Node, execution: Execution) -> None:
    check_batch(node)
    _check_gpus("execution.devices", execution.devices, execution)
    for tracker in node.placement["report_to"]:
        if not machine.has(tracker):
            raise TonError(f"report_to: `{tracker}` is not installed. Use `uv run --with {tracker} ton ...`.")


def _check_vllm(node: Node, execution: Execution, vllm: Vllm) -> None:
    if vllm.python and not Path(vllm.python).is_file():
        raise TonError(f"vllm.python: there is no interpreter {vllm.python}. Name the `python` of vLLM's environment.")
    if not vllm.python and not machine.has("vllm"):
        raise TonError(
            f"{node.asset} asks for vLLM, which is not installed. Use `uv run --extra vllm ton ...`, set `vllm.python` "
            "to an environment that has it, or set the stage's `engine: transformers`."
        )
    if node.stage == "grpo" and execution.devices % vllm.tensor_parallel:
        raise TonError(
            f"vllm.tensor_parallel is {vllm.tensor_parallel}, and GRPO's engines share the trainer's GPUs. "
            "Make `execution.devices` a multiple of it."
        )
    _check_gpus("vllm.tensor_parallel", vllm.tensor_parallel, execution)


def _check_gpus(key: str, wanted: int, execution: Execution) -> None:
    if execution.backend == "local" and 0 < len(machine.gpus()) < wanted:
        raise TonError(f"{key} is {wanted}, and this machine shows {len(machine.gpus())} GPUs. Lower it.")
