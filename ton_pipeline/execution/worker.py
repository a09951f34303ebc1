"""The entry point of a stage's own process. It reads one order from standard input."""

import importlib
import json
import os
import sys
import threading
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ton_pipeline import machine
from ton_pipeline.errors import TonError, advice_for
from ton_pipeline.execution.supervisor import kill_tree
from ton_pipeline.experiment.placement import Execution
from ton_pipeline.job import Event, Job

Order = dict[str, Any]


def work(order: Order) -> None:
    """Runs the stage as one of its ranks. The first reports, and any may fail it."""
    first = os.environ.get("RANK", "0") == "0" or os.environ.get("WORLD_SIZE") == "1"

    def report(event: Event) -> None:
        if first:
            _send(order, asdict(event))

    job = Job.from_json(order["job"], report)
    try:
        figures = importlib.import_module(order["module"]).run(job)
    except Exception as error:
        if (advice := advice_for(error, job.project.root)) is None:
            raise
        _send(order, {"error": advice})
    else:
        if first:
            _send(order, {"figures": {**figures, "peak_gb": round(machine.peak_bytes() / 1e9, 2)}})


def _send(order: Order, message: object) -> None:
    with Path(order["events"]).open("a", encoding="utf-8") as events:
        events.write(json.dumps(message) + "\n")


def _end_with_supervisor() -> None:
    """Standard input closes when the supervisor dies, even by SIGKILL."""
    os.read(sys.stdin.fileno(), 1)
    kill_tree(os.getpid())


def main() -> None:
    order = json.loads(sys.stdin.readline())
    threading.Thread(target=_end_with_supervisor, daemon=True).start()
    job = Job.from_json(order["job"], print)
    if not order["trains"] or job.placed(Execution).backend == "local":
        return work(order)
    from ton_pipeline.execution import ray_cluster

    try:
        ray_cluster.train(job, work, order)
    except TonError as error:
        _send(order, {"error": str(error)})


if __name__ == "__main__":
    from ton_pipeline.execution import worker  # under its own name, by which Ray's workers find `work`

    worker.main()
