"""A run's progress on the terminal: bars where it is one, and plain lines in a log."""

from collections.abc import Callable
from types import TracebackType
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TextColumn, TimeRemainingColumn
from rich.text import Text

from ton_pipeline.runtime.job import Event

LINE_SECONDS = 30


def clock(seconds: float) -> str:
    return "{}:{:02}".format(*divmod(round(seconds), 60))


def _time_left(first: tuple[float, Event], at: float, event: Event) -> str:
    """By the pace since the first report, which leaves out the loading and what was done before a resume."""
    done, left = event.done - first[1].done, (event.total or 0) - event.done
    return f", {clock(left * (at - first[0]) / done)} left" if done > 0 and left > 0 else ""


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
        self._tasks: dict[str, tuple[str, TaskID]] = {}
        self._started: dict[str, float] = {}
        self._printed: dict[str, float] = {}
        self._first: dict[str, tuple[float, Event]] = {}
        self.after: Callable[[str], None] = lambda asset: None
        """Is called with each asset that has been computed."""

    def __enter__(self) -> Self:
        self._bars.start()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        self._bars.stop()

    def started(self, asset: str, at: float) -> None:
        self._started[asset] = self._printed[asset] = at
        self._show(asset, "starting", None)

    def event(self, asset: str, event: Event, at: float) -> None:
        if event.total is None:
            self.warn(f"{asset}: {event.text}")
            return
        if asset not in self._first or self._first[asset][1].text != event.text:
            self._first[asset] = at, event
        task = self._show(asset, event.text, event.total)
        self._bars.update(task, completed=event.done, total=event.total, detail=event.detail)
        if not self.console.is_terminal and at - self._printed[asset] > LINE_SECONDS:
            self._printed[asset] = at
            self.console.print(Text(f"  {asset} {event}{_time_left(self._first[asset], at, event)}"))

    def finished(self, asset: str, at: float, *, computed: bool) -> None:
        self._hide(asset)
        took = clock(at - self._started[asset]) if computed else "from the store"
        self.console.print(Text.assemble(("✓ ", "green"), f"{asset}  {took}"))
        if computed:
            self.after(asset)

    def say(self, lines: list[str]) -> None:
        self.console.print(Text("\n".join(f"  {line}" for line in lines)))

    def warn(self, text: str) -> None:
        self.console.print(Text.assemble(("Warning: ", "yellow"), text))

    def _show(self, asset: str, work: str, total: int | None) -> TaskID:
        if asset not in self._tasks or self._tasks[asset][0] != work:
            self._hide(asset)
            self._tasks[asset] = work, self._bars.add_task(f"{asset} {work}", total=total, detail="")
        return self._tasks[asset][1]

    def _hide(self, asset: str) -> None:
        if shown := self._tasks.pop(asset, None):
            self._bars.remove_task(shown[1])
