"""Real NCCL. Each job's log and traces stay in the test's folder."""

import re
import subprocess
import time

import pytest
import torch
import torch.distributed as dist

import ncclwatch
from ncclwatch.model.ops import State
from tests.harness import REPOSITORY, findings, functions, sidecars_under, torchrun_command, until
from tests.jobs import nccl
from tests.jobs.common import TORCH

HAS_NCCL = torch.cuda.is_available() and dist.is_nccl_available()
ON_NCCL = [pytest.mark.gpu, pytest.mark.skipif(not HAS_NCCL, reason="needs a GPU and NCCL")]
FAULTS = {
    "straggler": ("straggler", [0]),
    "mismatch": ("mismatch", [1]),
    "deadlock": ("deadlock", [0, 1]),
    "crash": ("crash", [2]),
    "lazy_setup": ("straggler", [1]),
    "numbering": ("straggler", [0]),
}


def on_nccl(test):
    return ON_NCCL[0](ON_NCCL[1](test))


def play(scenario, folder, until_it_says=None):
    """Not every hang on NCCL ever times out, so the job may be ended once it has been judged."""
    command = [*torchrun_command(3), "--module", "tests.jobs.nccl", scenario, "nccl"]
    log, deadline = folder / "job.log", time.monotonic() + 300
    with log.open("w") as file:
        job = subprocess.Popen(command, cwd=REPOSITORY, stdout=file, stderr=subprocess.STDOUT)
    try:
        while job.poll() is None and not (until_it_says and until_it_says in log.read_text()):
            assert time.monotonic() < deadline, log.read_text()
            time.sleep(0.2)
    finally:
        job.terminate()
        job.wait()
    until(lambda: not sidecars_under(folder))
    return log.read_text(), ncclwatch.analyze()


def has_classic_nccl():
    c10d = torch._C._distributed_c10d
    return hasattr(c10d, "_dump_nccl_trace_json") and TORCH < (2, 15)


@on_nccl
@pytest.mark.parametrize("scenario", FAULTS)
def test_a_fault_is_told_live_and_afterwards(scenario, tmp_path):
    log, verdict = play(scenario, tmp_path, until_it_says="Full report")
    assert (verdict.kind, verdict.culprits) == FAULTS[scenario], f"{verdict}\n{log}"
    assert f"({verdict.kind}" in " ".join(log.split())
    if verdict.kind == "straggler":
        assert "generate" in functions(findings(verdict, "culprit")[0].stack)


@on_nccl
def test_a_kernel_that_never_ends_blames_no_other_rank(tmp_path):
    if not has_classic_nccl():
        pytest.skip("needs a backend that reports its progress")
    log, verdict = play("endless_kernel", tmp_path, until_it_says="Full report")
    assert verdict.kind in ("device", "transport"), f"{verdict}\n{log}"
    assert set(verdict.culprits) <= {1}


@on_nccl
def test_a_graph_is_captured_and_replayed_with_no_alarm(tmp_path):
    log, verdict = play("graph", tmp_path)
    assert (verdict.kind, "ncclwatch:" in log) == ("healthy", False), f"{verdict}\n{log}"
    assert [call.state for call in verdict.job.ranks[0].calls].count(State.CAPTURED) == 1


@on_nccl
def test_our_numbers_are_the_watchdogs(tmp_path):
    if not has_classic_nccl():
        pytest.skip("the new backend's messages have no numbers")
    log, verdict = play("numbering", tmp_path, until_it_says="Watchdog caught")
    theirs = re.search(r"SeqNum=(\d+), OpType=ALLREDUCE, NumelIn=112", log)
    assert int(theirs[1]) == verdict.job.ranks[1].calls[-1].seq


@pytest.mark.parametrize("scenario", FAULTS)
def test_the_script_itself_has_its_fault_on_gloo(launch, scenario):
    job = launch(nccl.main, scenario, "gloo", ranks=3)
    job.wait_for_log("Full report")
    assert (job.analyze().kind, job.analyze().culprits) == FAULTS[scenario], job.log
