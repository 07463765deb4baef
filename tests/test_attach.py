"""`ncclwatch attach` on real jobs that never imported ncclwatch."""

import json
import subprocess

import pytest

import ncclwatch
from ncclwatch.cli.main import main
from ncclwatch.probes import ranks
from tests.harness import REPOSITORY, findings, functions, torchrun_command, until
from tests.jobs import unwatched


@pytest.fixture
def only(monkeypatch):
    """Keep the search to this test's own processes."""

    def among(*pids):
        processes = [ranks.psutil.Process(pid) for pid in pids]
        family = [one for p in processes for one in (p, *p.children(recursive=True))]
        monkeypatch.setattr(ranks.psutil, "process_iter", lambda *_: family)

    return among


def started(launch, *args):
    job = launch(unwatched.hang, *args, ranks=3)
    for rank in job.ranks:
        job.wait_for_file(f"ready-{rank}")
    return job


def attach(capsys, *pids):
    code = main(["attach", "--json", *map(str, pids)])
    return code, json.loads(capsys.readouterr().out)


def test_the_straggler_of_a_torchrun_job_is_named(tmp_path, only, capsys):
    command = [*torchrun_command(3), REPOSITORY / "tests/jobs/unwatched.py", tmp_path]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as launcher:
        try:
            until(lambda: len(list(tmp_path.glob("ready-*"))) == 3)
            only(launcher.pid)
            for pids in ([], [launcher.pid]):
                code, live = attach(capsys, *pids)
                assert (code, live["kind"], live["culprits"]) == (1, "straggler", [1]), live
            assert launcher.poll() is None
        finally:
            launcher.terminate()
    verdict = ncclwatch.analyze()
    (culprit,) = findings(verdict, "culprit")
    assert (functions(culprit.stack)[-1], verdict.confidence) == ("ask_reward_server", "medium")
    assert "blocked on a socket" in culprit.text
    assert "Ranks 0, 2 wait in all_reduce" in str(verdict)


def test_the_odd_one_out_is_named_with_low_confidence_where_no_call_is_in_sight(
    launch, only, capsys
):
    job = started(launch, "own line")
    only(*job.pids)
    _, verdict = attach(capsys)
    assert (verdict["kind"], verdict["culprits"], verdict["confidence"]) == (
        "straggler",
        [1],
        "low",
    )


@pytest.mark.parametrize("waits_in", ["nothing", "short steps"])
def test_a_job_that_advances_has_no_culprit(launch, only, capsys, waits_in):
    only(*started(launch, waits_in).pids)
    _, verdict = attach(capsys)
    assert (verdict["kind"], verdict["culprits"]) == ("healthy", []), verdict


def test_the_user_chooses_among_several_jobs(launch, only, capsys):
    jobs = [started(launch), started(launch)]
    only(*jobs[0].pids, *jobs[1].pids)
    assert main(["attach"]) == 2
    said = capsys.readouterr().err
    assert [f"ncclwatch attach {job.pids[0]}" in said for job in jobs] == [True, True]
    assert attach(capsys, jobs[1].pids[2])[1]["culprits"] == [1]
    assert [rank.pid for rank in ncclwatch.load().ranks.values()] == jobs[1].pids


def test_what_cannot_be_attached_to_gets_one_line(launch, only, capsys, monkeypatch):
    only()
    assert [main(["attach"]), main(["attach", "999999999"])] == [2, 2]
    only(*started(launch).pids)
    monkeypatch.setenv("NCCLWATCH_PY_SPY", "no-such-program")
    assert main(["attach"]) == 2
    lines = capsys.readouterr().err.splitlines()
    assert [
        text in line
        for text, line in zip(["no rank", "no process", "pip install"], lines, strict=True)
    ] == [True] * 3
