"""vLLM for `ton serve`. Unlike the stages' engine it takes calls from many threads, and batches them as they come."""

import contextlib
import json
import os
import subprocess
import sys
import threading
import uuid
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from ton_pipeline.data.limits import MAX_IMAGES
from ton_pipeline.engines.remote import Call, RemoteEngine, Reply
from ton_pipeline.engines.vllm_offline import vllm_environment
from ton_pipeline.errors import TonError
from ton_pipeline.runtime.workers.supervisor import kill_tree
from ton_pipeline.serving.loading import Export

ENDED = "vLLM has ended, and its log above says why."


class AsyncVllmEngine(RemoteEngine):
    """Its process is reached through pipes alone, so no request can go round the checks. It ends with this one."""

    def __init__(self, export: Export, weights: Path, python: Path | None, flags: list[str]) -> None:
        """`flags` are the user's own for vLLM's engine."""
        super().__init__(export.prompter)
        replies, write_end = os.pipe()  # vLLM logs to standard output
        script = [python.absolute() if python else sys.executable, "-P", Path(__file__).with_name("vllm_process.py")]
        self._process = subprocess.Popen(
            [*map(str, script), str(write_end), *_flags(export, weights), *flags],
            stdin=subprocess.PIPE,
            pass_fds=[write_end],
            text=True,
            env=vllm_environment(),
            start_new_session=True,  # after Ctrl-C it must still finish the requests that are in progress
        )
        os.close(write_end)
        self._replies, self._sending = os.fdopen(replies, encoding="utf-8"), threading.Lock()
        self._waiting: dict[str, SimpleQueue[dict[str, Any]]] = {}
        self.ended = threading.Event()

    def wait_until_ready(self) -> None:
        if not (context := self._replies.readline()):
            raise TonError("vLLM did not start, and its log above says why. `--engine transformers` does without it.")
        self.prompter.context = min(self.prompter.context, int(context))
        threading.Thread(target=self._hand_out_replies, daemon=True).start()

    def close(self) -> None:
        with contextlib.suppress(BrokenPipeError, subprocess.TimeoutExpired):
            self._process.communicate(timeout=10)
        kill_tree(self._process.pid)

    def _call(self, calls: list[Call]) -> list[Reply]:
        replies = [queue.get() for queue in list(map(self._send, calls))]
        if errors := [reply["error"] for reply in replies if "error" in reply]:
            raise TonError(f"vLLM failed: {errors[0]}")
        return [Reply(**reply) for reply in replies]

    def _send(self, call: Call) -> SimpleQueue[dict[str, Any]]:
        name, message = uuid.uuid4().hex, self._message(call)
        with self._sending:
            if self.ended.is_set():
                raise TonError(ENDED)
            queue = self._waiting[name] = SimpleQueue()
            with contextlib.suppress(BrokenPipeError):
                print(json.dumps([name, message]), file=self._process.stdin, flush=True)
        return queue

    def _hand_out_replies(self) -> None:
        with contextlib.suppress(ValueError):  # a line that its end cut short
            for name, reply in map(json.loads, self._replies):
                self._waiting.pop(name).put(reply)
        with self._sending:
            self.ended.set()
            for queue in self._waiting.values():
                queue.put({"error": "its process ended"})


def _flags(export: Export, weights: Path) -> list[str]:
    flags = [
        f"--model={weights}",
        f"--dtype={export.precision}",  # vLLM would halve float32
        "--max-model-len=auto",
        "--generation-config=vllm",  # each call has all its sampling settings
        *["--trust-remote-code"] * export.trust,
    ]
    if export.prompter.sees:
        flags.append(f"--mm-processor-kwargs={json.dumps(export.prompter.image_options)}")
        flags.append(f"--limit-mm-per-prompt={json.dumps({'image': MAX_IMAGES, 'video': 0})}")
    return flags
