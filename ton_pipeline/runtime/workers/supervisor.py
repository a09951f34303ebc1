"""Runs a stage in processes of its own, so that ending it frees the GPU and leaves nothing behind."""

import contextlib
import functools
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import psutil

from ton_pipeline import machine
from ton_pipeline.errors import TonError
from ton_pipeline.hashing import digest
from ton_pipeline.runtime.job import Job
from ton_pipeline.runtime.workers import devices, ray_cluster

POLL_SECONDS = 0.2


def supervise(job: Job[Any], variables: Mapping[str, str], finished: Callable[[], bool]) -> int | None:
    """Runs the worker until it exits or `finished()` holds, and then ends its whole tree. Returns any exit code."""
    execution = job.placement.execution
    ranks = execution.devices if job.stage.trains and execution.backend == "local" else 1
    command, own = launcher(ranks)
    _log(job).parent.mkdir(parents=True, exist_ok=True)
    with _turn(job) as environment, _log(job).open("wb") as output:
        process = subprocess.Popen(
            [*command, "-m", "ton_pipeline.runtime.workers.worker"],
            stdin=subprocess.PIPE,  # it stays open: each rank ends itself when it closes
            stdout=output,
            stderr=output,
            start_new_session=True,
            env={**environment, **own, **variables},
        )
        with process:
            try:
                while process.poll() is None and not finished():
                    time.sleep(POLL_SECONDS)
                return process.returncode
            finally:
                kill_tree(process.pid)


def crash(job: Job[Any], code: int | None) -> TonError:
    """For a worker that ended without a word."""
    log = _log(job)
    lines = log.read_text(errors="replace").splitlines()
    if code == -signal.SIGKILL or any("(SIGKILL)" in line for line in lines[-12:]):  # as torchrun reports a rank's
        return TonError(f"The stage was killed, most likely for lack of memory. Its log is {log}.")
    tail = "\n".join(([line for line in lines if line.startswith("[rank")] or lines)[-12:])
    return TonError(f"The stage crashed with exit code {code}. Its log is {log}, and ends:\n{tail}")


def launcher(ranks: int) -> tuple[list[str], dict[str, str]]:
    """The command that starts a module as that many ranks, and its variables."""
    safe = {"PYTHONSAFEPATH": "1"}  # a user's file in the current folder must not hide a library
    if ranks == 1:  # one process must not take on a scheduler's ranks
        alone = dict.fromkeys(("WORLD_SIZE", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE"), "1") | {"LOCAL_RANK": "-1"}
        return [sys.executable], safe | alone | {"RANK": "0"}
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    threads = str(max(1, (os.cpu_count() or 1) // ranks))
    loopback = {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
    return [sys.executable, *torchrun], safe | loopback | {"OMP_NUM_THREADS": threads}


def kill_tree(pid: int) -> None:
    """The process's group, and those of its descendants that have left it."""
    with contextlib.suppress(psutil.NoSuchProcess):
        for child in psutil.Process(pid).children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                child.kill()
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)


def end_with_parent() -> None:
    """A process of `multiprocessing` would outlive a parent that is killed."""

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            kill_tree(os.getpid())
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _log(job: Job[Any]) -> Path:
    return job.project.state / "logs" / f"{job.asset}.log"


@contextlib.contextmanager
def _turn(job: Job[Any]) -> Iterator[dict[str, str]]:
    """Waits for the stage's devices and server, and yields its environment."""
    waiting = functools.cache(lambda: job.warn("Waiting for another stage to finish with its device."))
    placement, engine, trains = job.placement, job.params.engine, job.stage.trains
    execution = placement.execution
    environment = os.environ | machine.NO_TELEMETRY | machine.worker_environment() | ray_cluster.environment(execution)
    with contextlib.ExitStack() as stack:
        if engine == "server":  # a stage may load its own weights into the server
            lock = job.project.state / f"server-{digest(placement.server.url)}.lock"
            stack.enter_context(devices.holding({"server": lock}, 1, waiting))
        on_this_machine = execution.backend == "local" or not execution.address  # a stage's own Ray sees only its GPUs
        if on_this_machine and (trains or engine != "server"):
            workers = execution.devices if trains or execution.backend == "ray" else 1
            each = placement.vllm.tensor_parallel if engine == "vllm" and not trains else 1
            count = min(workers * each, len(machine.gpus()))
            gpus = stack.enter_context(devices.turn(job.project, count, waiting))
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
        yield environment
