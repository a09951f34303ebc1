"""The emulation patches torch, and libraries remember whether they saw a GPU, so it runs in processes of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.choosing import overthinker
from tests.helpers import ROOT, made_once


@pytest.mark.parametrize("chosen", ["not stages", "stages and (qwen or gemma)", "stages and not (qwen or gemma)"])
def test_on_an_emulated_cuda_device(chosen, tmp_path, shared, tiny):
    made_once(shared / "overthinker", lambda folder: overthinker.teach(folder, tiny("qwen3")))
    file = Path(__file__).with_name("on_device.py")
    command = [sys.executable, "-m", "pytest", "-n0", "-q", "--tb=short", f"--basetemp={tmp_path}", "-k", chosen, file]
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "SHARED_BY_TESTS": str(shared)}
    environment.pop("PYTEST_XDIST_WORKER", None)
    environment.pop("USE_HUB_KERNELS", None)  # importing our package must set it
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-20_000:] + done.stderr[-5000:]
