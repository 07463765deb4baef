"""Check this machine before a launch."""

import argparse
import os
import tempfile
import textwrap
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from ncclwatch.model.options import read_options
from ncclwatch.views.terminal import WIDTH, printable

if TYPE_CHECKING:
    from ncclwatch.probes.checks import Result


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exits 1 if a check fails."
    parser.add_argument(
        "--nproc-per-node",
        "--nproc",
        "-n",
        type=_between(1, 4096),
        metavar="N",
        default=os.environ.get("LOCAL_WORLD_SIZE") or None,
        help="the ranks planned for this node (default: one for each GPU)",
    )
    parser.add_argument(
        "--master-port",
        "--port",
        type=_between(1, 65535),
        metavar="PORT",
        default=os.environ.get("MASTER_PORT") or "29500",
        help="the rendezvous port (default: $MASTER_PORT or 29500)",
    )


def run(arguments: argparse.Namespace) -> int:
    failed = False
    for result in _results(arguments.nproc_per_node, arguments.master_port):
        failed |= result.status == "FAIL"
        print(printable(f"{result.status:<6}{result.name:<14}{result.found}"))
        for line in textwrap.wrap(result.fix, WIDTH - 25):
            print(f"{'':<20}{line}")
    return int(failed)


def _results(planned: int | None, port: int) -> Iterator["Result"]:
    from ncclwatch.probes import checks
    from ncclwatch.sidecar.py_spy import find_py_spy

    seen = checks.visible_gpus()
    gpus = seen if isinstance(seen, list) else []
    ranks = planned or max(len(gpus), 1)
    yield checks.check_gpu_count(gpus, ranks) if isinstance(seen, list) else seen
    yield checks.check_compute_mode(gpus)
    yield checks.check_toolkit(bool(gpus))
    yield checks.check_shared_memory()
    yield checks.check_port(port)
    yield checks.check_py_spy(find_py_spy(read_options()[0].py_spy))
    with tempfile.TemporaryDirectory() as scratch:
        yield checks.check_all_reduce(ranks, len(gpus), Path(scratch, "store"))


def _between(low: int, high: int) -> Callable[[str], int]:
    def number(text: str) -> int:
        if not text.isdecimal() or not low <= int(text) <= high:
            raise argparse.ArgumentTypeError(f"{text!r} is not a number from {low} to {high}")
        return int(text)

    return number
