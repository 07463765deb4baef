"""Run a command, and watch every Python process of it that becomes a rank."""

import argparse
import os
import sys
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import ncclwatch
from ncclwatch.model.errors import EvidenceError
from ncclwatch.model.options import LAUNCH_VARIABLE, Options, read_options
from ncclwatch.views.terminal import FULL_REPORT, closing_line, printable, render

if TYPE_CHECKING:
    from ncclwatch.trace.spool import Spool

BOOTSTRAP = Path(ncclwatch.__file__).parent / "bootstrap"
LOCAL_RANK_VARIABLES = ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID")
NOT_FOUND, NOT_EXECUTABLE = 127, 126
VERDICT_PATIENCE, OTHER_NODES_PATIENCE = 20.0, 3.0
# Above this, only rank 0's node reads all of a shared folder.
MOST_RANKS_FOR_EVERY_NODE = 256


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "ncclwatch run -- COMMAND..."
    parser.epilog = "Options come from the NCCLWATCH_* variables. It exits as the command does."
    parser.add_argument("command", nargs=argparse.REMAINDER, help="such as: torchrun train.py")


def run(arguments: argparse.Namespace) -> int:
    from ncclwatch.cli.child import end_like, run_transparently
    from ncclwatch.trace.spool import Spool

    command = arguments.command[arguments.command[:1] == ["--"] :]
    if not command:
        raise EvidenceError("give a command, as in `ncclwatch run -- torchrun train.py`")
    options, launch = read_options()[0], os.urandom(4).hex()
    try:
        code = run_transparently(command, _environment(options, launch))
    except OSError as error:
        print(printable(f"ncclwatch: cannot run {command[0]}: {error.strerror}"), file=sys.stderr)
        return NOT_FOUND if isinstance(error, FileNotFoundError) else NOT_EXECUTABLE
    # A scheduler or a container's end would kill the sidecar as soon as we return.
    with suppress(OSError, KeyboardInterrupt):
        for spool in Spool.on_this_node(options.spool_dir):
            if _names_of(launch, [spool]):
                spool.let_sidecar_finish()
    # Where a launcher starts this command for each rank, one of a node is enough.
    if code and all(os.environ.get(name, "0") == "0" for name in LOCAL_RANK_VARIABLES):
        # On a thread, because the output folder may block.
        teller = threading.Thread(target=_tell, args=(options, launch), daemon=True)
        teller.start()
        with suppress(KeyboardInterrupt):
            teller.join(VERDICT_PATIENCE)
    return end_like(code)


def _environment(options: Options, launch: str) -> dict[str, str]:
    from ncclwatch.sidecar.py_spy import find_py_spy

    path = os.pathsep.join(filter(None, (str(BOOTSTRAP), os.environ.get("PYTHONPATH"))))
    ours = {"PYTHONPATH": path, "NCCLWATCH_DIR": str(options.dir), LAUNCH_VARIABLE: launch}
    if py_spy := find_py_spy(options.py_spy):
        ours["NCCLWATCH_PY_SPY"] = py_spy
    return os.environ | ours


def _names_of(launch: str, spools: list["Spool"], saved: Iterable[Path] = ()) -> list[str]:
    """Of the rings and saved traces that this command led to."""
    rings = (ring.path for spool in spools for ring in spool.rings())
    return [path.name for path in (*saved, *rings) if f"-{launch}" in path.name]


def _tell(options: Options, launch: str) -> None:
    try:
        text = _last_words(options, launch)
    except (EvidenceError, OSError) as error:
        text = printable(f"ncclwatch: there is no verdict: {error}")
    with suppress(OSError):
        os.write(2, f"\n{text}\n".encode(errors="replace"))


def _last_words(options: Options, launch: str) -> str:
    from ncclwatch.sources.runs import find_runs

    runs = reversed(find_runs(options.dir, options.spool_dir))
    found = next((one for one in runs if _names_of(launch, one.spools, one.files)), None)
    if found is None:
        where = f"{options.dir}. If its script sets a folder of its own, analyze that."
        return printable(f"ncclwatch: the command failed, and left no rank's trace in {where}")
    closing = closing_line(found.path)
    names = _names_of(launch, found.spools, found.files)
    has_rank_0 = any(name.startswith("rank0-") for name in names)
    if len(found.files) > MOST_RANKS_FOR_EVERY_NODE and not has_rank_0:
        return f"{found.live_verdict() or 'ncclwatch: the job failed.'}\n{closing}"
    deadline = time.monotonic() + OTHER_NODES_PATIENCE
    verdict = ncclwatch.analyze(found.path)
    while any(rank.is_live for rank in verdict.job.ranks.values()) and time.monotonic() < deadline:
        time.sleep(0.3)  # for the other nodes' last save
        verdict = ncclwatch.analyze(found.path)
    if verdict.job.missing_ranks and (live := found.live_verdict()):
        return f"{live}\n{closing}"
    return render(verdict, FULL_REPORT)
