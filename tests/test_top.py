"""`ncclwatch top` and the progress bar, in a pipe and on a terminal."""

import os
import pty
import re
import subprocess
import sys
import termios
from contextlib import contextmanager, suppress

import pytest
from rich.console import Console

import ncclwatch
from ncclwatch.cli.main import main
from ncclwatch.views.cast import Cast
from ncclwatch.views.live_table import live_screen
from tests.gallery import faulty_job
from tests.harness import REPOSITORY, until
from tests.jobs import watched

COLOUR = re.compile(r"\x1b\[[\d;]*?\b(3[0-8]|9[0-7])[\d;]*m")


@contextmanager
def on_a_terminal(*arguments, **environment):
    """Yield the process, the keyboard, and a function that returns all its output so far."""
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (30, 120)) if hasattr(termios, "tcsetwinsize") else None
    os.set_blocking(ours, False)
    env = {k: v for k, v in os.environ.items() if k != "NO_COLOR"} | {"TERM": "xterm-256color"}
    seen = bytearray()

    def output():
        with suppress(OSError):
            while data := os.read(ours, 1 << 16):
                seen.extend(data)
        return seen.decode(errors="replace")

    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    with subprocess.Popen(
        [sys.executable, *arguments], env=env | environment, **streams
    ) as process:
        try:
            yield process, ours, output
            assert termios.tcgetattr(theirs)[3] & termios.ECHO
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)


def printed_once(capsys, *arguments):
    assert main(["top", *map(str, arguments)]) == 0
    text = capsys.readouterr().out
    assert "\x1b" not in text
    return text


def test_a_pipe_gets_one_table_of_a_job_that_runs_and_then_hangs(launch, capsys, monkeypatch):
    job = launch(watched.steps_then_hangs, ranks=3)
    job.result(0)
    monkeypatch.setenv("NCCLWATCH_DIR", "elsewhere")
    row = re.compile(r"(?m)^\d +\S+ +(?:working|in a call|CULPRIT) +\S+ m?s +([\d.]+) ")

    def shows_every_rate():
        text = printed_once(capsys)
        return "all_reduce" in text and [0 < float(r) < 55 for r in row.findall(text)] == [True] * 3

    until(shows_every_rate, lambda: printed_once(capsys))

    job.release()
    job.wait_for_log("Full report")
    text = printed_once(capsys, job.output, "--stacks")
    assert text.startswith("Rank 1 is holding up 2 ranks (straggler)")
    assert re.findall(r"(?m)^\d +\S+ +(\w+)", text) == ["waiting", "CULPRIT", "waiting"]
    assert re.search(r"(?m)^  rank 1: .*ask_silent_server", text), text

    job.kill()
    assert "The job has ended." in printed_once(capsys, job.output)


@pytest.mark.parametrize("no_color", ["", "1"])
def test_a_terminal_gets_a_live_table_and_stacks_on_request(launch, no_color):
    job = launch(watched.steps_then_hangs, ranks=3)
    job.result(0)
    setting = {"NO_COLOR": no_color} if no_color else {}
    with on_a_terminal("-m", "ncclwatch", "top", **setting) as (top, keyboard, output):
        # A rank that is starved of CPU is rightly called slow.
        until(lambda: "No hang so far" in output() or "(slow" in output(), output)

        def shows_stacks():
            asked = output().count("Stacks, asked for")
            os.write(keyboard, b"s")
            until(lambda: output().count("Stacks, asked for") > asked, output)
            return "ranks 0-2: " in output()

        until(shows_stacks, output)
        job.release()
        until(lambda: "(straggler" in output() and "CULPRIT" in output(), output)
        os.write(keyboard, b"q")
        until(lambda: output() and top.poll() is not None, output)
        assert (top.returncode, bool(COLOUR.search(output()))) == (0, not no_color)


def test_no_job_is_one_line(capsys):
    assert main(["top"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "no watched job" in line


def test_a_large_job_fits_the_screen_and_text_is_no_markup():
    verdict = ncclwatch.analyze(faulty_job("straggler", 512, 4, stuck_in="[/b]\x1b[2J"))
    console = Console(width=120)
    with console.capture() as screen:
        console.print(live_screen(Cast(verdict.job, verdict), (120, 24), None, ""))
    assert len(screen.get().splitlines()) <= 24
    assert re.search(r"(?m)^320 .*CULPRIT.*\[/b\]\\x1b\[2J", screen.get())


def test_one_failed_rank_does_not_speak_for_its_row():
    verdict, console = ncclwatch.analyze(faulty_job("mismatch", 512, 4)), Console(width=120)
    with console.capture() as screen:
        console.print(live_screen(Cast(verdict.job, verdict), (120, 24), None, ""))
    assert re.findall(r"(?m)^(\S+) .* failed ", screen.get()) == ["0"]


def test_a_long_load_shows_a_bar_on_a_terminal_only():
    script = (
        "import ncclwatch.views.progress as p; p.PATIENCE_SECONDS = 0; import ncclwatch.__main__"
    )
    arguments = ["-c", script, "analyze", REPOSITORY / "tests/logs/silent-rank0-hard-wrapped.log"]
    with on_a_terminal(*arguments) as (process, _, output):
        until(lambda: output() and process.poll() is not None, output)
        assert output().index("Reading") < output().index("rank 0 held up")
    assert subprocess.run([sys.executable, *arguments], capture_output=True).stderr == b""
