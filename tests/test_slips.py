"""Skipped calls, several faults at once, and slow ranks, on written-down evidence."""

import pytest

from ncclwatch.model.process import Ending, Origin, Raised
from tests.harness import findings
from tests.synthetic import Script, stack_at


def look_alike_calls(script, lines_of):
    """Each rank makes its own list of calls, and then a barrier at which the job hangs."""
    lines = {process.rank: lines_of(process.rank) for process in script}
    paired = min(map(len, lines.values()))
    for process in script:
        calls = [*(("all_reduce", line) for line in lines[process.rank]), ("barrier", 90)]
        for n, (op, line) in enumerate(calls[: paired + 1]):
            done = 1 + n / 10 + 0.01 if n < paired else None
            process.call(op, script.world, 1 + n / 10, done, stack=stack_at("step", line))
    return script.verdict()


def without(lines, place):
    return lines if place is None else lines[:place] + lines[place + 1 :]


def test_two_ranks_that_skip_at_different_steps_do_not_outvote_the_third():
    skips = {1: 4, 2: 10}
    verdict = look_alike_calls(Script(3), lambda rank: without([6, 7] * 10, skips.get(rank)))
    assert (verdict.kind, verdict.culprits) == ("mismatch", [1, 2])


def test_a_ranks_own_branch_is_not_taken_for_the_skipped_call():
    def lines(rank):
        return without([9 if rank else 7, 11] * 6, 7 if rank == 2 else None)

    verdict = look_alike_calls(Script(3), lines)
    assert verdict.culprits == [2]
    assert findings(verdict, "cause")[0].stack == stack_at("step", 11)


def test_the_skip_that_closed_a_cycle_is_shown():
    script = Script(3)
    pair = script.group([1, 2])
    for step in range(1, 4):
        script.together("all_reduce", pair, step, step + 0.1, stack=stack_at("step", 7))
        script.together(
            "all_reduce", script.world, step + 0.2, step + 0.3, stack=stack_at("step", 8)
        )
    script[1].call("all_reduce", pair, 5, stack=stack_at("step", 7))
    script.together("all_reduce", script.world, 5, but=[1], stack=stack_at("step", 8))
    (cause,) = findings(script.verdict(), "cause")
    assert (cause.ranks, cause.stack) == ([2], stack_at("step", 7))


@pytest.mark.parametrize("fault", ["mismatch", "crash"])
def test_a_straggler_elsewhere_is_named_as_well(fault):
    script = Script(5).warm_up()
    first, second = script.group([0, 1, 2]), script.group([3, 4])
    script.together("all_reduce", first, 10, but=[2])
    if fault == "mismatch":
        script[2].call("barrier", first, 10)
    else:
        at = script[2].clock(10)
        script[2].fields["ending"] = Ending(at, "ValueError: x", died_at=at, exit_code=1)
    script[3].call("all_reduce", second, 10)
    verdict = script.verdict()
    assert (verdict.kind, verdict.culprits) == (fault, [2, 4])


@pytest.mark.parametrize(("raised_at", "is_shown"), [(0.5, False), (3.5, True)])
def test_a_tasks_error_is_suspect_only_just_before_the_stall(raised_at, is_shown):
    script = Script(2).warm_up()
    script[0].call("all_reduce", script.world, 10)
    error = Raised(Origin.TASK, script[1].clock(raised_at), "ImportError: x", (), "pool", 0)
    script[1].fields["raised"] = [error]
    assert bool(findings(script.verdict(), "cause")) == is_shown


def paced(lateness):
    """Rank 2 comes to each call that much later than the others."""
    script, now = Script(3), 1.0
    for late in lateness:
        for process in script:
            arrives = now + 0.02 + late * (process.rank == 2)
            process.call("all_reduce", script.world, arrives, now + 0.021 + late)
        now += 0.021 + late
    return script.verdict(now=now)


@pytest.mark.parametrize(("every", "kind"), [(10, "slow"), (33, "healthy")])
def test_a_rank_that_is_late_now_and_then_is_slow_but_a_few_checkpoints_are_not(every, kind):
    assert paced(0.06 * every * (step % every == 0) for step in range(1, 101)).kind == kind


@pytest.mark.parametrize("pause", [1.2, 20])
@pytest.mark.parametrize(("usually", "culprits"), [(0.08, [2]), (0.001, [])])
def test_one_pause_neither_hides_a_slow_rank_nor_makes_one(pause, usually, culprits):
    assert paced(usually + pause * (step == 17) for step in range(40)).culprits == culprits
