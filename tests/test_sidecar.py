"""The sidecar: what it prints, what it saves, and that it leaves."""

import os
import shutil
import signal
import sys

import psutil
import pytest

import ncclwatch
from ncclwatch.sidecar import inspector, watcher
from tests.harness import findings, functions, reserved_port, sidecars_under, until
from tests.jobs import hangs, harmless, lifecycle


def test_a_stall_that_resolves_is_mentioned_and_not_blamed(launch):
    job = launch(hangs.stall_that_resolves, ranks=3)
    job.wait_for_log("Full report")
    job.release()
    verdict = job.finish().analyze()
    assert (verdict.kind, verdict.culprits) == ("healthy", [])
    assert "1 stall resolved" in str(verdict)
    assert "hold_until" in str(verdict)
    job.wait_for_log("resolved")
    assert ["resolved" in message for message in job.messages] == [False, True]


def test_a_routine_stall_is_told_once_and_a_new_one_still_is(launch):
    job = launch(hangs.checkpoints_then_hang)
    job.wait_for_log("Full report")
    job.release()
    job.wait_for_log("ask_silent_server")
    assert ["resolved" in message for message in job.messages] == [False, True, False]


def test_one_sidecar_serves_the_job_and_leaves_with_it(launch, tmp_path):
    job = launch(lifecycle.waits_in_line, ranks=4)
    assert [job.result(rank) for rank in job.ranks] == ["running"] * 4
    (sidecar,) = sidecars_under(tmp_path)
    assert sidecar.ppid() not in job.pids
    assert os.getsid(sidecar.pid) not in job.pids
    assert not any("libtorch" in mapping.path for mapping in sidecar.memory_maps())
    assert sidecar.net_connections("all") == []
    (spool,) = job.spools
    assert [ring.path.stat().st_size <= 4_000_000 for ring in spool.rings()] == [True] * 4
    assert spool.path.parent.stat().st_mode & 0o077 == 0
    assert job.analyze().summary == "no hang so far in 4 calls by 4 ranks"

    job.kill()
    until(lambda: not sidecars_under(tmp_path))
    assert list(spool.path.parent.iterdir()) == []
    assert len(list(job.output.glob("*/*.trace"))) == 4
    assert job.analyze().culprits == []


def test_evidence_is_in_the_run_folder_during_the_stall(launch, tmp_path):
    job = launch(hangs.broadcast_hang, "hold_the_gil")
    job.wait_for_log("Full report")

    def verdict_of_a_copy():
        copy = tmp_path / f"copy-{os.urandom(4).hex()}"
        shutil.copytree(job.output, copy, ignore=shutil.ignore_patterns(".*"))
        return "hold_the_gil" in str(ncclwatch.analyze(copy))

    assert until(verdict_of_a_copy)


def test_a_new_run_never_overwrites_an_earlier_one(launch):
    first = launch(hangs.broadcast_hang, "sleep_for_ever", MASTER_PORT=(port := reserved_port()))
    first.wait_for_log("Full report")
    first.kill()
    second = launch(harmless.plain_job, MASTER_PORT=port).finish()
    newest = second.analyze()
    assert newest.kind == "healthy"
    assert "holds 1 older" in str(newest)
    (older,) = set(second.output.iterdir()) - {newest.path}
    assert ncclwatch.analyze(older).culprits == [0]


def test_two_jobs_on_a_node_are_kept_apart(launch):
    jobs = [launch(hangs.broadcast_hang, "sleep_for_ever", culprit) for culprit in (0, 1)]
    for culprit, job in enumerate(jobs):
        job.wait_for_log("Full report")
        (message,) = job.messages
        assert f"rank {culprit} is holding up 1 rank" in message


@pytest.mark.parametrize(
    ("py_spy_does", "remedy"),
    [
        ("sys.exit('Permission Denied: Try running again with elevated permissions')", "may not"),
        ("time.sleep(3600)", "did not answer"),
        (None, "pip install py-spy"),
    ],
)
def test_without_py_spy_the_rank_supplies_its_stack(launch, tmp_path, py_spy_does, remedy):
    stand_in = tmp_path / "py-spy"
    if py_spy_does:
        stand_in.write_text(f"#!{sys.executable}\nimport sys, time\n{py_spy_does}\n")
        stand_in.chmod(0o755)
    job = launch(hangs.broadcast_hang, "ask_silent_server", NCCLWATCH_PY_SPY=stand_in)
    job.wait_for_log("Full report")
    assert "ask_silent_server" in job.log
    assert remedy in job.log
    (culprit,) = findings(job.analyze(), "culprit")
    assert (culprit.ranks, functions(culprit.stack)[-1]) == ([0], "ask_silent_server")


def test_ranks_name_their_sidecar_as_their_tracer(launch, tmp_path):
    job = launch(lifecycle.notes_prctl)
    calls = [job.result(rank) for rank in job.ranks]
    (sidecar,) = sidecars_under(tmp_path)
    assert calls == [[0x59616D61, sidecar.pid]] * 2


def test_a_job_that_is_suspended_as_a_whole_is_not_reported(launch):
    job = launch(lifecycle.steps_until_released)
    job.result(0)
    ranks = [psutil.Process(pid) for pid in job.pids]
    for rank in ranks:
        rank.suspend()
    until(lambda: any(sample.state == "T" for sample in job.load().ranks[0].samples))
    for rank in ranks:
        rank.resume()
    job.release()
    assert job.finish().analyze().kind == "healthy"
    assert job.messages == []


def test_a_terminated_sidecar_saves_first_and_spares_the_job(launch, tmp_path):
    job = launch(lifecycle.waits_in_line)
    until(lambda: len(list(job.output.glob("*/*.trace"))) == 2)
    assert [job.result(0), job.result(1)] == ["running"] * 2
    (sidecar,) = sidecars_under(tmp_path)
    sidecar.send_signal(signal.SIGTERM)
    until(lambda: not sidecars_under(tmp_path))
    copy = shutil.copytree(job.output, tmp_path / "copy")
    assert len(ncclwatch.load(copy).ranks[0].calls) == 1
    job.release()
    assert job.finish().analyze().kind == "healthy"


def test_the_next_job_rescues_what_a_killed_sidecar_left(launch, tmp_path):
    first = launch(lifecycle.waits_in_line, NCCLWATCH_DIR=tmp_path / "first")
    assert [first.result(0), first.result(1)] == ["running"] * 2
    sidecars_under(tmp_path)[0].kill()
    first.kill()
    (abandoned,) = first.spools
    launch(lifecycle.waits_in_line)
    until(lambda: not abandoned.path.exists())
    assert [len(rank.calls) for rank in first.load().ranks.values()] == [1, 1]


def test_a_fault_in_the_live_diagnosis_does_not_cost_the_evidence(launch, monkeypatch, capfd):
    job = launch(lifecycle.waits_in_line)
    assert [job.result(0), job.result(1)] == ["running"] * 2
    (sidecar,) = sidecars_under(job.folder.parent)
    sidecar.kill()
    job.kill()
    shutil.rmtree(job.output, ignore_errors=True)
    monkeypatch.setattr(inspector, "Case", None)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(watcher, "rescue_abandoned_spools", lambda _: None)
    watcher.Watcher(job.spools[0]).run()
    assert "the live verdict failed" in capfd.readouterr().err
    assert len(list(job.output.glob("*/*.trace"))) == 2
