"""The NCCL path, with Gloo standing in for NCCL. `test_gpu.py` has the real thing."""

import pytest
from torch._C import _distributed_c10d as c10d
from torch.distributed import distributed_c10d

from ncclwatch.model.ops import State
from tests.harness import findings, functions, until
from tests.jobs import queued

pytestmark = pytest.mark.skipif(
    not hasattr(c10d, "_dump_fr_trace_json")
    or hasattr(distributed_c10d, "_maybe_attach_flight_recorder"),
    reason="Gloo keeps the classic NCCL backend's counters only in torch 2.8 to 2.14",
)


def states(job):
    return [call.state for call in job.load().ranks[0].calls]


def until_sampled_for_idling(job):
    job.result(0)
    until(lambda: any(sample.cpu is not None for sample in job.load().ranks[0].samples))


@pytest.mark.parametrize(
    ("status", "state", "confidence"),
    [
        ("live", State.PENDING, "high"),
        ("empty", State.UNKNOWN, "medium"),
        ("absent", State.UNKNOWN, "medium"),
    ],
)
def test_a_host_blocked_in_item_is_a_waiter(launch, status, state, confidence):
    job = launch(queued.run_ahead, status, ranks=3)
    job.wait_for_log("Full report")
    verdict = job.analyze()
    assert (verdict.kind, verdict.culprits, verdict.confidence) == ("straggler", [1], confidence)
    assert "ask_silent_server" in functions(findings(verdict, "culprit")[0].stack)
    assert "all_reduce #2" in findings(verdict, "waiter")[0].text
    assert states(job)[1:] == [state] * 4


@pytest.mark.parametrize(("status", "state"), [("live", State.FINISHED), ("absent", State.UNKNOWN)])
def test_work_that_nobody_waited_for_is_no_hang(launch, status, state):
    job = launch(queued.idle_after_unwaited_work, status)
    until_sampled_for_idling(job)
    assert (job.analyze().kind, states(job)) == ("healthy", [state] * 4)
    warnings = ["hides NCCL's progress" in message for message in job.messages]
    assert warnings == [True] * (status == "absent")


def test_the_counters_are_not_trusted_once_sends_share_them(launch):
    job = launch(queued.mixes_in_transfers)
    until_sampled_for_idling(job)
    assert states(job)[2:] == [State.UNKNOWN] * 2
    assert (job.analyze().kind, job.messages) == ("healthy", [])


def test_numbers_follow_the_backends_own_counter(launch):
    job = launch(queued.unseen_call)
    job.result(0)
    assert [call.seq for call in job.load().ranks[0].calls] == [1, 3]
    until(lambda: states(job) == [State.FINISHED] * 2)


def test_a_captured_call_keeps_nobody_waiting(launch):
    job = launch(queued.captures_a_graph)
    until_sampled_for_idling(job)
    assert states(job)[-1] is State.CAPTURED
    assert (job.analyze().kind, job.messages) == ("healthy", [])
