"""Diagnose a job that hangs right now and never enabled ncclwatch."""

import argparse
import sys
from contextlib import suppress
from typing import TYPE_CHECKING

import ncclwatch
from ncclwatch.cli.analyze import tell
from ncclwatch.model.errors import EvidenceError
from ncclwatch.model.options import read_options
from ncclwatch.model.wording import ranks_named
from ncclwatch.views.terminal import printable

if TYPE_CHECKING:
    from ncclwatch.probes.ranks import RankProcess


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Saves its samples in the output folder, and exits as `analyze` does."
    parser.add_argument(
        "pids",
        nargs="*",
        type=int,
        metavar="PID",
        help="the ranks, or any one rank or launcher of the job (default: your job on this node)",
    )
    parser.add_argument("--dir", help="the output folder (default: $NCCLWATCH_DIR)")
    parser.add_argument("--json", action="store_true", help="print the verdict as one JSON object")


def run(arguments: argparse.Namespace) -> int:
    from ncclwatch.probes.attach import attach
    from ncclwatch.probes.ranks import job_of_pids, running_jobs
    from ncclwatch.sidecar.py_spy import find_py_spy

    options, _ = read_options(dir=arguments.dir)
    job, ranks = job_of_pids(arguments.pids) if arguments.pids else _choose(running_jobs())
    try:
        folder = attach(job, ranks, find_py_spy(options.py_spy), options.dir)
    except OSError as error:
        raise EvidenceError(f"cannot save in {options.dir}: {error.strerror}; use --dir") from None
    return tell(ncclwatch.analyze(folder), arguments.json)


def _choose(jobs: dict[str, list["RankProcess"]]) -> tuple[str, list["RankProcess"]]:
    import psutil

    listed = list(jobs.items())
    if not listed:
        raise EvidenceError("no rank of yours runs on this node; give the ranks' pids if one does")
    if len(listed) == 1:
        return listed[0]
    for number, (_, ranks) in enumerate(listed, 1):
        script = ""
        with suppress(psutil.Error):  # only the script: its arguments may hold secrets
            script = next(
                (w for w in psutil.Process(ranks[0].pid).cmdline() if w.endswith(".py")), ""
            )
        which = f"{ranks_named([rank.rank for rank in ranks])} {script}".strip()
        print(printable(f"{number}. {which}: ncclwatch attach {ranks[0].pid}"), file=sys.stderr)
    with suppress(EOFError, ValueError, KeyError):
        if sys.stdin.isatty():
            print("Which job? ", end="", file=sys.stderr, flush=True)
            return dict(enumerate(listed, 1))[int(input())]
    raise EvidenceError(f"{len(listed)} jobs run on this node; choose one of the commands above")
