"""Brings the fast path's Python warnings to the user. It knows no job, and warns so when a kernel falls back."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

_FAST_PATH = Path(__file__).parents[2] / "packed"


@contextmanager
def fallbacks_to(warn: Callable[[str], None]) -> Iterator[None]:
    """Other warnings stay in the log."""
    show = warnings.showwarning

    def route(message: Warning | str, category: type[Warning], filename: str, *rest: Any) -> None:
        if category is UserWarning and Path(filename).is_relative_to(_FAST_PATH):
            warn(str(message))
        else:
            show(message, category, filename, *rest)

    warnings.showwarning = route  # type: ignore[assignment]
    try:
        yield
    finally:
        warnings.showwarning = show
