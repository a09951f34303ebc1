"""Runs a run's stages. Dagster asks for them one by one; with several GPUs, each starts as soon as its parents end."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Self

from ton_pipeline import machine
from ton_pipeline.errors import TonError
from ton_pipeline.job import Event
from ton_pipeline.pipeline.materialize import materialize
from ton_pipeline.pipeline.plan import Node
from ton_pipeline.project import Project
from ton_pipeline.store.artifacts import Artifact

Result = tuple[Artifact, bool]
STOP_SECONDS = 10


class Scheduler:
    def __init__(self, project: Project) -> None:
        self.project, self._stop = project, threading.Event()
        self.checked = False
        """A stage has been asked for, so the run is past its preflight."""
        self._started: dict[Node, tuple[Future[Result], queue.SimpleQueue[Event | None]]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        wait([result for result, _ in self._started.values()], STOP_SECONDS)

    def materialize(self, node: Node, run: list[Node], report: Callable[[Event], None]) -> Result:
        """`run` lists all of the run's nodes, with parents first."""
        self.checked = True
        if len(machine.gpus()) < 2:
            return materialize(self.project, node, report)
        for each in run:
            if each not in self._started:
                self._started[each] = Future(), queue.SimpleQueue()
                threading.Thread(target=self._work, args=[each], daemon=True).start()
        result, events = self._started[node]
        while event := events.get():
            report(event)
        return result.result()

    def _work(self, node: Node) -> None:
        result, events = self._started[node]
        try:
            for parent in filter(self._started.__contains__, node.parents.values()):
                self._started[parent][0].result()
            if self._stop.is_set():
                raise TonError("It was interrupted.")
            result.set_result(materialize(self.project, node, events.put, stop=self._stop))
        except BaseException as error:
            result.set_exception(error)
        events.put(None)
