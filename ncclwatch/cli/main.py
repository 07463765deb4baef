"""Parse the command line, and turn errors into one line."""

import argparse
import io
import os
import sys
from collections.abc import Sequence

from ncclwatch.cli import analyze, attach, demo, doctor, run, top
from ncclwatch.model.errors import EvidenceError
from ncclwatch.views.terminal import printable

UNUSABLE_INPUT, INTERRUPTED = 2, 130


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="ncclwatch", description="Find the rank that hangs a distributed PyTorch job."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in (run, analyze, top, attach, doctor, demo):
        name, summary = command.__name__.rpartition(".")[2], command.__doc__
        subparser = commands.add_parser(name, help=summary, description=summary)
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run)
    arguments = parser.parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
    try:
        return int(arguments.run(arguments))
    except EvidenceError as error:
        print(printable(f"ncclwatch: {error}"), file=sys.stderr)
        return UNUSABLE_INPUT
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:  # as under `| head`; Python would complain again when it flushes
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
