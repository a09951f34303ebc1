"""A stage's progress and warnings, as lines of the run's log."""

import logging
import time

from ton_pipeline.runtime.job import Event

SECONDS = 2
"""Between two lines on the same work. Its first and its last are always written."""


class Reporter:
    def __init__(self, log: logging.Logger) -> None:
        self._log, self._text, self._logged = log, "", 0.0

    def __call__(self, event: Event) -> None:
        if event.total is None:
            self._log.warning(str(event))
        elif event.text != self._text or event.done == event.total or time.monotonic() - self._logged > SECONDS:
            self._text, self._logged = event.text, time.monotonic()
            self._log.info(str(event))
