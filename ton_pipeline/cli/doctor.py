"""`ton doctor`: runs a tiny random model through every stage on this machine, and prints text for a bug report."""

import functools
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from ton_pipeline import machine
from ton_pipeline.capacity.preflight import preflight
from ton_pipeline.errors import TonError, advice_for
from ton_pipeline.project import Project
from ton_pipeline.results.publishing import publish
from ton_pipeline.runtime.job import Event
from ton_pipeline.runtime.materialize import materialize
from ton_pipeline.runtime.planner import plan_project
from ton_pipeline.runtime.workers import devices
from ton_pipeline.runtime.workers.notices import fallbacks_to
from ton_pipeline.stages import STAGES
from ton_pipeline.stages.baseline import with_pinned_baseline

PACKAGES = ("ton-pipeline", "torch", "transformers", "trl", "peft", "dagster", "duckdb", "vllm", "ray", "bitsandbytes")
VLLM_PACKAGES = ("vllm", "torch", "transformers")
_VERSIONS = """
import importlib.metadata, sys
for name in sys.argv[1:]:
    found = next(iter(importlib.metadata.distributions(name=name)), None)
    print(name, found.version if found else "missing")
"""
_ERROR = re.compile(r"[\w.]*(?:Error|Exception): .+")

Say = Callable[[str], None]


def run_doctor(vllm_python: Path | None) -> None:
    """Raises if anything fails. Where vLLM fails, the stages run again without it, to show whether the rest does."""
    os.environ.update(machine.QUIET | {"HF_HUB_OFFLINE": "1"})
    os.environ.setdefault("VLLM_CPU_KVCACHE_SPACE", "1")  # in GB. A CPU build would take its whole share of memory.
    folder = Path(tempfile.mkdtemp(prefix="ton-doctor-")).resolve()
    project, log = Project(folder), folder / "doctor.log"
    with _output_to(log) as say:
        _describe_machine(vllm_python, say)
        with devices.turn(project, 1, functools.cache(lambda: say("Waiting for a free GPU."))) as gpus:
            os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
            engine = "vllm" if vllm_python else machine.best_engine()
            works = _examine(project, engine, vllm_python, log, say)
            if not works and engine == "vllm":
                _examine(project, "transformers", None, log, say)
    if not works:
        raise TonError(f"A step failed. The whole log is {log}.")
    shutil.rmtree(folder)
    print("All works.")


def _describe_machine(vllm_python: Path | None, say: Say) -> None:
    say(f"Python {platform.python_version()} on {platform.platform()}, with {os.cpu_count()} cores")
    say(f"Packages: {_versions(Path(sys.executable), PACKAGES)}")
    if vllm_python:
        say(f"With --vllm-python: {_versions(vllm_python, VLLM_PACKAGES)}")
    say(f"Device: {', '.join(machine.gpu_descriptions()) or 'the CPU'}, in {machine.best_precision()}")


def _versions(python: Path, packages: tuple[str, ...]) -> str:
    try:
        asked = subprocess.run([python, "-P", "-c", _VERSIONS, *packages], capture_output=True, text=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        return f"{python} does not run as a Python interpreter"
    return ", ".join(asked.stdout.splitlines())


def _examine(project: Project, engine: str, vllm_python: Path | None, log: Path, say: Say) -> bool:
    """Runs each step, says how it went, and stops at the first that fails."""
    say(f"\nWith the engine {engine}:")
    fallbacks: dict[str, None] = {}

    def report(event: Event) -> None:
        if "falls back" in event.text:  # the other warnings are about a model that has learned nothing
            fallbacks.setdefault(event.text)

    step, start, logged = "setup", time.monotonic(), log.stat().st_size
    try:
        with fallbacks_to(fallbacks.setdefault):
            for step, work in _steps(project, engine, vllm_python, report):
                work()
                say(f"  ok      {step:24}{time.monotonic() - start:4.0f} s")
                start, logged = time.monotonic(), log.stat().st_size
    except Exception as error:
        say(f"  FAILED  {step}")
        for line in _causes(error, project, log.read_bytes()[logged:].decode(errors="replace")):
            say(f"          {line}")
        traceback.print_exc()
        return False
    finally:
        for fallback in filter(None, [machine.missing_vllm_warning(), *fallbacks]):
            say(f"  Fell back: {fallback}")
    return True


def _steps(
    project: Project, engine: str, vllm_python: Path | None, report: Callable[[Event], None]
) -> Iterator[tuple[str, Callable[[], object]]]:
    """The stages share this process and one start of vLLM, since a start takes far longer than their work."""
    yield "model", lambda: _write_project(project, engine, vllm_python)
    from ton_pipeline.engines.factory import RequestLimits, one_vllm
    from ton_pipeline.results.report.page import write_report

    nodes = with_pinned_baseline(plan_project(project, STAGES), "doctor").nodes_of("doctor")
    yield "dagster", lambda: _run_the_dataset_on_dagster(project)
    yield "preflight", lambda: preflight(project, nodes)
    with one_vllm() as vllm:
        vllm.reserve(RequestLimits(tokens=1024, images=1))
        for node in nodes:
            yield node.asset.removeprefix("doctor/"), functools.partial(materialize, project, node, report)
    yield "warehouse", lambda: publish(project)
    yield "report", lambda: write_report(project, "doctor")


def _write_project(project: Project, engine: str, vllm_python: Path | None) -> None:
    from ton_pipeline.bench.random_qwen import save_random_qwen

    sizes: dict[str, Any] = {"width": 128, "vision_width": 64, "head": 64}  # vLLM has no kernels for narrower heads
    save_random_qwen(project.root / "model", "qwen3_vl", template="qwen3_5_think", think_tokens=True, **sizes)
    experiment = yaml.safe_load(Path(__file__).with_name("doctor.yaml").read_text(encoding="utf-8"))
    for section in ("thoughts", "grpo", "evaluate"):
        experiment.setdefault(section, {})["engine"] = engine
    experiment["vllm"]["python"] = vllm_python and str(vllm_python.absolute())
    (file := project.root / "experiments" / "doctor.yaml").parent.mkdir(exist_ok=True)
    file.write_text(yaml.safe_dump(experiment), encoding="utf-8")


def _run_the_dataset_on_dagster(project: Project) -> None:
    ton = [sys.executable, "-P", "-c", "from ton_pipeline.cli.app import main; main()"]
    if subprocess.run([*ton, "run", "doctor", "--until", "dataset"], cwd=project.root, check=False).returncode:
        raise TonError("`ton run` failed.")


def _causes(error: Exception, project: Project, logged: str) -> list[str]:
    """The error, and the first few that the step logged. vLLM's own often says only that one of its processes died."""
    message = advice_for(error, project.root) or f"{type(error).__name__}: {error}"
    first_line = message.partition("\n")[0]
    others = dict.fromkeys(found for found in _ERROR.findall(logged) if found not in first_line)
    return [first_line, *(f"In the log: {each[:300]}" for each in list(others)[:3])]


@contextmanager
def _output_to(log: Path) -> Iterator[Say]:
    """Sends all output to the log, also that of other processes, and yields a function that prints as before."""
    with open(os.dup(1), "w", encoding="utf-8") as out, open(os.dup(2), "wb") as errors, log.open("ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
        try:
            yield functools.partial(print, file=out, flush=True)
        finally:
            sys.stdout.flush()
            os.dup2(out.fileno(), 1)
            os.dup2(errors.fileno(), 2)
