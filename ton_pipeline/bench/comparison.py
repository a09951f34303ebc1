"""Runs both sides of a workload in turns, and compares them round by round."""

import multiprocessing
import operator
import os
import signal
import tempfile
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import fmean, median
from typing import Any

from ton_pipeline.bench.catalog import Workload
from ton_pipeline.errors import TonError

SIDES = ("ours", "stock")


def compare(workload: Workload, rounds: int, progress: Callable[[str], None]) -> dict[str, Any]:
    results = measure(dict.fromkeys(SIDES, workload), rounds, progress)
    return _summary(results["ours"], results["stock"], results["counted"][0]["operations"])


def measure(
    sides: Mapping[str, Workload], rounds: int, progress: Callable[[str], None]
) -> dict[str, list[dict[str, Any]]]:
    """Each side's rounds. Beside the side `stock`, `ours` runs one more, in which its operations are `counted`."""
    context, results = multiprocessing.get_context("spawn"), {side: list[dict[str, Any]]() for side in sides}
    with tempfile.TemporaryDirectory() as scratch:
        pipes: dict[str, Any] = {}
        processes = []

        def receive(side: str) -> Any:
            try:
                return pipes[side].recv()
            except EOFError:
                tail = Path(scratch, side, "log").read_text(errors="replace").splitlines()[-15:]
                raise TonError("\n".join([f"The {side} side stopped, perhaps for lack of memory:", *tail])) from None

        try:
            for side, workload in sides.items():
                Path(scratch, side).mkdir()
                pipes[side], theirs = context.Pipe()
                processes.append(context.Process(target=_side, args=(workload, Path(scratch, side), rounds, theirs)))
                processes[-1].start()
                theirs.close()
                receive(side)
            for index in range(rounds):
                for side in sides:
                    progress(f"round {index + 1} of {rounds}, {side}")
                    pipes[side].send("time")
                    results[side].append(receive(side))
                    if side != "stock" or index + 1 < rounds:
                        receive(side)
            if "stock" in sides:
                pipes["ours"].send("count")
                results["counted"] = [receive("ours")]
        finally:
            for process in processes:
                process.terminate()
                process.join()
    return results


def _summary(ours: list[dict[str, Any]], stock: list[dict[str, Any]], operations: int) -> dict[str, Any]:
    ratios = [theirs["seconds"] / mine["seconds"] for mine, theirs in zip(ours, stock, strict=True)]
    last, total = ours[-1], sum(result["seconds"] for result in ours)
    phases = {name: sum(result["phases"].get(name, 0) for result in ours) / total for name in last["phases"]}
    our_labels, stock_labels = (
        [each for result in side for each in result.get("labels", ())] for side in (ours, stock)
    )
    return {
        "ratio": median(ratios),
        "memory_ratio": last["bytes"] / stock[-1]["bytes"],
        "ratios": ratios,
        "seconds": median(result["seconds"] for result in ours),
        "stock_seconds": median(result["seconds"] for result in stock),
        "gigabytes": last["bytes"] / 1e9,
        "stock_gigabytes": stock[-1]["bytes"] / 1e9,
        "phases": {**phases, "other": 1 - sum(phases.values())},
        "peak_gflops": last["peak"] / 1e9,
        "share_of_peak": operations / last["seconds"] / last["peak"],
        "duplicates": last.get("duplicates"),
        "flat_groups": last.get("flat_groups"),
        "equal_labels": fmean(map(operator.eq, our_labels, stock_labels)) if our_labels else None,
    }


def _side(workload: Workload, scratch: Path, rounds: int, connection: Connection) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it releases its semaphores
    with (scratch / "log").open("w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    from ton_pipeline.bench.stopwatch import Stopwatch
    from ton_pipeline.bench.workloads import Side

    side = Side(workload, scratch, rounds, Stopwatch(connection), ours=scratch.name != "stock")
    getattr(side, workload.task)()
