"""Diagnose a job from its traces, Flight Recorder dumps or logs."""

import argparse

import ncclwatch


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


def run(arguments: argparse.Namespace) -> int:
    verdict = ncclwatch.analyze(*arguments.paths)
    print(verdict.to_json() if arguments.json else verdict)
    return 0 if verdict.kind == "healthy" else 1
