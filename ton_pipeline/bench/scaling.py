"""How a GRPO step grows with the group and with the completions: `python -m ton_pipeline.bench.scaling`."""

import os
from dataclasses import replace

from ton_pipeline import machine
from ton_pipeline.bench.catalog import Workload
from ton_pipeline.bench.comparison import measure

BASE = Workload("grpo", 256, beta=0.04, thought_tokens=32, generations=4, groups=2)
SIZES = [(4, 32), (32, 32), (4, 256), (4, 1024)]


def main() -> None:
    os.environ.update(machine.NO_TELEMETRY | machine.worker_environment())
    for generations, tokens in SIZES:
        workload = replace(BASE, generations=generations, thought_tokens=tokens)
        warm = measure(workload, ["ours"], 2, lambda text: None)["ours"][1]
        print(
            f"G {generations:2}, thoughts of {tokens:4} tokens: {warm['seconds']:5.1f} s, {warm['bytes'] / 1e9:.1f} GB"
        )


if __name__ == "__main__":
    main()
