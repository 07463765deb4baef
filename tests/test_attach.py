"""`ncclwatch attach` on real jobs that never imported ncclwatch."""

import json
import re
import subprocess
import time
from pathlib import Path
from types import SimpleNamespace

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


def until_asleep(pids):
    """Until no main thread has run, or waited for a core, for a while."""

    def states():
        texts = [Path(f"/proc/{pid}/task/{pid}/status").read_text() for pid in pids]
        return [re.findall(r"(?:State|ctxt_switches):\s*(\w+)", text) for text in texts]

    def are_asleep():
        before = states()
        time.sleep(0.2)
        return states() == before and all(state == "S" for state, *_ in before)

    until(are_asleep, states)


def started(launch, waits_in="all_reduce", ranks=3, **environment):
    job = launch(unwatched.hang, waits_in, ranks=ranks, **environment)
    for rank in job.ranks:
        job.wait_for_file(f"ready-{rank}")
    if waits_in not in ("nothing", "short steps"):
        until_asleep(job.pids)
    return job


@pytest.fixture
def attach_on(monkeypatch, capsys):
    """As if these processes were all of the job that a node can see."""

    def on_node(host, pids, **environments):
        def environ(process):
            return {"MASTER_ADDR": "head", "MASTER_PORT": "1"} | {
                name: str(values[pids.index(process.pid)]) for name, values in environments.items()
            }

        monkeypatch.setattr(ranks.psutil.Process, "environ", environ)
        monkeypatch.setattr("socket.gethostname", lambda: host)
        return attach(capsys, *pids)[1]

    return on_node


def attach(capsys, *pids):
    code = main(["attach", "--json", *map(str, pids)])
    return code, json.loads(capsys.readouterr().out)


def test_the_straggler_of_a_torchrun_job_is_named(tmp_path, only, capsys):
    command = [*torchrun_command(3), REPOSITORY / "tests/jobs/unwatched.py", tmp_path]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as launcher:
        try:
            ready = [tmp_path / f"ready-{rank}" for rank in range(3)]
            until(lambda: all(path.exists() and path.read_text() for path in ready))
            until_asleep([path.read_text() for path in ready])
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


def test_an_earlier_launch_does_not_count_on_any_node(launch, attach_on):
    job = started(launch, ranks=4)
    attach_on("a", job.pids[:2], RANK=[0, 1], WORLD_SIZE=[4, 4])
    verdict = attach_on("b", job.pids[2:], RANK=[2, 3], WORLD_SIZE=[4, 4])
    assert (verdict["culprits"], verdict["confidence"]) == ([1], "medium")
    job.kill()

    job = started(launch)
    verdict = attach_on("a", job.pids, RANK=[0, 1, 2], WORLD_SIZE=[3, 3, 3])
    assert (verdict["culprits"], verdict["confidence"]) == ([1], "medium")
    assert "from b are left out" in verdict["notices"][0]
    assert [rank.pid for rank in ncclwatch.load().ranks.values()] == job.pids


def test_what_another_node_saw_long_ago_does_not_count(launch, attach_on, monkeypatch):
    job = started(launch, ranks=4)
    attach_on("a", job.pids[:2], RANK=[0, 1], WORLD_SIZE=[4, 4])
    monkeypatch.setattr("ncclwatch.sources.attached.SAME_LOOK_SECONDS", 0.5)
    assert attach_on("b", job.pids[2:], RANK=[2, 3], WORLD_SIZE=[4, 4])["culprits"] == []


def test_a_folder_that_is_used_again_is_the_newest_run(launch, only, capsys):
    jobs = [started(launch), started(launch)]
    only(*jobs[0].pids, *jobs[1].pids)
    for job in (*jobs, jobs[0]):
        attach(capsys, job.pids[0])
    assert [rank.pid for rank in ncclwatch.load().ranks.values()] == jobs[0].pids


@pytest.mark.parametrize(
    ("hosts", "variable"), [(("node9", "node10"), "NOTHING"), (("b", "a"), "NODE_RANK")]
)
def test_ranks_that_number_themselves_are_counted_across_nodes(launch, attach_on, hosts, variable):
    job = started(launch, ranks=4)
    attach_on(hosts[1], job.pids[:2], **{variable: [1, 1]})
    attach_on(hosts[0], job.pids[2:], **{variable: [0, 0]})
    verdict = ncclwatch.analyze()
    assert [rank.pid for rank in verdict.job.ranks.values()] == job.pids[2:] + job.pids[:2]
    assert (verdict.culprits, "guessed" in verdict.notices[0]) == ([3], True)


@pytest.mark.parametrize(("address", "jobs"), [("127.0.0.1", 2), ("localhost", 2), ("head", 1)])
def test_a_job_that_meets_on_loopback_is_of_one_node(monkeypatch, address, jobs):
    def name_on(host):
        monkeypatch.setattr("os.uname", lambda: SimpleNamespace(nodename=host))
        environment = {"MASTER_ADDR": address, "MASTER_PORT": "29500"}
        return ranks._job_name(ranks.Found(None, environment, True, 1))

    assert len({name_on("a"), name_on("b")}) == jobs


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
