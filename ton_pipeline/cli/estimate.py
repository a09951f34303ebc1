"""`ton estimate`."""

import functools
import json
import sys
from dataclasses import replace
from pathlib import Path

from ton_pipeline.capacity.estimate import Devices, Estimate, disk_bytes, estimates
from ton_pipeline.cli.printing import print_table
from ton_pipeline.cli.selection import experiment_name, nodes_of
from ton_pipeline.errors import TonError
from ton_pipeline.project import Project, recipes
from ton_pipeline.results.warehouse.query import Result
from ton_pipeline.runtime.plan import Node, Plan
from ton_pipeline.runtime.planner import plan_project
from ton_pipeline.runtime.store.tables import Record
from ton_pipeline.stages import STAGES
from ton_pipeline.stages.baseline import pin_models


def show_estimate(
    project: Project, experiment: str, gigabytes: float | None, gpus: int | None, *, as_json: bool
) -> None:
    name = experiment_name(experiment)
    files = {key: file for key, file in (recipes() | project.own_experiments()).items() if key == name}
    make_plan = functools.partial(plan_project, project, STAGES, files or None, _as_on_a_gpu if gigabytes else None)
    if name in (plan := make_plan()).nodes:
        _look_at_the_models(plan, files[name])
    nodes = nodes_of(make_plan(), name)
    for node in nodes:
        node.stage.check(node.params, node.placement)
    devices = _devices(nodes, gigabytes, gpus)
    found = estimates(project, nodes, devices)
    records = [_record(each) for each in found]
    if as_json:
        print(json.dumps(records))
    else:
        columns = ["asset", "devices", "micro_batch", "peak_gb", "fits", "disk_gb"]
        shown = [tuple(f"{r[c]:.1f}" if c.endswith("_gb") else r[c] for c in columns) for r in records]
        print_table(Result(columns, shown))
        kind = f"{devices.count} × {devices.memory / 1e9:.0f} GB of {'GPU' if devices.gpu else 'main'} memory"
        print(f"Against {kind}. Models and checkpoints take up to {disk_bytes(found) / 1e9:.1f} GB of disk.")
    for each in found:
        if not each.fits:
            print(each.problem(), file=sys.stderr)


def _look_at_the_models(plan: Plan, file: Path) -> None:
    """Whether a model already thinks decides which stages there are. A bare configuration still gets its estimate."""
    try:
        pin_models(plan, file)
    except TonError as error:
        print(f"A run would stop at once: {error}", file=sys.stderr)


def _devices(nodes: list[Node], gigabytes: float | None, gpus: int | None) -> Devices:
    """The GPUs that the flags describe, by default as many as the experiment asks for. Without flags, this machine."""
    if gigabytes:
        return Devices(gigabytes * 1e9, gpus or max(node.placement.execution.devices for node in nodes))
    own = Devices.of_this_machine()
    if gpus and not own.gpu:
        raise TonError("--gpus: this machine shows no GPU, so give the size of one too, as in `--gpu-memory 80`.")
    return replace(own, count=gpus or own.count)


def _record(estimate: Estimate) -> Record:
    node, sizing = estimate.node, estimate.sizing
    return {
        **{name: getattr(node, name) for name in ("experiment", "arm", "seed")},
        "stage": node.stage.name,
        "asset": node.asset,
        "devices": sizing.devices,
        "micro_batch": sizing.micro_batch(estimate.devices.memory) if sizing.footprint.steps else None,
        "peak_gb": round(estimate.peak / 1e9, 3),
        "fits": estimate.fits,
        "disk_gb": round(sum(sizing.disk().values()) / 1e9, 3),
        "parts": {name: round(size / 1e9, 3) for name, size in estimate.parts.items()},
    }


def _as_on_a_gpu(key: str) -> str:
    """`auto` as a CUDA machine with vLLM resolves it, whatever this machine is."""
    return "bfloat16" if key == "precision" else "vllm"
