"""`ton bench`."""

import json
import os
import sys
from typing import Any

from ton_pipeline import machine
from ton_pipeline.bench.catalog import WORKLOADS
from ton_pipeline.bench.comparison import compare
from ton_pipeline.errors import TonError, suggest


def run_bench(names: list[str], rounds: int, *, as_json: bool) -> None:
    for name in sorted(set(names) - set(WORKLOADS)):
        raise TonError(f"There is no workload `{name}`. {suggest(name, WORKLOADS)}")
    names = names or [name for name in WORKLOADS if WORKLOADS[name].task != "passes" or machine.has("prefix_grouper")]
    if any(WORKLOADS[name].task == "passes" for name in names) and not machine.has("prefix_grouper"):
        raise TonError("That workload needs PrefixGrouper. Use `uv run --with prefix-grouper ton bench`.")
    os.environ.update(machine.worker_environment(), CUDA_VISIBLE_DEVICES=",".join(machine.gpus()[:1]))
    results = []
    for name in names:
        result = compare(WORKLOADS[name], rounds, lambda text, name=name: print(f"{name}: {text}", file=sys.stderr))  # type: ignore[misc]
        results.append({"workload": name, **result})
        print(_describe(results[-1]), file=sys.stderr if as_json else sys.stdout, flush=True)
    if as_json:
        print(json.dumps(results))


def _describe(result: dict[str, Any]) -> str:
    ratios, memory = result["ratios"], result["memory_ratio"]
    lines = [
        f"{result['workload']}: {result['ratio']:.1f}× as fast (rounds {min(ratios):.1f} to {max(ratios):.1f})",
        f"  time      {result['seconds']:.1f} s against {result['stock_seconds']:.1f} s",
        f"  memory    {result['gigabytes']:.1f} GB against {result['stock_gigabytes']:.1f} GB, {memory:.2f}×",
        f"  our time  {', '.join(f'{name} {share:.0%}' for name, share in result['phases'].items())}",
        f"  our rate  {result['share_of_peak']:.0%} of this machine's {result['peak_gflops']:.0f} GFLOP/s",
    ]
    if result["duplicates"] is not None:
        lines.append(
            f"  rollouts  {result['duplicates']:.0%} duplicates, {result['flat_groups']:.0%} of groups with no spread"
        )
    if result["equal_labels"] is not None:
        lines.append(f"  labels    {result['equal_labels']:.0%} equal")
    return "\n".join(lines)
