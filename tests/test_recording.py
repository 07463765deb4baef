"""What the ring holds after real calls."""

import linecache
from collections import Counter

import pytest

from ncclwatch.capture import nccl_status
from ncclwatch.model.frames import own_frames
from ncclwatch.model.ops import State
from ncclwatch.trace.ring import NOTE_AREA_SIZE
from tests.harness import functions, until
from tests.jobs import recorded
from tests.jobs.common import HAS_REDUCE_OPS, TORCH


def test_every_field_of_every_op(launch):
    job = launch(recorded.every_op, ranks=3).finish().load()
    calls = job.ranks[1].calls
    assert [(c.op, c.seq, c.numel_in, c.numel_out, c.dtype, c.peer, c.tag) for c in calls] == [
        ("all_reduce", 1, 5, 5, "float32", None, None),
        ("broadcast", 2, 6, 6, "int64", 2, None),
        ("reduce", 3, 7, 7, "float32", 1, None),
        ("all_gather", 4, 2, 6, "float32", None, None),
        ("gather", 5, 2, 6, "float32", 1, None),
        ("scatter", 6, 6, 2, "float32", 1, None),
        ("all_to_all", 7, 6, 6, "float32", None, None),
        ("barrier", 8, 0, 0, None, None, None),
        ("monitored_barrier", 9, 0, 0, None, None, None),
        ("send", 1, 8, 8, "float32", 2, 9),
        ("send", 2, 8, 8, "float32", 2, 0),
        ("broadcast", 1, 4, 4, "float32", 2, None),
    ]
    reduce_ops = ["max", None, "sum"] if HAS_REDUCE_OPS else [None] * 3
    assert [call.reduce_op for call in calls[:3]] == reduce_ops
    assert (calls[6].input_splits, calls[6].output_splits) == ((1, 2, 3), (2, 2, 2))
    assert [(c.peer, c.tag) for c in job.ranks[2].calls if c.op == "recv"] == [(1, 9), (None, 0)]
    for call in calls:
        assert (call.rank, call.thread, call.state) == (1, "MainThread", State.FINISHED)
        assert call.issued_at <= call.finished_at
        site = own_frames(call.stack)[-1]
        assert f"dist.{call.op}" in linecache.getline(site.file, site.line)

    groups = [(m.group.name, m.group.members, m.timeout) for m in job.ranks[1].memberships.values()]
    assert groups == [("0", (0, 1, 2), 77), ("1", (1, 2), 55)]
    assert calls[-1].group is job.ranks[2].calls[-1].group
    assert {group.backend for group in job.groups} == {"gloo"}
    setups = job.ranks[0].setup_calls
    names = ["init_process_group", "new_group", "destroy_process_group"]
    assert [setup.function for setup in setups] == names
    assert all(s.issued_at < s.finished_at and "every_op" in functions(s.stack) for s in setups)


@pytest.mark.parametrize(
    "workload",
    [
        *("ddp", "ddp_with_comm_hook", "fsdp2", "dtensor"),
        *("compiled", "inference_mode", "fake_and_meta"),
    ],
)
def test_records_equal_the_backends_own_count(launch, workload):
    if {"fsdp2": (2, 8), "fake_and_meta": (2, 9)}.get(workload, TORCH) > TORCH:
        pytest.skip("this torch cannot run it on a CPU")
    job = launch(recorded.counted, workload).finish()
    for number, rank in job.load().ranks.items():
        count = job.result(number)
        assert count > 0
        assert [call.seq for call in rank.calls] == list(range(1, count + 1))
        assert {call.state for call in rank.calls} == {State.FINISHED}
        assert all(workload in functions(call.stack) for call in rank.calls)
    assert job.analyze().kind == "healthy"
    assert job.messages == []


def test_call_sites_are_exact_at_any_depth_and_stored_once(launch):
    rank = launch(recorded.two_lines_far_out, ranks=1).finish().load().ranks[0]
    lines = [own_frames(call.stack)[-1].line for call in rank.calls]
    assert lines == [lines[0], lines[0] + 1] * 3
    assert len(rank.stacks) == 2


def test_a_rejected_call_does_not_shift_the_numbers(launch):
    job = launch(recorded.rejected_then_accepted).finish()
    rejected, accepted = job.load().ranks[0].calls
    assert rejected.state is State.REJECTED
    assert "allgather" in rejected.error
    assert (accepted.seq, accepted.state) == (1, State.FINISHED)
    assert job.analyze().kind == "healthy"


def test_calls_from_several_threads(launch):
    rank = launch(recorded.many_threads).finish().load().ranks[0]
    finished = Counter((c.thread, c.group.name) for c in rank.calls if c.state is State.FINISHED)
    assert finished == {(f"reducer-{n}", str(n + 1)): 100 for n in range(4)}
    assert rank.damaged_records == 0


def test_a_timeout_changed_later_is_followed(launch):
    job = launch(recorded.timeout_changed_later, ranks=1)
    job.result(0)
    assert until(lambda: job.load().ranks[0].memberships[1].timeout == 42)


def test_each_backend_of_a_group_counts_for_itself(launch):
    rank = launch(recorded.two_backends).finish().load().ranks[0]
    groups = [(m.group.name, m.group.backend) for m in rank.memberships.values()]
    assert sorted(groups) == sorted([("0", "fake" if TORCH > (2, 8) else "unknown"), ("0", "gloo")])
    assert [call.group.backend for call in rank.calls] == ["gloo"]


def test_memory_and_disk_stay_bounded(launch):
    job = launch(recorded.churn, 6000, ranks=1).finish()
    halfway, at_the_end = job.result(0)
    # The notes of one area are held in memory too, and it may have just been emptied.
    assert at_the_end - halfway < 2 * NOTE_AREA_SIZE
    until(lambda: not job.spools)
    (trace,) = job.output.glob("*/*.trace")
    assert NOTE_AREA_SIZE < trace.stat().st_size < 4_000_000
    oldest, *rest = job.load().ranks[0].calls
    assert (oldest.op, oldest.group.name) == ("barrier", "1")
    assert "churn" in functions(oldest.stack)
    assert [call.input_splits for call in rest] == [(n,) for n in range(5746, 6001)]
    assert all(call.stack for call in rest)


def test_the_new_nccl_backend_is_not_taken_for_the_classic_one(monkeypatch):
    classic, new = (type(name, (), {"uid": 7}) for name in ("Classic", "New"))
    monkeypatch.setattr(nccl_status.c10d, "ProcessGroupNCCL2", new, raising=False)
    for alias, key in ((classic, "7"), (new, None)):
        monkeypatch.setattr(nccl_status.c10d, "ProcessGroupNCCL", alias, raising=False)
        assert nccl_status.nccl_status_key(alias()) == key


def test_calls_around_the_kernel_are_recorded_alike(launch):
    job = launch(recorded.beside_another_hook).finish()
    calls = [
        (c.op, c.reduce_op, c.peer) for c in job.load().ranks[0].calls if c.state is State.FINISHED
    ]
    maximum = "max" if HAS_REDUCE_OPS else None
    assert calls == [("all_reduce", maximum, None), ("broadcast", None, 1)] * 2
    assert (job.analyze().kind, job.messages) == ("healthy", [])


def test_a_method_that_someone_else_has_wrapped_is_recorded_once(launch):
    job = launch(recorded.behind_another_wrapper).finish()
    calls = [(call.op, call.seq) for call in job.load().ranks[0].calls]
    assert calls == [("all_reduce", 1), ("broadcast", 2)]


def test_ranks_that_make_a_call_through_different_hooks_agree(launch):
    job = launch(recorded.through_different_hooks).finish()
    assert (job.analyze().summary, job.messages) == ("no hang in 4 calls by 2 ranks", [])
