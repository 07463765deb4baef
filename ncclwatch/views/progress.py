"""A progress bar on the terminal, for a load that turns out to be long."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

PATIENCE_SECONDS = 0.4
Show = Callable[[int, int], None]


@contextmanager
def progress_bar() -> Iterator[Show]:
    shown_from = time.monotonic() + (PATIENCE_SECONDS if os.isatty(2) else float("inf"))
    bars: list[Show] = []

    def show(done: int, total: int) -> None:
        if time.monotonic() >= shown_from:
            bars[:] = bars or [stack.enter_context(_bar())]
            bars[0](done, total)

    with ExitStack() as stack:
        yield show


@contextmanager
def _bar() -> Iterator[Show]:
    from rich.console import Console
    from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn

    columns = ("Reading", BarColumn(), DownloadColumn(), TimeRemainingColumn())
    console = Console(stderr=True)
    with Progress(*columns, console=console, transient=True, redirect_stdout=False) as progress:
        task = progress.add_task("", total=None)
        yield lambda done, total: progress.update(task, completed=done, total=total or None)
