"""A hang that cannot resolve is told at once, and only such a hang is ever aborted."""

import json
import signal

import pytest

from ncclwatch.demo.catalog import SCENARIOS, play
from tests.harness import until
from tests.jobs import hangs, reactions

# No wait in these tests comes near the threshold.
PATIENT = {"DEMO_TIMEOUT": 36000, "NCCLWATCH_STALL_SECONDS": 3600}


@pytest.mark.parametrize("name", ["skipped-call", "crossed-groups", "crossed-threads"])
def test_a_proven_hang_is_told_saved_and_ended(launch, name):
    scenario = SCENARIOS[name]
    job = launch(play, name, ranks=scenario.ranks, NCCLWATCH_ON_HANG="abort", **PATIENT)
    assert 0 not in job.exit_codes()
    assert f"({scenario.kind})" in job.messages[0]
    assert "being ended" in job.messages[1]
    verdict = job.analyze()
    assert (verdict.kind, verdict.culprits) == (scenario.kind, scenario.culprits), verdict


def test_ranks_that_ignore_sigterm_are_killed(launch):
    job = launch(reactions.ignores_sigterm, "crossed-batches", NCCLWATCH_ON_HANG="abort", **PATIENT)
    assert -signal.SIGKILL in job.exit_codes()
    assert job.analyze().kind == "deadlock"


def test_a_dead_rank_is_told_while_its_peers_still_wait(launch):
    job = launch(reactions.dies_unnoticed, ranks=3, **PATIENT)
    until(lambda: list(job.output.glob("*/rank1-*")))
    job.release("die")
    job.wait_for_log("Full report")
    assert "(crash" in job.messages[0]
    until(lambda: job.analyze().proven)
    assert job.analyze().culprits == [1]
    job.release()


def test_a_straggler_is_never_aborted(launch):
    job = launch(hangs.stall_that_resolves, NCCLWATCH_ON_HANG="abort")
    job.wait_for_log("Full report")
    assert not job.analyze().proven
    job.release()
    assert "being ended" not in job.finish().log


@pytest.mark.parametrize("name", ["opposite-orders", "limited-waits", "work-at-exit"])
def test_a_job_that_only_looks_lost_is_never_aborted(launch, name):
    assert launch(play, name, NCCLWATCH_ON_HANG="abort").finish().messages == []


def test_a_silent_mismatch_is_not_aborted_and_outlives_the_ring(launch):
    job = launch(reactions.garbage_long_ago, ranks=3, NCCLWATCH_ON_HANG="abort")
    job.wait_for_log("Full report")
    job.release()
    verdict = job.finish().analyze()
    assert (verdict.kind, verdict.culprits) == ("mismatch", [2])
    assert "garbage_long_ago" in str(verdict)


def test_a_command_gets_the_verdict_and_nothing_is_ended_by_default(launch):
    command = "cat > draft && mv draft alert; exit 3 # token=secret"
    job = launch(play, "crossed-batches", NCCLWATCH_ON_VERDICT=command, **PATIENT)
    alert = json.loads(job.wait_for_file("alert"))
    assert (alert["kind"], alert["culprits"], alert["proven"]) == ("deadlock", [0, 1], True)
    job.wait_for_log("exited with code 3")
    assert alert["report"] in job.log
    assert "secret" not in job.log
    assert job.analyze().stall.ongoing


def test_a_callback_is_called_once_and_its_error_spares_the_job(launch):
    job = launch(reactions.with_callback, "crossed-batches", **PATIENT)
    job.wait_for_log("the chat service is down")
    assert job.wait_for_file("alerts") == "deadlock [0, 1] ncclwatch:\n"
    assert job.analyze().stall.ongoing


@pytest.mark.parametrize("when", ["before", "after"])
def test_the_scripts_own_faulthandler_is_left_alone(launch, when):
    job = launch(reactions.own_faulthandler, when, ranks=1)
    assert job.exit_codes() == [-signal.SIGSEGV]
    assert "in own_faulthandler" in job.wait_for_file("fault-0")
