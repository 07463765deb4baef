"""Diagnose a job from its traces, Flight Recorder dumps or logs."""

import argparse
import os
import sys
from collections.abc import Iterable
from pathlib import Path

import ncclwatch
from ncclwatch.model.errors import EvidenceError
from ncclwatch.views.terminal import printable, shell_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exits 0 for a healthy job, 1 for any other, and 2 for unusable input."
    parser.add_argument(
        "paths",
        nargs="*",
        metavar="PATH",
        help="an output folder, whose newest run is taken; a run folder; traces, dumps or logs,"
        " or a folder of them; or - for a log on standard input"
        " (default: $NCCLWATCH_DIR or ./ncclwatch-traces)",
    )
    parser.add_argument("--json", action="store_true", help="print the verdict as one JSON object")
    parser.add_argument("--html", type=Path, metavar="FILE", help="write the report as one page")
    parser.add_argument("--perfetto", type=Path, metavar="FILE", help="write a trace for Perfetto")


def run(arguments: argparse.Namespace) -> int:
    verdict = ncclwatch.analyze(*arguments.paths)
    print(verdict.to_json() if arguments.json else verdict)
    if arguments.html:
        _write(arguments.html, [verdict.to_html()], arguments.paths, "Open it in a browser.")
    if arguments.perfetto:
        from ncclwatch.views.perfetto import PerfettoTrace

        trace = PerfettoTrace(verdict.job, verdict)
        _write(arguments.perfetto, trace, arguments.paths, f"{trace.cut}Open it in Perfetto.")
    return 0 if verdict.kind == "healthy" else 1


def _write(path: Path, parts: Iterable[str], inputs: list[str], next_step: str) -> None:
    path = path.expanduser()
    try:
        if path.exists() and any(os.path.exists(one) and path.samefile(one) for one in inputs):
            raise EvidenceError(f"{path} is part of the input; write to another file")
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("w", encoding="utf-8") as file:
            file.writelines(parts)
    except OSError as error:
        raise EvidenceError(f"cannot write {path}: {error.strerror}") from None
    print(printable(f"Wrote {shell_path(path)}. {next_step}"), file=sys.stderr)
