"""A progress bar on the terminal, for a load that turns out to be long."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress

PATIENCE_SECONDS = 0.4


@contextmanager
def progress_bar() -> Iterator[Callable[[int, int], None]]:
    shown_from = time.monotonic() + (PATIENCE_SECONDS if os.isatty(2) else float("inf"))

    @cache
    def bar() -> "Progress":
        return stack.enter_context(_new_bar())

    def show(done: int, total: int) -> None:
        if time.monotonic() >= shown_from:
            bar().update(bar().task_ids[0], completed=done, total=total or None)

    with ExitStack() as stack:
        yield show


def _new_bar() -> "Progress":
    from rich.console import Console
    from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn

    columns = ("Reading", BarColumn(), DownloadColumn(), TimeRemainingColumn())
    bar = Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
    bar.add_task("", total=None)
    return bar
