"""How many stages run at once, and the file locks that give each its GPUs or the CPU. A killed process frees them."""

import functools
import os
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from ton_pipeline import machine
from ton_pipeline.project import Project
from ton_pipeline.runtime.experiment.placement import Execution
from ton_pipeline.runtime.workers import ray_cluster

POLL_SECONDS = 0.2


def side_by_side(executions: Iterable[Execution]) -> int:
    """How many stages may run at once: as many as this machine, or the cluster of any of them, has GPUs for."""
    on_ray = [each for each in executions if each.backend == "ray" and each.address and machine.has("ray")]
    gpus_at = functools.cache(ray_cluster.gpus_at)
    return max(1, len(machine.gpus()), *(gpus_at(each.address) // each.devices for each in on_ray))


@contextmanager
def turn(project: Project, gpus: int, waiting: Callable[[], None]) -> Iterator[list[str]]:
    """Yields that many free GPUs, which all of a user's projects share. Without GPUs, a project's stages queue."""
    shared = Path(tempfile.gettempdir(), f"ton-{os.getuid()}")
    locks = {gpu: shared / f"gpu-{machine.gpu_identity(gpu).replace('/', '-')}.lock" for gpu in machine.gpus()}
    with holding(locks or {"": project.state / "cpu.lock"}, gpus if locks else 1, waiting) as held:
        yield held if locks else []


@contextmanager
def holding(locks: dict[str, Path], count: int, waiting: Callable[[], None]) -> Iterator[list[str]]:
    """Takes all `count` at once or none, so that two stages never hold half each."""
    while True:
        with ExitStack() as stack:
            held: list[str] = []
            for name, file in locks.items():
                try:
                    stack.enter_context(FileLock(file, blocking=False))
                except Timeout:
                    continue
                held.append(name)
                if len(held) == count:
                    yield held
                    return
        waiting()
        time.sleep(POLL_SECONDS)
