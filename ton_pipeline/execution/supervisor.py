"""Runs a stage in processes of its own, so that ending it frees the GPU and leaves nothing behind."""

import contextlib
import functools
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import psutil

from ton_pipeline import machine
from ton_pipeline.errors import TonError
from ton_pipeline.execution import devices, ray_cluster
from ton_pipeline.experiment.placement import Execution, Server, Vllm
from ton_pipeline.hashing import digest
from ton_pipeline.job import Event, Figures, Job

Process = subprocess.Popen[bytes]


def run_in_worker(module: str, job: Job, log: Path, *, trains: bool, stop: threading.Event) -> Figures:
    """The libraries' output goes to `log`. Events arrive through a file, which Ray's workers can reach too."""
    execution = job.placed(Execution)
    ranks = execution.devices if trains and execution.backend == "local" else 1
    log.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        environment = stack.enter_context(_turn(job, trains, stop))
        output = stack.enter_context(log.open("wb"))
        events = stack.enter_context(tempfile.NamedTemporaryFile("r", dir=log.parent, prefix=".", suffix=".draft"))
        order = {"module": module, "trains": trains, "events": events.name, "job": job.as_json()}
        processes = [stack.enter_context(_worker(order, environment | own, output)) for own in _rank_variables(ranks)]
        for message in _messages(processes, events, stop):
            if "figures" in message:
                return dict(message["figures"])
            if "error" in message:
                raise TonError(message["error"])
            job.report(Event(**message))
        code = next((process.returncode for process in processes if process.returncode), 0)
    if code == -signal.SIGKILL:
        raise TonError(f"The stage was killed, most likely for lack of memory. Its log is {log}.")
    tail = "\n".join(log.read_text(errors="replace").splitlines()[-12:])
    raise TonError(f"The stage crashed with exit code {code}. Its log is {log}, and ends:\n{tail}")


@contextlib.contextmanager
def _turn(job: Job, trains: bool, stop: threading.Event) -> Iterator[dict[str, str]]:
    """Waits for the stage's devices and server, and yields its environment."""
    warn = functools.cache(lambda: job.warn("Waiting for another stage to finish with its device."))

    def waiting() -> None:
        _end_if(stop)
        warn()

    execution = job.placed(Execution)
    environment = os.environ | machine.NO_TELEMETRY | machine.worker_environment() | ray_cluster.environment(execution)
    with contextlib.ExitStack() as stack:
        if job.engine == "server":  # a stage may load its own weights into the server
            lock = job.project.state / f"server-{digest(job.placed(Server).url)}.lock"
            stack.enter_context(devices.holding({"server": lock}, 1, waiting))
        if execution.backend == "local" and (trains or job.engine != "server"):
            count = execution.devices if trains else job.placed(Vllm).tensor_parallel if job.engine == "vllm" else 1
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(
                stack.enter_context(devices.turn(job.project, count, waiting))
            )
        yield environment


def _rank_variables(ranks: int) -> list[dict[str, str]]:
    """What torchrun would set, and accelerate reads. One process must not take on a scheduler's ranks."""
    if ranks == 1:
        return [dict.fromkeys(("WORLD_SIZE", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE"), "1") | {"LOCAL_RANK": "-1"}]
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    shared = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": port,
        "WORLD_SIZE": ranks,
        "LOCAL_WORLD_SIZE": ranks,
        "GLOO_SOCKET_IFNAME": socket.if_indextoname(1),
        "OMP_NUM_THREADS": max(1, (os.cpu_count() or 1) // ranks),
    }
    return [{k: str(v) for k, v in (shared | {"RANK": rank, "LOCAL_RANK": rank}).items()} for rank in range(ranks)]


@contextlib.contextmanager
def _worker(order: dict[str, Any], environment: dict[str, str], output: IO[bytes]) -> Iterator[Process]:
    command = [sys.executable, "-P", "-m", "ton_pipeline.execution.worker"]
    process = subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=output, stderr=output, start_new_session=True, env=environment
    )
    assert process.stdin
    try:
        process.stdin.write(json.dumps(order).encode() + b"\n")
        process.stdin.flush()  # it stays open: the worker ends itself when it closes
        yield process
    finally:
        kill_tree(process.pid)
        process.wait()
        process.stdin.close()


def kill_tree(pid: int) -> None:
    """The process's group, and those of its descendants that have left it."""
    with contextlib.suppress(psutil.NoSuchProcess):
        for child in psutil.Process(pid).children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                child.kill()
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)


def _messages(processes: list[Process], events: IO[str], stop: threading.Event) -> Iterator[dict[str, Any]]:
    """Until the first rank ends, or any fails."""
    unfinished, running = "", True
    while running:
        _end_if(stop)
        time.sleep(devices.POLL_SECONDS)
        running = processes[0].poll() is None and not any(process.poll() for process in processes)
        *lines, unfinished = (unfinished + events.read()).split("\n")
        yield from map(json.loads, lines)


def _end_if(stop: threading.Event) -> None:
    if stop.is_set():
        raise TonError("It was interrupted.")
