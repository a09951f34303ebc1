"""`ton estimate`."""

import json
import sys

import psutil

from ton_pipeline import machine
from ton_pipeline.capacity.estimate import Devices, Estimate, disk_bytes, estimates
from ton_pipeline.cli.printing import print_table
from ton_pipeline.cli.selection import experiment_name, nodes_of
from ton_pipeline.errors import TonError
from ton_pipeline.project import Project, recipes
from ton_pipeline.results.warehouse.query import Result
from ton_pipeline.runtime.planner import plan_project
from ton_pipeline.runtime.store.tables import Record
from ton_pipeline.stages import STAGES


def show_estimate(
    project: Project, experiment: str, gigabytes: float | None, gpus: int | None, *, as_json: bool
) -> None:
    name, card = experiment_name(experiment), gigabytes * 1e9 if gigabytes else machine.gpu_memory()
    if gpus and not card:
        raise TonError("--gpus: this machine shows no GPU, so give the size of one too, as in `--gpu-memory 80`.")
    files = {key: file for key, file in (recipes() | project.own_experiments()).items() if key == name}
    plan = plan_project(project, STAGES, files or None, _as_on_a_gpu if gigabytes else None)
    nodes = nodes_of(plan, name)
    for node in nodes:
        node.stage.check(node.params, node.placement)
    wanted = max(node.placement.execution.devices for node in nodes)
    devices = Devices(psutil.virtual_memory().total, 1, gpu=False)
    if card:
        devices = Devices(card, gpus or (wanted if gigabytes else len(machine.gpus())))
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
