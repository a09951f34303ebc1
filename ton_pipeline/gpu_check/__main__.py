"""`python -m ton_pipeline.gpu_check`."""

import argparse
import contextlib
import json
import sys
from dataclasses import asdict
from typing import Any

import torch
import transformers

from ton_pipeline.gpu_check import equality, speed
from ton_pipeline.gpu_check.workload import REAL, TINY


def check(device: torch.device) -> dict[str, Any]:
    on_gpu = device.type == "cuda"
    size, dtype = (REAL, torch.bfloat16) if on_gpu else (TINY, torch.float32)
    checks = [asdict(each) | {"passed": each.passed} for each in equality.checks(size, device)]
    timed: list[dict[str, Any]] = []
    with contextlib.suppress(torch.OutOfMemoryError):  # the workloads grow, so a small card gives the first ones
        timed.extend(speed.measure(size, device, dtype))
    return {
        "device": torch.cuda.get_device_name() if on_gpu else "cpu",
        "torch": torch.__version__,
        "transformers": transformers.__version__,
        "model": size.name,
        "precision": str(dtype).removeprefix("torch."),
        "passed": all(each["passed"] for each in checks),
        "checks": checks,
        "speed": timed,
    }


def describe(result: dict[str, Any]) -> str:
    where = "on {device}, with torch {torch} and transformers {transformers}".format(**result)
    lines = [f"Random weights in the shape of {result['model']}, {where}."]
    lines += [
        "  {:4}  {name}: error {error:.1e}, limit {limit:.1e}".format("ok" if each["passed"] else "FAIL", **each)
        for each in result["checks"]
    ]
    lines.append("In {precision}, against each sequence computed whole:".format(**result))
    lines += [_timing(each) for each in result["speed"]] or [
        "  Not timed, because the card has too little memory for the whole model."
    ]
    lines.append("The fast path equals the plain one." if result["passed"] else "A check failed. Do not train here.")
    return "\n".join(lines)


def _timing(row: dict[str, Any]) -> str:
    time = "{ratio:.1f}× as fast ({seconds:.3f} s against {plain_seconds:.3f} s with {plain_attention})."
    if "tokens" in row:
        return f"  {row['workload'].capitalize()} {{tokens}} tokens, {{prompts}} prompts: {time}".format(**row)
    peak = "Peak {peak_gb:.3g} GB against {plain_peak_gb:.3g} GB, estimated at {estimate_gb:.3g} GB."
    return f"  Forward and backward, {{workload}}, {{prompts}} prompts: {time} {peak}".format(**row)


def main() -> None:
    parser = argparse.ArgumentParser("python -m ton_pipeline.gpu_check", description="Check the fast path on a device.")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--json", action="store_true", help="Print JSON.")
    arguments = parser.parse_args()
    if arguments.device == "cuda" and not torch.cuda.is_available():
        sys.exit("Error: torch finds no CUDA device here. Check the driver, or use `--device cpu`.")
    torch.backends.cudnn.allow_tf32 = False  # float32 is the yardstick, and convolutions would round it
    result = check(torch.device(arguments.device))
    print(json.dumps(result) if arguments.json else describe(result))
    sys.exit(not result["passed"])


if __name__ == "__main__":
    main()
