"""A run's progress on the terminal: bars where it is one, and plain lines in a log."""

import time
from collections.abc import Callable
from types import TracebackType
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TextColumn, TimeRemainingColumn
from rich.text import Text

from ton_pipeline.job import Event

LINE_SECONDS = 30


class Display:
    def __init__(self) -> None:
        self.console = Console(stderr=True, soft_wrap=True)
        self._bars = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(20),
            MofNCompleteColumn(),
            TimeRemainingColumn(),
            TextColumn("{task.fields[detail]}", markup=False),
            console=self.console,
            transient=True,
            refresh_per_second=2,
            speed_estimate_period=300,
            disable=not self.console.is_terminal,
        )
        self._task: tuple[str, TaskID] | None = None
        self._started = self._printed = time.monotonic()
        self.after: Callable[[str], None] = lambda asset: None
        """Is called with each asset that has been computed."""

    def __enter__(self) -> Self:
        self._bars.start()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        self._bars.stop()

    def started(self, asset: str) -> None:
        self._started = self._printed = time.monotonic()
        self._show(f"{asset} starting", None)

    def event(self, asset: str, event: Event) -> None:
        if event.total is None:
            self.warn(f"{asset}: {event.text}")
            return
        label = f"{asset} {event.text}"
        self._bars.update(self._show(label, event.total), completed=event.done, total=event.total, detail=event.detail)
        if not self.console.is_terminal and time.monotonic() - self._printed > LINE_SECONDS:
            self._printed = time.monotonic()
            self.console.print(Text(f"  {label} {event.done}/{event.total} {event.detail}"))

    def finished(self, asset: str, *, computed: bool) -> None:
        minutes, seconds = divmod(round(time.monotonic() - self._started), 60)
        self.console.print(
            Text.assemble(("✓ ", "green"), asset, f"  {minutes}:{seconds:02}" if computed else "  from the store")
        )
        if computed:
            self.after(asset)

    def say(self, lines: list[str]) -> None:
        self.console.print(Text("\n".join(f"  {line}" for line in lines)))

    def warn(self, text: str) -> None:
        self.console.print(Text.assemble(("Warning: ", "yellow"), text))

    def _show(self, label: str, total: int | None) -> TaskID:
        if self._task is None or self._task[0] != label:
            if self._task:
                self._bars.remove_task(self._task[1])
            self._task = label, self._bars.add_task(label, total=total, detail="")
        return self._task[1]
