"""What this machine offers, found without importing torch."""

import functools
import importlib.util
import os
import shutil
import subprocess
from pathlib import Path

CPU_INFO = Path("/proc/cpuinfo")
NO_TELEMETRY = {
    "DAGSTER_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",  # TRL reports through the Hub client
    "VLLM_NO_USAGE_STATS": "1",
}


@functools.cache
def gpu_capabilities() -> tuple[float, ...]:
    """The compute capability of each CUDA device."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or not shutil.which("nvidia-smi"):
        return ()
    query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
    reply = subprocess.run(query, capture_output=True, text=True, check=False)
    return tuple(float(line) for line in reply.stdout.split()) if reply.returncode == 0 else ()


def best_precision() -> str:
    """bfloat16 where it is the faster. On an Intel processor it takes AMX: AVX-512's bfloat16 is slower there."""
    if gpu_capabilities():
        return "bfloat16" if min(gpu_capabilities()) >= 8 else "float32"
    cpu = set(CPU_INFO.read_text().split()) if CPU_INFO.exists() else set()
    return "bfloat16" if "amx_bf16" in cpu or {"AuthenticAMD", "avx512_bf16"} <= cpu else "float32"


def has_vllm() -> bool:
    return importlib.util.find_spec("vllm") is not None


def best_engine() -> str:
    """The official vLLM wheels run on CUDA only."""
    return "vllm" if has_vllm() and gpu_capabilities() else "transformers"


def missing_vllm_warning() -> str | None:
    if gpu_capabilities() and not has_vllm():
        return (
            "This machine has a CUDA GPU but vLLM is not installed, so thoughts are written by the slower "
            "transformers engine. Use `uv run --extra vllm ton ...`."
        )
    return None


def worker_environment() -> dict[str, str]:
    """A stage uses the first visible GPU. With several, TRL's trainers would refuse to start."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0")
    # glibc hands each large tensor back to the system, and the next one then pays a fault for every page.
    reuse = {name: os.environ.get(name, str(2**28)) for name in ("MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_")}
    return {"CUDA_VISIBLE_DEVICES": visible.split(",")[0], "TOKENIZERS_PARALLELISM": "false", **reuse}
