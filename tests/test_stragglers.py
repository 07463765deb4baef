"""Real Gloo jobs with a planted straggler: the right rank, its function, live and afterwards."""

import os
import signal

import psutil
import pytest

from tests.harness import findings, functions, sidecars_under, until
from tests.jobs import hangs


def assert_blames(verdict, rank, function):
    assert (verdict.kind, verdict.culprits) == ("straggler", [rank]), verdict
    (culprit,) = findings(verdict, "culprit")
    assert function in functions(culprit.stack), verdict
    return culprit


@pytest.mark.parametrize(
    ("fault", "doing"),
    [
        ("sleep_for_ever", "at 0% CPU"),
        ("ask_silent_server", "blocked on a socket"),
        ("hold_the_gil", "holds the GIL"),
        ("stop_self", "stopped"),
        ("spin", "busy"),
        ("spin_on_a_crowded_core", "waiting for a core"),
    ],
)
def test_straggler_is_named_live_and_after_every_rank_is_killed(launch, fault, doing):
    job = launch(hangs.broadcast_hang, fault, ranks=3)
    job.wait_for_log("Full report")
    assert "ncclwatch: rank 0 is holding up 2 ranks (straggler)" in job.log
    assert "Ranks 1-2 have waited" in job.log
    assert "broadcast #4 (default_pg, root 0, 112 x int64)" in job.log
    assert fault in job.log
    assert doing in " ".join(job.log.split())
    assert_blames(job.analyze(), 0, fault)

    job.kill()
    verdict = job.analyze()
    assert doing in assert_blames(verdict, 0, fault).text
    assert verdict.confidence == "high"
    assert len(job.messages) == 1


@pytest.mark.parametrize("culprit", [1, 2, 3])
def test_ranks_that_got_through_the_broadcast_are_victims_too(launch, culprit):
    job = launch(hangs.broadcast_hang, "sleep_for_ever", culprit, ranks=4)
    job.wait_for_log("Full report")
    assert_blames(job.analyze(), culprit, "sleep_for_ever")


@pytest.mark.parametrize(
    ("fault", "helper_function"),
    [("read_batches", "__getitem__"), ("wait_for_thread", "ask_silent_server")],
)
def test_the_worker_or_thread_behind_a_straggler_is_shown(launch, fault, helper_function):
    job = launch(hangs.broadcast_hang, fault)
    job.wait_for_log("Full report")
    verdict = job.analyze()
    assert_blames(verdict, 0, fault)
    (helper,) = findings(verdict, "helper")
    assert helper_function in functions(helper.stack)
    assert helper_function in job.log
    assert sorted(job.load().ranks) == [0, 1]


def test_rank_stopped_inside_the_call(launch):
    job = launch(hangs.stopped_inside_the_call, ranks=3)
    until(lambda: psutil.Process(job.pids[1]).status() == psutil.STATUS_STOPPED)
    job.release("stopped")
    job.wait_for_log("Full report")
    assert "entered #2" in assert_blames(job.analyze(), 1, "stopped_inside_the_call").text
    assert psutil.Process(job.pids[1]).status() == psutil.STATUS_STOPPED


def test_a_busy_group_cannot_evict_a_quiet_one(launch):
    job = launch(hangs.hang_on_quiet_group, ranks=3)
    job.wait_for_log("Full report")
    until(lambda: "sleep_for_ever" in str(job.analyze()))  # the busy group may still be at work
    assert "finished #2" in assert_blames(job.analyze(), 1, "sleep_for_ever").text
    straggler = job.load().ranks[1]
    assert (len(straggler.records), straggler.calls_issued) == (64, 502)


@pytest.mark.parametrize("blocked_in", ["user code", "wait"])
def test_hosts_that_ran_ahead_are_waiters(launch, blocked_in):
    job = launch(hangs.run_ahead, blocked_in, ranks=3)
    job.wait_for_log("Full report")
    verdict = job.analyze()
    assert_blames(verdict, 2, "ask_silent_server")
    (waiters,) = findings(verdict, "waiter")
    assert waiters.ranks == [0, 1]
    assert "all_reduce #2" in waiters.text


def test_waiter_inside_ddp_is_traced_to_the_users_backward(launch):
    job = launch(hangs.ddp_hang)
    job.wait_for_log("Full report")
    verdict = job.analyze()
    assert_blames(verdict, 1, "sleep_for_ever")
    assert {"ddp_hang", "backward"} <= set(functions(findings(verdict, "waiter")[0].stack))


def test_chain_is_followed_to_its_end(launch):
    job = launch(hangs.chain_through_groups, ranks=4)
    job.wait_for_log("Full report")
    assert_blames(job.analyze(), 2, "sleep_for_ever")
    assert "recv #1 (default_pg, from rank 1, tag 7, 4 x float32)" in job.log
    assert "Who waits for whom: rank 0 -> ranks 1, 3 -> rank 2." in job.log


def test_late_enable_with_drifted_counters(launch):
    job = launch(hangs.late_enable_after_sends, ranks=3)
    job.wait_for_log("Full report")
    assert_blames(job.analyze(), 0, "sleep_for_ever")


@pytest.mark.parametrize("function", ["init_process_group", "new_group"])
def test_rank_that_never_reaches_group_set_up(launch, function):
    job = launch(hangs.never_reaches, function)
    job.wait_for_log("Full report")
    assert f"has not called {function}" in assert_blames(job.analyze(), 1, "sleep_for_ever").text


def test_straggler_that_arrives_after_the_others_timed_out(launch):
    job = launch(hangs.hang_under_default_threshold, 6, ranks=3)
    job.wait_for_file("exit-0")
    job.wait_for_file("exit-2")
    job.release()
    assert job.exit_codes() == [1, 1, 1]
    assert_blames(job.analyze(), 1, "hold_until")
    assert job.log.index("holding up") < job.log.index("Traceback")
    assert "resolved" not in job.log
    by_py_spy = [s for s in job.load().ranks[1].samples if s.self_reported_at is None]
    assert len(by_py_spy) >= 2


def test_call_with_a_short_limit_of_its_own(launch):
    job = launch(hangs.monitored_barrier_names_nobody)
    job.wait_for_file("exit-0")
    assert_blames(job.analyze(), 1, "sleep_for_ever")


def test_job_killed_long_before_the_threshold(launch):
    job = launch(hangs.hang_under_default_threshold, 1800, ranks=3)
    job.wait_for_file("started-1")

    def has_waited():
        rank = job.load().ranks[0]
        return len(rank.calls) == 2 and rank.observed_at - rank.calls[-1].issued_at > 3

    until(has_waited)
    job.kill()
    verdict = job.analyze()
    assert_blames(verdict, 1, "hold_until")
    assert verdict.confidence == "low"
    assert job.messages == []


def test_sidecar_killed_with_the_ranks(launch, tmp_path):
    job = launch(hangs.broadcast_hang, "hold_the_gil")
    job.wait_for_log("Full report")
    (sidecar,) = sidecars_under(tmp_path)
    os.kill(sidecar.pid, signal.SIGKILL)
    job.kill()
    assert_blames(job.analyze(), 0, "hold_the_gil")
