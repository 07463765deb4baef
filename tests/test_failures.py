"""Who failed first, on written-down evidence in which the times or the exit codes are poor."""

import signal

import pytest

from ncclwatch.model.known_errors import KNOWN_ERRORS
from ncclwatch.model.process import Ending, Origin, Raised
from tests.synthetic import Script

PEER_GONE = "RuntimeError: [gloo/transport/tcp/pair.cc:547] Connection closed by peer"


def answer(script):
    verdict = script.verdict()
    return verdict.kind, verdict.culprits


def end(process, at, **how):
    process.fields["ending"] = Ending(died_at=process.clock(at), **how)


def lose_a_peer(process, group, at):
    process.call("all_reduce", group, 10, at, error=PEER_GONE)
    end(process, at + 0.5, script_ended_at=process.clock(at), exception=PEER_GONE, exit_code=1)


@pytest.mark.parametrize("witnessed", [True, False])
def test_the_launchers_victim_is_not_blamed_where_no_exit_code_was_seen(witnessed):
    script = Script(4).warm_up()
    lose_a_peer(script[0], script.world, 10.5)
    script[1].call("all_reduce", script.world, 10)
    script[2].call("all_reduce", script.world, 10)
    for rank, at in {1: 10.6, 2: 10.6, 3: 10.5}.items():
        end(script[rank], at if witnessed else 10 + rank / 100, witnessed=witnessed)
    assert answer(script) == ("crash", [3])


def test_nobody_is_blamed_among_equal_suspects():
    script = Script(4).warm_up()
    for rank in (0, 1):
        lose_a_peer(script[rank], script.world, 10.5)
        end(script[rank + 2], 10.2, witnessed=False)
    assert answer(script) == ("unknown", [])


def test_a_rank_last_seen_before_the_bad_call_that_aborted_it_is_innocent():
    script = Script(3).warm_up()
    script.together("all_reduce", script.world, 10, but=[2])
    script[2].call("all_reduce", script.world, 10.1, numel=8)
    end(script[0], 10.001, exit_code=-signal.SIGABRT, witnessed=False)
    assert answer(script) == ("mismatch", [2])


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_job_that_was_ended_as_a_whole_has_no_culprit(number):
    script = Script(4).warm_up()
    for process in script:
        end(process, 3.5 + process.rank / 1000, exit_code=-number)
    assert answer(script) == ("unknown", [])


def test_a_rank_that_outlasts_sigterm_and_gets_sigkill_has_not_crashed():
    script = Script(4).warm_up()
    for process in script:
        end(process, 3.5 if process.rank else 33.5, exit_code=-15 if process.rank else -9)
    assert answer(script) == ("unknown", [])


def test_a_broken_gpu_is_a_device_fault():
    script = Script(2, "nccl").warm_up()
    error = "RuntimeError: CUDA error: uncorrectable ECC error encountered"
    end(script[1], 5, script_ended_at=script[1].clock(5), exception=error, exit_code=1)
    assert answer(script) == ("device", [1])


def test_an_unseen_death_that_is_dated_earlier_does_not_beat_a_segfault():
    script = Script(4).warm_up()
    for rank in (0, 2):
        lose_a_peer(script[rank], script.world, 10.5)
    end(script[3], 3.1, witnessed=False)
    end(script[1], 3.2, exit_code=-signal.SIGSEGV, witnessed=False)
    assert answer(script) == ("crash", [1])


def test_a_timeout_that_ended_a_thread_counts_though_its_rank_went_on():
    script, error = Script(2).warm_up(), "RuntimeError: [gloo] Timed out waiting"
    metrics = script.group([0, 1])
    script[1].call("all_reduce", metrics, 10, 22, error=error, thread=2)
    script[1].fields["raised"] = [Raised(Origin.THREAD, script[1].clock(22), error, (), "log", 0)]
    script[0].call("all_reduce", script.world, 10, 22.2)
    script[1].call("all_reduce", script.world, 22.1, 22.2)
    script[0].call("all_reduce", metrics, 22.3, 22.4, error=PEER_GONE, thread=2)
    assert answer(script) == ("deadlock", [0, 1])


def test_a_known_error_that_is_still_unwinding_gets_its_remedy():
    script, error = Script(3).warm_up(), "torch.OutOfMemoryError: CUDA out of memory."
    script.together("all_reduce", script.world, 10, but=[1])
    cleanup = script[1].call("barrier", script.world, 10.1)
    handled = Raised(Origin.HANDLED, script[1].clock(10), error, (), "MainThread", cleanup["index"])
    script[1].fields["raised"] = [handled]
    assert answer(script) == ("crash", [1])
    assert script.verdict().advice == [KNOWN_ERRORS["cuda memory"].advice]


@pytest.mark.parametrize(
    "error", ["OSError: [Errno 98] Address already in use", "OSError: [Errno 113] No route to host"]
)
def test_a_scripts_own_network_error_is_not_taken_for_the_backends(error):
    script = Script(2).warm_up()
    end(script[1], 5, script_ended_at=script[1].clock(5), exception=error, exit_code=1)
    assert answer(script) == ("crash", [1])
    assert script.verdict().advice == ["Fix the error at train.py:1."]


@pytest.mark.parametrize(
    "error",
    [
        "KeyError: 'NCCL_SOCKET_IFNAME'",
        "TypeError: ProcessGroupGloo() got an unexpected keyword argument 'timeout'",
        "AssertionError: this script needs NCCL",
        "ValueError: ProcessGroupNCCL is only supported with GPUs, no GPUs found!",
        "RuntimeError: Distributed package doesn't have NCCL built in",
        "RuntimeError: Input tensor data type is not supported for NCCL process group: Short",
    ],
)
def test_an_own_error_that_names_the_backend_is_no_echo(error):
    script = Script(2).warm_up()
    end(script[1], 5.02, script_ended_at=script[1].clock(5), exception=error, exit_code=1)
    end(script[0], 5.04, exit_code=-signal.SIGTERM)
    assert answer(script) == ("crash", [1])


def test_an_error_that_wraps_the_backends_is_still_an_echo():
    script, error = Script(2).warm_up(), f"ValueError: the step failed: {PEER_GONE}"
    end(script[1], 5.5, script_ended_at=script[1].clock(5), exception=error, exit_code=1)
    assert script.verdict().culprits == []


@pytest.mark.parametrize(("other_code", "culprits"), [(3, []), (None, []), (0, [0])])
def test_a_code_that_every_rank_may_have_chosen_blames_nobody(other_code, culprits):
    script = Script(2).warm_up()
    for process, code in zip(script, (3, other_code), strict=True):
        end(process, 8, script_ended_at=process.clock(5), exit_code=code)
    assert script.verdict().culprits == culprits
