"""Diagnose a job from its traces, Flight Recorder dumps or logs."""

import argparse
import atexit
import gc
import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import ncclwatch
from ncclwatch.model.collector import no_garbage_collection
from ncclwatch.model.errors import EvidenceError
from ncclwatch.views.terminal import printable, shell_path

if TYPE_CHECKING:
    from ncclwatch.views.report import Report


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


@no_garbage_collection()
def run(arguments: argparse.Namespace) -> int:
    atexit.register(gc.freeze)  # or Python would walk a large job several times on its way out
    outputs = [path.expanduser() for path in (arguments.html, arguments.perfetto) if path]
    _check_outputs(outputs, arguments.paths)
    verdict = ncclwatch.analyze(*arguments.paths)
    code = tell(verdict, arguments.json)
    if arguments.html:
        _write(arguments.html, [verdict.to_html()], "Open it in a browser.")
    if arguments.perfetto:
        from ncclwatch.views.perfetto import PerfettoTrace

        trace = PerfettoTrace(verdict.job, verdict)
        _write(arguments.perfetto, trace, f"{trace.cut}Open it in Perfetto.")
    return code


def tell(verdict: "Report", as_json: bool) -> int:
    """Print it, and return the exit code."""
    print(verdict.to_json() if as_json else verdict)
    return 0 if verdict.kind == "healthy" else 1


def _check_outputs(outputs: list[Path], paths: list[str]) -> None:
    from ncclwatch.sources.files import STANDARD_INPUT
    from ncclwatch.sources.inputs import sort_inputs
    from ncclwatch.sources.runs import LIVE_VERDICT

    if len(set(map(_identity, outputs))) < len(outputs):
        raise EvidenceError(f"--html and --perfetto both name {outputs[0]}; give two files")
    if existing := [path for path in outputs if os.path.isfile(path)]:
        inputs = sort_inputs(paths)
        files = [Path("/dev/stdin") if file == STANDARD_INPUT else file for file in inputs.files]
        files += [folder / LIVE_VERDICT for run in inputs.runs for folder in run.folders]
        read = set(map(_identity, files))
        if clash := next((path for path in existing if _identity(path) in read), None):
            raise EvidenceError(f"{clash} is part of the input; write to another file")


def _identity(path: Path) -> object:
    """Equal for all the names of one file, even of one that is yet to be written."""
    with suppress(OSError):
        status = path.stat()
        return status.st_dev, status.st_ino
    return os.path.realpath(path)


def _write(path: Path, parts: Iterable[str], next_step: str) -> None:
    path = path.expanduser()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("w", encoding="utf-8") as file:
            file.writelines(parts)
    except OSError as error:
        raise EvidenceError(f"cannot write {path}: {error.strerror}") from None
    print(printable(f"Wrote {shell_path(path)}. {next_step}"), file=sys.stderr)
