"""The wait-for graph on written-down evidence. The guilty are named, and nobody else."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ncclwatch.diagnosis.components import dead_ends, reachable
from ncclwatch.diagnosis.engine import Case
from ncclwatch.model.ops import State
from ncclwatch.model.process import Ending
from ncclwatch.sidecar.nodes import rounds
from tests.harness import findings
from tests.synthetic import Script, stack_at

BACKENDS = pytest.mark.parametrize("backend", ["gloo", "nccl"])


def answer(script, **options):
    verdict = script.verdict(**options)
    return verdict.kind, verdict.culprits


def waiting_for(culprits, size=4, backend="gloo"):
    script = Script(size, backend).warm_up()
    script.together("all_reduce", script.world, 10, but=culprits)
    return script


@BACKENDS
@pytest.mark.parametrize("culprits", [[0], [3], [1, 2], [0, 1, 2]])
def test_the_absent_are_the_stragglers(backend, culprits):
    assert answer(waiting_for(culprits, backend=backend)) == ("straggler", culprits)


@pytest.mark.parametrize(
    ("timeout", "now", "kind"),
    [(600, 39, "healthy"), (600, 41, "straggler"), (40, 19, "healthy"), (40, 21, "straggler")],
)
def test_the_threshold_is_30_seconds_or_a_quarter_of_the_timeout(timeout, now, kind):
    assert waiting_for([1]).verdict(now=now, timeout=timeout).kind == kind


@BACKENDS
def test_a_rank_that_waits_in_another_group_is_a_victim(backend):
    script = Script(4, backend).warm_up()
    script[2].call("all_reduce", script.group([2, 3]), 10)
    script.together("all_reduce", script.world, 10, but=[2, 3])
    assert answer(script) == ("straggler", [3])


def test_queued_work_waits_for_the_earlier_work_of_its_rank():
    """Rank 1's host has issued both calls, and its device is stuck in the first."""
    script = Script(3, "nccl").warm_up()
    first, second = script.group([1, 2]), script.group([0, 1])
    script[1].call("all_reduce", first, 10)
    script.together("all_reduce", second, 10.1)
    verdict = script.verdict()
    assert (verdict.kind, verdict.culprits) == ("straggler", [2])
    assert verdict.summary == "rank 2 is holding up 2 ranks"


def test_a_pipeline_is_followed_to_its_first_stage():
    script = Script(2000).warm_up()
    for rank in range(1, 2000):
        script[rank].call("recv", script.world, 10, peer=rank - 1)
    assert answer(script) == ("straggler", [0])


@pytest.mark.parametrize("skews", [(0, 300, -300, 0), (-3600, 0, 0, 45)])
def test_host_clocks_may_differ(skews):
    script = Script(4)
    for process, skew in zip(script, skews, strict=True):
        process.host, process.skew = f"node{process.rank}", skew
    script.warm_up().together("all_reduce", script.world, 10, but=[1])
    assert answer(script, now=20) == ("healthy", [])
    assert answer(script) == ("straggler", [1])


def test_a_rank_without_a_trace_is_not_blamed():
    verdict = waiting_for([1]).verdict(without=[1])
    assert (verdict.kind, verdict.culprits) == ("unknown", [])
    assert "no current trace of rank 1" in verdict.summary


def test_a_rank_that_waits_for_one_without_a_trace_is_not_blamed():
    script = Script(4).warm_up()
    script[2].call("all_reduce", script.group([2, 3]), 10)
    script.together("all_reduce", script.world, 10, but=[2, 3])
    assert answer(script, without=[3]) == ("unknown", [])


def test_a_missing_victim_only_lowers_the_confidence():
    verdict = waiting_for([1]).verdict(without=[3])
    assert (verdict.culprits, verdict.confidence) == ([1], "medium")


def test_a_trace_saved_before_the_stall_does_not_make_its_rank_late():
    script = waiting_for([1])
    script[1].fields["observed_at"] = script[1].clock(5)
    assert answer(script) == ("unknown", [])


@pytest.mark.parametrize("gap", [{"damaged_records": 1}, {"recording_ended": "disable()"}])
def test_a_rank_with_gaps_in_its_record_is_not_blamed(gap):
    script = waiting_for([1])
    script[1].fields |= gap
    assert answer(script) == ("unknown", [])


def test_a_rank_fresh_out_of_a_long_wait_is_not_blamed():
    script = Script(3).warm_up()
    pair = script.group([1, 2])
    script[1].call("all_reduce", pair, 10, 99.9)
    script[2].call("all_reduce", pair, 99.8, 99.9)
    script[2].call("all_reduce", script.world, 99.95)
    script[0].call("all_reduce", script.world, 10)
    assert answer(script) == ("healthy", [])


def test_async_calls_in_opposite_orders_are_no_hang():
    script = Script(2).warm_up()
    for process in script:
        process.call("all_reduce", script.group([0, 1]), 10, blocked=False)
    assert answer(script) == ("healthy", [])


def test_a_receive_posted_early_keeps_nobody_waiting():
    script = Script(2).warm_up()
    script[0].call("recv", script.world, 10, peer=1, blocked=False)
    assert answer(script) == ("healthy", [])


def test_a_listener_thread_may_wait_while_its_rank_works():
    script = Script(2)
    script[0].call("recv", script.world, 1, peer=1, thread=2)
    for at in range(2, 100):
        script.together("all_reduce", script.world, at, at + 0.01)
    assert answer(script) == ("healthy", [])


def test_a_broadcast_root_that_ran_ahead_is_a_victim():
    script = Script(3).warm_up()
    script.together("broadcast", script.world, 10, 10.01, but=[2], peer=0)
    script.together("all_reduce", script.world, 11, but=[2])
    assert answer(script) == ("straggler", [2])


def test_a_straggler_that_froze_before_noting_its_last_calls_end():
    script = waiting_for([1], backend="nccl")
    script[1].rows[-1] |= {"state": State.PENDING, "finished_ns": 0}
    script[1].fields |= dict.fromkeys(("heartbeat_at", "device_read_at"), script[1].clock(3))
    assert answer(script) == ("straggler", [1])


def test_the_victim_that_timed_out_first_is_not_the_cause():
    script = Script(4).warm_up()
    script[3].call("all_reduce", script.world, 10, 70, error="RuntimeError: Timed out waiting")
    for rank in (1, 2):
        script[rank].call("all_reduce", script.world, 10, 70.1, error="Connection closed by peer")
    for process in script:
        exit_code, at = (1, 70.2) if process.rank else (-15, 71)
        process.fields["ending"] = Ending(died_at=process.clock(at), exit_code=exit_code)
    script[0].seen_at(40, stack_at("generate"))
    verdict = script.verdict(timeout=60)
    assert (verdict.kind, verdict.culprits) == ("straggler", [0])
    assert findings(verdict, "culprit")[0].stack == stack_at("generate")


@pytest.mark.parametrize(
    ("seconds", "error"), [(0.01, "Timed out"), (2, "timed out connecting: Connection refused")]
)
def test_an_error_that_only_sounds_like_a_timeout_blames_nobody(seconds, error):
    script = Script(2).warm_up()
    script[0].call("all_reduce", script.world, 10, 10 + seconds, error=error)
    assert answer(script, now=13) == ("unknown", [])


def test_a_sample_from_before_the_last_call_is_not_shown_as_the_cause():
    script = waiting_for([1])
    script[1].seen_at(0.5, stack_at("load_dataset"))
    assert "load_dataset" not in str(findings(script.verdict(), "culprit"))


@BACKENDS
def test_nobody_is_a_straggler_in_a_cycle(backend):
    script = Script(2, backend).warm_up()
    for process in script:
        process.call("all_reduce", script.group([0, 1]), 10)
    assert answer(script) == ("deadlock", [0, 1])


@BACKENDS
def test_nobody_is_a_straggler_in_a_call_that_all_entered(backend):
    assert answer(waiting_for([], backend=backend)) == ("transport", [])


@given(st.lists(st.tuples(st.integers(0, 7), st.integers(0, 7)), max_size=16))
def test_dead_ends_are_the_components_that_nothing_leaves(edges):
    def successors(node):
        return [end for start, end in edges if start == node]

    reach = {node: frozenset(reachable([node], successors)) for node in range(8)}
    closed = {reach[n] for n in reach[0] | reach[1] if all(n in reach[other] for other in reach[n])}
    found = [frozenset(component) for component in dead_ends([0, 1], successors)]
    assert (set(found), len(found)) == (closed, len(closed))


@pytest.mark.parametrize(("steps", "kind"), [(1, "deadlock"), (15, "healthy")])
def test_queues_in_opposite_orders_are_a_deadlock_unless_the_hosts_got_far_past_them(steps, kind):
    script = Script(2, "nccl")
    groups = [script.world, script.group([0, 1])]
    for at in range(1, steps + 1):
        for process in script:
            for group in groups[:: 1 - 2 * process.rank]:
                process.call("all_reduce", group, at, state=State.UNKNOWN)
    verdict = script.verdict()
    assert (verdict.kind, verdict.proven) == (kind, False)


def test_without_a_progress_signal_the_hardware_is_never_blamed():
    script = Script(3, "nccl")
    script.together("all_reduce", script.world, 10, state=State.UNKNOWN)
    assert answer(script) == ("healthy", [])


@pytest.mark.parametrize(("seen_at", "is_one_moment"), [(60, False), (99, True)])
def test_summaries_of_different_moments_prove_no_cycle(seen_at, is_one_moment):
    script = Script(2).warm_up()
    script[0].call("recv", script.world, 10, peer=1)
    script[1].call("recv", script.world, 65, peer=0)
    script[0].fields |= dict.fromkeys(("observed_at", "heartbeat_at"), script[0].clock(seen_at))
    assert rounds._is_one_moment(Case(script.job())) == is_one_moment
