"""Graph replays, symmetric memory and direct NCCL calls are unseen, and must blame nobody."""

import pytest

from ncclwatch.model.frames import frame_at
from ncclwatch.model.ops import State
from tests.synthetic import Script, stack_at

PACKAGES = "/env/lib/python3.11/site-packages"
UNSEEN_CALLS = [
    frame_at(f"{PACKAGES}/torch/cuda/graphs.py", "CUDAGraph.replay", 9),
    frame_at(f"{PACKAGES}/torch/distributed/_symmetric_memory/__init__.py", "rendezvous", 9),
    frame_at(f"{PACKAGES}/vllm/distributed/device_communicators/pynccl.py", "all_reduce", 9),
]


@pytest.mark.parametrize("has_status", [True, False])
def test_a_rank_that_replays_what_another_calls_is_neither_behind_nor_wrong(has_status):
    script = Script(2, "nccl")
    script[0].replays = True
    script[0].call("all_reduce", script.world, 1, 1.1, state=State.CAPTURED, numel=8)
    ends = {} if has_status else {"state": State.UNKNOWN}
    for at in (2, 3, 4):
        script[1].call("all_reduce", script.world, at, has_status and at + 0.1, numel=8, **ends)
    script.together("barrier", script.world, 5, has_status and 5.1, **ends)
    assert script.verdict().kind == "healthy"


def test_calls_that_hang_side_by_side_are_still_compared_after_a_capture():
    script = Script(3, "nccl").warm_up()
    for process in script:
        process.replays = True
        process.call("barrier" if process.rank == 1 else "all_reduce", script.world, 50)
    assert (script.verdict().kind, script.verdict().culprits) == ("mismatch", [1])


@pytest.mark.parametrize("frame", [*UNSEEN_CALLS, None], ids=lambda f: f.function if f else "item")
@pytest.mark.parametrize(
    ("waiters", "expected"),
    [([0], ("unknown", [], "low")), ([0, 2], ("straggler", [1], "medium"))],
)
def test_a_rank_in_an_unseen_call_is_named_only_if_everyone_waits_for_it(frame, waiters, expected):
    script = Script(3, "nccl").warm_up()
    script.together("all_reduce", script.group([1, *waiters]), 50, but=[1])
    script[1].replays = frame is None
    script[1].seen_at(99, (*stack_at("step"), *filter(None, [frame])), cpu=1.0)
    verdict = script.verdict()
    assert (verdict.kind, verdict.culprits, verdict.confidence) == expected


def test_the_rank_that_the_unseen_call_waits_for_takes_the_blame():
    script = Script(3, "nccl").warm_up()
    script[0].call("all_reduce", script.world, 50)
    script[1].seen_at(99, (*stack_at("step"), UNSEEN_CALLS[2]))
    script[2].seen_at(99, stack_at("read_batch"))
    assert script.verdict().culprits == [2]
