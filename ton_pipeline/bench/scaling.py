"""How a GRPO step grows with the group and with the completions: `python -m ton_pipeline.bench.scaling`."""

import os
from dataclasses import replace
from statistics import median

from ton_pipeline import machine
from ton_pipeline.bench.catalog import Workload
from ton_pipeline.bench.comparison import measure

BASE = Workload("grpo", 256, beta=0.04, thought_tokens=32, generations=4, groups=2)
SIZES = [(4, 32), (32, 32), (4, 256), (4, 1024)]
ROUNDS = 3
"""After one that warms up. The sizes take turns, so that a machine's slow minutes fall on all of them."""


def main() -> None:
    os.environ.update(machine.NO_TELEMETRY | machine.worker_environment())
    sides = {
        f"G {size:2}, thoughts of {tokens:4} tokens": replace(BASE, generations=size, thought_tokens=tokens)
        for size, tokens in SIZES
    }
    results = measure(sides, 1 + ROUNDS, lambda text: None)
    seconds = {side: [each["seconds"] for each in rounds[1:]] for side, rounds in results.items()}
    for side, rounds in results.items():
        print(f"{side}: {median(seconds[side]):5.1f} s, {rounds[-1]['bytes'] / 1e9:.1f} GB")
    *_, shorter, longer = seconds.values()
    ratios = [long / short for short, long in zip(shorter, longer, strict=True)]
    print(f"The last against the one before: {median(ratios):.2f}× (rounds {min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    main()
