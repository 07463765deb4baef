"""A job behaves the same with ncclwatch as without."""

import pytest

from ncclwatch.trace.notes import decode
from ncclwatch.trace.snapshot import Snapshot
from tests.jobs import harmless


@pytest.mark.parametrize(
    "program",
    [
        "weights",
        "graph_breaks",
        "lifetimes",
        "errors",
        "python_work",
        "python_group",
        "busy_thread",
    ],
)
def test_the_script_observes_no_difference(launch, program):
    bare = launch(harmless.observe, program, False)
    assert bare.exit_codes() == [3, 3], bare.log
    watched = launch(harmless.observe, program, True)
    assert watched.exit_codes() == [3, 3], watched.log
    assert [watched.result(rank) for rank in (0, 1)] == [bare.result(rank) for rank in (0, 1)]
    assert watched.messages == []
    assert watched.load().ranks[0].calls


def test_work_that_finishes_during_shutdown_does_not_abort_the_rank(launch):
    launch(harmless.ends_with_work_in_flight).finish()


def test_an_error_of_ours_costs_one_warning_and_no_verdict(launch):
    job = launch(harmless.error_in_our_hook).finish()
    assert job.result(0) == [8.0] * 4
    assert ["ZeroDivisionError" in message for message in job.messages] == [True]
    verdict = job.analyze()
    assert verdict.culprits == []
    assert "an error in ncclwatch" in str(verdict)


def test_a_signal_handlers_exception_is_not_swallowed(launch):
    job = launch(harmless.signal_handler_interrupts_our_hook, ranks=1).finish()
    assert job.result(0) == "reached the script"
    assert job.messages == []
    assert [call.seq for call in job.load().ranks[0].calls] == [1]


def test_a_bad_option_is_named_and_its_default_used(launch):
    job = launch(harmless.plain_job, ranks=1, NCCLWATCH_RING_CALLS="lots").finish()
    (message,) = job.messages
    assert "NCCLWATCH_RING_CALLS='lots'" in message
    assert len(job.load().ranks[0].calls) == 1


def test_no_secret_is_stored(launch):
    job = launch(harmless.keeps_secrets, API_TOKEN="hunter2-hunter2")
    job.wait_for_log("Full report")
    job.release()
    job.finish().analyze()
    snapshots = [Snapshot.read(path) for path in job.output.glob("*/*.trace")]
    stored = repr([decode(note) for snapshot in snapshots for note in snapshot.notes.values()])
    assert "keeps_secrets" in stored
    assert "hunter2" not in stored


def test_a_group_that_is_never_destroyed_does_not_crash_the_exit(launch):
    assert "Exception ignored" not in launch(harmless.ends_after_an_unusual_tensor).finish().log
