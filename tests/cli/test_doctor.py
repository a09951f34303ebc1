import re
import sys
import tomllib

import pytest
from typer.testing import CliRunner

from tests.engines.vllm_here import PYTHON, needs_vllm
from tests.helpers import ROOT, ton
from ton_pipeline.cli.app import app
from ton_pipeline.stages import STAGES


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setenv("VLLM_CPU_OMP_THREADS_BIND", "nobind")


def passed(output):
    return set(re.findall(r"^  ok +(?:\w+/)?(\w+)", output, re.MULTILINE))


def test_the_version_is_the_packages():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert CliRunner().invoke(app, ["--version"]).output == f"ton {version}\n"


@pytest.mark.parametrize(
    "flags", [[], pytest.param(["--vllm-python", PYTHON], marks=[pytest.mark.slow, pytest.mark.ci, needs_vllm])]
)
def test_every_stage_runs_and_nothing_is_left(project, flags):
    output = ton(project, "doctor", *flags).stdout
    assert passed(output) >= {*STAGES, "dagster", "warehouse", "report"}
    assert re.search(r"torch \d.*transformers \d", output)
    assert "With the engine vllm" in output or not flags
    assert output.endswith("All works.\n")
    assert not list(project.root.glob("ton-doctor-*"))


def test_a_broken_vllm_is_named_with_its_cause_and_the_rest_is_still_checked(project):
    """This vLLM fails as the real one does: a process of its own logs the cause, and it raises something else."""
    (project.root / "vllm.py").write_text(
        "def LLM(**options):\n"
        "    print('(EngineCore) ImportError: libcudart.so.13: cannot open shared object file', flush=True)\n"
        "    raise RuntimeError('Engine core initialization failed. See root cause above.')\n"
    )
    (python := project.root / "python").write_text(
        f'#!/bin/sh\nPYTHONPATH="{project.root}" exec "{sys.executable}" "$@"'
    )
    python.chmod(0o755)
    done = ton(project, "doctor", "--vllm-python", python, check=False)
    with_vllm, without = done.stdout.split("With the engine transformers")
    assert done.returncode == 1
    assert re.search(r"FAILED.*vLLM failed: RuntimeError.*ImportError: libcudart", with_vllm, re.DOTALL)
    assert passed(without) >= set(STAGES)
    assert "Traceback" in next(project.root.glob("ton-doctor-*/doctor.log")).read_text()
