"""Finds vLLM for the tests. `TON_VLLM_PYTHON` names its interpreter where that is not this one."""

import os
import sys

import pytest

from ton_pipeline import machine

PYTHON = os.environ.get("TON_VLLM_PYTHON") or (machine.has("vllm") and sys.executable)
needs_vllm = pytest.mark.skipif(not PYTHON, reason="it needs vLLM, or TON_VLLM_PYTHON")
