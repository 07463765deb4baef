"""What the job's log gets over days of stalls."""

from ncclwatch.model.verdict import Finding, Stall, Verdict
from ncclwatch.sidecar.announcer import Announcer
from tests.synthetic import stack_at

HOUR = 3600


def play(announcer, began_at, seconds, function="save_checkpoint"):
    """Ask once a second from the threshold on, and return what was printed."""
    evidence = [
        Finding("waiter", "Rank 1 waits", [1], stack_at("barrier")),
        Finding("culprit", "Rank 0 is late", [0], stack_at(function)),
    ]
    printed = []
    for waited in range(30, seconds):
        stall = Stall(began_at, waited, timeout=600, ongoing=True)
        verdict = Verdict("straggler", [0], "high", "rank 0 is late", evidence, stall=stall)
        printed.append(announcer.stalled(verdict, stall, began_at + waited))
    printed.append(announcer.resolved(began_at + seconds)[1])
    return [text.splitlines()[0] for text in printed if text]


def test_an_hourly_checkpoint_is_told_once():
    announcer = Announcer()
    days = [play(announcer, hour * HOUR, 60 + hour % 20) for hour in range(100)]
    assert [len(messages) for messages in days] == [2] + [0] * 99
    assert "resolved after 1m00s" in days[0][1]


def test_a_routine_stall_is_told_again_when_it_lasts_much_longer():
    announcer = Announcer()
    play(announcer, 0, 60)
    assert "Timeout in 8m30s" in play(announcer, HOUR, 500)[0]


def test_even_a_routine_stall_is_told_before_the_timeout():
    announcer = Announcer()
    play(announcer, 0, 440)
    assert "Timeout in 2m30s" in play(announcer, HOUR, 599)[0]


def test_a_stall_elsewhere_is_told_at_once():
    announcer = Announcer()
    play(announcer, 0, 60)
    assert "Timeout in 9m30s" in play(announcer, HOUR, 40, "ask_server")[0]
