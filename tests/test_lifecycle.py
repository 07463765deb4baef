"""Turning ncclwatch on and off, forks, and the end of a process."""

import subprocess
import sys

import pytest

from tests.harness import findings, functions, sidecars_under, until
from tests.jobs import lifecycle


@pytest.mark.parametrize(
    ("when", "seqs"), [("before", [1, 2]), ("after", [2]), ("before and after", [1, 2])]
)
def test_enable_before_or_after_init(launch, when, seqs):
    job = launch(lifecycle.enabled, when).finish()
    assert [[call.seq for call in rank.calls] for rank in job.load().ranks.values()] == [seqs] * 2
    assert job.analyze().kind == "healthy"
    assert len(list(job.output.iterdir())) == 1


def test_ranks_that_enable_at_different_times_share_a_run(launch):
    job = launch(lifecycle.enabled_at_different_times).finish()
    assert [[call.seq for call in rank.calls] for rank in job.load().ranks.values()] == [
        [1, 2],
        [2],
    ]
    assert job.analyze().kind == "healthy"


def test_functions_imported_before_enable_are_seen(launch):
    setups = launch(lifecycle.imported_before_enable).finish().load().ranks[0].setup_calls
    assert [setup.function for setup in setups] == ["init_process_group", "destroy_process_group"]


@pytest.mark.parametrize("until_sidecar_leaves", [False, True])
def test_disable_and_enable_again(launch, tmp_path, until_sidecar_leaves):
    job = launch(lifecycle.toggled, until_sidecar_leaves)
    if until_sidecar_leaves:
        assert [job.result(0), job.result(1)] == ["disabled"] * 2
        until(lambda: not job.spools and not sidecars_under(tmp_path))
        job.release()
    calls = job.finish().load().ranks[0].calls
    assert [(call.numel_in, call.seq) for call in calls] == [(1, 1), (3, 3)]
    assert job.analyze().kind == "healthy"
    until(lambda: not job.spools)
    assert len(list(job.output.glob("*/*"))) == 2


def test_a_rank_that_disabled_is_not_blamed(launch):
    job = launch(lifecycle.one_rank_disables)
    job.wait_for_log("Full report")
    assert (job.analyze().kind, job.analyze().culprits) == ("unknown", [])
    job.release()
    assert job.finish().analyze().kind == "healthy"


def test_successive_worlds_share_a_ring_but_no_group(launch):
    job = launch(lifecycle.several_worlds).finish()
    evidence = job.load()
    assert [call.seq for call in evidence.ranks[0].calls] == [1, 1, 1]
    assert len(evidence.groups) == 3
    assert job.analyze().kind == "healthy"


def test_data_loader_workers_record_nothing(launch):
    job = launch(lifecycle.loads_data).finish()
    assert [len(rank.calls) for rank in job.load().ranks.values()] == [4, 4]
    assert [rank.pid for rank in job.load().ranks.values()] == job.pids
    until(lambda: not job.spools)
    assert len(list(job.output.glob("*/*"))) == 2


def test_forked_ranks_record_as_themselves(launch):
    job = launch(lifecycle.forks_its_ranks, False, ranks=1).finish()
    ranks = job.load().ranks
    assert [len(rank.calls) for rank in ranks.values()] == [2, 2]
    assert len({ranks[0].pid, ranks[1].pid, job.pids[0]}) == 3
    assert job.analyze().kind == "healthy"


def test_a_forked_ranks_exception_is_kept(launch):
    job = launch(lifecycle.forks_its_ranks, True, ranks=1)
    assert job.exit_codes() == [1]
    assert job.load().ranks[1].ending.exception == "ValueError: bad batch"


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_script_that_never_becomes_distributed_leaves_nothing(launch, tmp_path, ranks):
    job = launch(lifecycle.never_distributed, ranks=ranks).finish()
    until(lambda: not sidecars_under(tmp_path))
    assert (job.log, job.spools, job.output.exists()) == ("", [], False)


@pytest.mark.parametrize(
    ("how", "described"),
    [
        ("raise", "raised ValueError: bad batch"),
        ("exit", "exited with code 0"),
        ("SIGSEGV", "was killed by SIGSEGV"),
        ("SIGKILL", "was killed by SIGKILL"),
    ],
)
def test_a_rank_that_ends_is_recorded_and_is_no_straggler(launch, how, described):
    job = launch(lifecycle.ends, how, ranks=3)
    until(lambda: list(job.output.glob("*/rank1-*")))
    job.release()
    job.exit_codes()
    ending = job.load().ranks[1].ending
    # Before Linux 6.15, the sidecar cannot read the status of a rank that is already reaped.
    assert ending.describe() == described or ending.exit_code is None
    assert (ending.script_ended_at is None) == how.startswith("SIG")
    verdict = job.analyze()
    assert (verdict.kind, verdict.culprits) == ("exited" if how == "exit" else "crash", [1])
    if how in ("raise", "SIGSEGV"):
        first = findings(verdict, "culprit")[0]
        assert (first.ranks, functions(first.stack)[-1]) == ([1], "ends")


def test_import_and_enable_load_nothing_heavy_until_the_script_does():
    script = """
import importlib.util, sys, ncclwatch
ncclwatch.enable()
importlib.util.find_spec("torch")
assert not {"torch", "numpy", "psutil"} & set(sys.modules)
import torch, torch.distributed as dist
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
dist.barrier()
assert [call.op for call in ncclwatch.load().ranks[0].calls] == ["barrier"]
assert not any("ncclwatch" in type(finder).__module__ for finder in sys.meta_path)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
