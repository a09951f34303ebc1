"""Runs a stage in a process group of its own, so that ending it frees the GPU and leaves nothing behind."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from filelock import FileLock, Timeout

from ton_pipeline import machine
from ton_pipeline.errors import TonError
from ton_pipeline.job import Event, Figures, Job

POLL_SECONDS = 0.2


def run_in_worker(module: str, job: Job, log: Path) -> Figures:
    """The libraries' output goes to `log`. The worker's events arrive through a file."""
    order = {
        "module": module,
        "project": str(job.project.root),
        "params": job.params,
        "inputs": {name: str(folder) for name, folder in job.inputs.items()},
        "out": str(job.out),
        "placement": job.placement,
    }
    log.parent.mkdir(parents=True, exist_ok=True)
    with _turn(job), log.open("wb") as output, tempfile.NamedTemporaryFile("r", encoding="utf-8") as events:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "ton_pipeline.pipeline.worker", events.name],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
            env=os.environ | machine.NO_TELEMETRY | machine.worker_environment(),
        )
        assert process.stdin
        try:
            process.stdin.write(json.dumps(order).encode() + b"\n")
            process.stdin.flush()  # it stays open: the worker ends itself when it closes
            for message in _messages(process, events):
                if "figures" in message:
                    return dict(message["figures"])
                if "error" in message:
                    raise TonError(message["error"])
                job.report(Event(**message))
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            process.stdin.close()
    if process.returncode == -signal.SIGKILL:
        raise TonError(f"The stage was killed, most likely for lack of memory. Its log is {log}.")
    tail = "\n".join(log.read_text(errors="replace").splitlines()[-12:])
    raise TonError(f"The stage crashed with exit code {process.returncode}. Its log is {log}, and ends:\n{tail}")


@contextlib.contextmanager
def _turn(job: Job) -> Iterator[None]:
    """A project's stages take turns on the GPU, or the cores. A killed holder's file lock frees itself."""
    lock = FileLock(job.project.state / "device.lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        job.warn("Waiting for another run of this project to finish its stage.")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def _messages(process: subprocess.Popen[bytes], events: IO[str]) -> Iterator[dict[str, Any]]:
    unfinished, running = "", True
    while running:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(POLL_SECONDS)
            running = False
        *lines, unfinished = (unfinished + events.read()).split("\n")
        yield from map(json.loads, lines)
