"""What the user asked to happen on a verdict: an alert, or the end of a proven hang."""

import json
import os
import signal
import subprocess
import tempfile
import time
from contextlib import suppress

from ncclwatch.model.verdict import Verdict
from ncclwatch.sidecar.output import in_background, say
from ncclwatch.sidecar.watched_rank import WatchedRank
from ncclwatch.trace.spool import Spool
from ncclwatch.views.json_report import render_json

COMMAND_SECONDS = 60
COMMAND_START_SECONDS = 0.5
# Time for a callback to run before its rank is ended, and for a SIGTERM handler after that.
GRACE_SECONDS = 2.0


def alert_message(verdict: Verdict, report: str) -> str:
    return json.dumps(json.loads(render_json(verdict)) | {"report": report})


def alert(spool: Spool, message: str) -> None:
    with suppress(OSError):
        spool.set("verdict", message)
    info = spool.info
    if command := info.command:
        in_background(lambda: _run(command, info.working_folder, message), COMMAND_START_SECONDS)


def _run(command: str, folder: str, message: str) -> None:
    # A file, since the command may outlive the sidecar, and a pipe would end with it.
    with tempfile.TemporaryFile("w+") as given:
        print(message, file=given)
        given.seek(0)
        try:
            subprocess.run(
                command,
                shell=True,
                cwd=folder,
                stdin=given,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                timeout=COMMAND_SECONDS,
                check=True,
            )
        # The command itself is not repeated: it may hold a token.
        except subprocess.CalledProcessError as error:
            say(f"ncclwatch: the on_verdict command exited with code {error.returncode}.")
        except (subprocess.TimeoutExpired, OSError) as error:
            say(f"ncclwatch: the on_verdict command did not finish ({type(error).__name__}).")


def abort(ranks: list[WatchedRank]) -> None:
    say('ncclwatch: this hang cannot resolve, so the ranks are being ended (on_hang="abort").')

    def end_them() -> None:
        for number in (signal.SIGTERM, signal.SIGKILL):
            time.sleep(GRACE_SECONDS)
            for rank in ranks:
                with suppress(ProcessLookupError):
                    if rank.ring.process_alive():
                        os.kill(rank.ring.pid, number)

    in_background(end_them, patience=0)
