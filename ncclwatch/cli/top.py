"""Show a running job live: each rank's state and call, and the verdict."""

import argparse
import os
import select
import sys
import termios
import time
import tty
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from ncclwatch.model.errors import EvidenceError
from ncclwatch.model.options import read_options

if TYPE_CHECKING:
    from rich.console import RenderableType

REFRESH_SECONDS = 1.0
ROWS_IN_A_PIPE, WIDTH_IN_A_PIPE = 80, 200
KEYS = "s: sample stacks   h: hide them   q: quit"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "It prints once, and exits, when its output is not a terminal."
    parser.add_argument(
        "path",
        nargs="?",
        type=Path,
        metavar="PATH",
        help="an output folder or a run folder (default: your newest running job on this node)",
    )
    parser.add_argument("--stacks", action="store_true", help="sample this node's stacks at once")
    parser.add_argument("--once", action="store_true", help="print once, on a terminal too")


def run(arguments: argparse.Namespace) -> int:
    from rich.console import Console
    from rich.live import Live

    top = Top(arguments.path)
    if arguments.stacks:
        top.sample()
    console = Console(width=None if sys.stdout.isatty() else WIDTH_IN_A_PIPE)
    if arguments.once or not sys.stdout.isatty() or console.is_dumb_terminal:
        with console.capture() as text:
            console.print(top.screen((console.width, ROWS_IN_A_PIPE), ""))
        print("\n".join(map(str.rstrip, text.get().splitlines())))
        return 0
    first = top.screen(console.size, KEYS)
    with _unbuffered_keys(), Live(first, console=console, screen=True, auto_refresh=False) as live:
        live.refresh()
        while top.is_running and (key := _next_key()) != "q":
            if key == "s":
                top.sample()
            elif key == "h":
                top.stacks_since = None
            live.update(top.screen(console.size, KEYS), refresh=True)
    console.print(top.screen(console.size, ""))
    return 0


class Top:
    def __init__(self, path: Path | None) -> None:
        from ncclwatch.probes.running import running_spools

        self.options, _ = read_options()
        running = list(running_spools(self.options))
        wanted = (path.expanduser() if path else self.options.dir).resolve()
        inside = [folder for folder in running if wanted in (folder, folder.parent)]
        if path is None and not running and not wanted.exists():
            raise EvidenceError(
                "no watched job of yours runs on this node; give its output folder, or use"
                " `ncclwatch attach` on a job that never enabled ncclwatch"
            )
        self.others = len(running) - 1 if path is None else 0
        self.path = next(iter(inside or (running if path is None else ())), wanted)
        self.stacks_since: float | None = None
        self.is_running = True

    def sample(self) -> None:
        from ncclwatch.probes.running import running_spools, sample_stacks

        self.stacks_since = time.time()
        if spool := running_spools(self.options).get(self.path):
            sample_stacks(spool)

    def screen(self, size: tuple[int, int], keys: str) -> "RenderableType":
        from ncclwatch.diagnosis.engine import diagnose
        from ncclwatch.sources.loading import load_job
        from ncclwatch.views.cast import Cast
        from ncclwatch.views.live_table import live_screen

        job = load_job([self.path])
        self.is_running = any(rank.is_live for rank in job.ranks.values())
        notes = [keys] if self.is_running else ["The job has ended."]
        if self.others > 0:
            notes.append(f"This is {self.path}, one of {self.others + 1} jobs on this node.")
        return live_screen(
            Cast(job, diagnose(job)), size, self.stacks_since, "   ".join(filter(None, notes))
        )


@contextmanager
def _unbuffered_keys() -> Iterator[None]:
    if not sys.stdin.isatty():
        yield
        return
    settings = termios.tcgetattr(sys.stdin)
    tty.setcbreak(sys.stdin)
    try:
        yield
    finally:
        termios.tcsetattr(sys.stdin, termios.TCSAFLUSH, settings)


def _next_key() -> str:
    """Nothing, if none is pressed before the next refresh."""
    ready, _, _ = select.select([0] if sys.stdin.isatty() else [], [], [], REFRESH_SECONDS)
    return (os.read(0, 1).decode("latin-1").lower() or "q") if ready else ""
