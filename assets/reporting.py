"""A stage's progress, passed to the run's log and to whoever watches."""

import time
from typing import Protocol

import dagster as dg

from ton_pipeline.job import Event

LOG_SECONDS = 5


class Observer(Protocol):
    def started(self, asset: str) -> None: ...

    def event(self, asset: str, event: Event) -> None: ...

    def finished(self, asset: str, *, computed: bool) -> None: ...


class Reporter:
    def __init__(self, context: dg.AssetExecutionContext, asset: str, observer: Observer | None) -> None:
        self._log, self._asset, self._observer, self._logged = context.log, asset, observer, 0.0
        if observer:
            observer.started(asset)

    def __call__(self, event: Event) -> None:
        if self._observer:
            self._observer.event(self._asset, event)
        if event.total is None:
            self._log.warning(event.text)
        elif event.done == event.total or time.monotonic() - self._logged > LOG_SECONDS:
            self._logged = time.monotonic()
            self._log.info(f"{event.text} {event.done}/{event.total} {event.detail}".strip())

    def finished(self, *, computed: bool) -> None:
        if not computed:
            self._log.info("The store has this output already, so nothing was computed.")
        if self._observer:
            self._observer.finished(self._asset, computed=computed)
