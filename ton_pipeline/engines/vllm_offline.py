"""vLLM's offline engine, in a process of its own, which may belong to another Python environment."""

import contextlib
import json
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

from ton_pipeline import machine
from ton_pipeline.engines.remote import Call, RemoteEngine, Reply
from ton_pipeline.errors import TonError
from ton_pipeline.models.loading import is_adapter
from ton_pipeline.models.prompter import Prompter

# vLLM makes a process group of its own, and must not join the trainer's.
_TRAINERS = re.compile(r"(LOCAL_|NODE_|GROUP_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|TORCHELASTIC_.*")


def vllm_environment(gpus: list[str] | None = None) -> dict[str, str]:
    """The variables of a process that runs vLLM, which keep it on loopback. `gpus` narrows the visible ones."""
    inherited = {name: value for name, value in os.environ.items() if not _TRAINERS.fullmatch(name)}
    narrowed = {"CUDA_VISIBLE_DEVICES": ",".join(gpus)} if gpus else {}
    return {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"} | inherited | machine.NO_TELEMETRY | narrowed


class VllmEngine(RemoteEngine):
    def __init__(self, prompter: Prompter, python: str | None, options: dict[str, Any], gpus: list[str] | None) -> None:
        """`options` are those of `vllm.LLM`."""
        super().__init__(prompter)
        replies, write_end = os.pipe()  # vLLM logs to standard output
        self._replies = os.fdopen(replies, encoding="utf-8")
        self._process = subprocess.Popen(
            [python or sys.executable, "-P", str(Path(__file__).with_name("vllm_process.py")), str(write_end)],
            stdin=subprocess.PIPE,
            pass_fds=[write_end],
            text=True,
            env=vllm_environment(gpus),
        )
        os.close(write_end)
        self._ask("start", options=options)

    def use(self, checkpoint: Path) -> None:
        self._ask("use", folder=str(checkpoint), adapter=is_adapter(checkpoint))

    def sleep(self) -> None:
        self._ask("sleep")

    def wake(self) -> None:
        self._ask("wake")

    def forget(self) -> None:
        self._ask("forget")

    def close(self) -> None:
        with contextlib.suppress(BrokenPipeError, ValueError):
            self._process.communicate()
        self._replies.close()

    def _call(self, calls: list[Call]) -> list[Reply]:
        return [Reply(**reply) for reply in self._ask("generate", calls=list(map(self._message, calls)))]

    def _ask(self, action: str, **arguments: Any) -> Any:
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps([action, arguments]), file=self._process.stdin, flush=True)
        reply = json.loads(self._replies.readline() or '{"error": "its process ended"}')
        if "error" in reply:
            raise TonError(
                f"vLLM failed: {reply['error']}\nIts log is in .ton/logs. Short of memory, change `vllm.gpu_memory`. "
                "The stage's `engine: transformers` does without vLLM."
            )
        return reply["result"]
