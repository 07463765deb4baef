"""Jobs on several hosts, whose clocks differ by minutes."""

import os
import shutil
import signal
from contextlib import suppress

import psutil
import pytest

import ncclwatch
from tests.cluster import Cluster, can_make_hosts
from tests.harness import sidecars_under, until
from tests.jobs import nodes

pytestmark = pytest.mark.skipif(not can_make_hosts(), reason="needs `ip netns`, and so root")
EITHER_WAY = pytest.mark.parametrize("shared", [True, False], ids=["shared folder", "store"])


@pytest.fixture
def cluster(zygote, tmp_path):
    cluster = Cluster(zygote, tmp_path)
    yield cluster
    cluster.close()


def helpers_under(folder):
    found = psutil.process_iter(["cmdline", "ppid"])
    sidecars = {sidecar.pid for sidecar in sidecars_under(folder)}
    return [p for p in found if p.info["ppid"] in sidecars and "store_helper" in str(p.info)]


def gathered(jobs, folder):
    for job in jobs:
        job.kill()
    until(lambda: not sidecars_under(folder))
    for node, job in enumerate(jobs):
        shutil.copytree(job.output, folder / "gathered" / f"from-node{node}")
    return ncclwatch.analyze(folder / "gathered")


@EITHER_WAY
def test_every_node_prints_the_one_verdict(cluster, tmp_path, shared):
    jobs = cluster.start(nodes.with_fault, "stuck", [4, 5], nodes=3, shared=shared)
    assert helpers_under(tmp_path) == []
    cluster.release()
    for job in jobs:
        job.wait_for_log("ranks 4-5 are holding up 4 ranks (straggler)")
        assert "(node2)" in job.log
        assert "ask_silent_server" in job.log
    assert [len(job.messages) for job in jobs] == [1, 1, 1] or not shared
    until(lambda: not helpers_under(tmp_path))

    verdict = gathered(jobs, tmp_path)
    assert (verdict.culprits, verdict.job.missing_ranks) == ([4, 5], [])
    offsets = verdict.situation.clock_offsets
    assert list(offsets.values()) == pytest.approx([0, 400, -250], abs=0.5)
    assert ncclwatch.analyze(*(job.output for job in jobs)).culprits == [4, 5]
    assert shared or "all nodes was: ranks 4-5 are" in " ".join(jobs[0].analyze().notices)


def test_a_stall_across_nodes_that_resolves_leaves_a_healthy_run(cluster, tmp_path):
    jobs = cluster.start(nodes.with_fault, "late", [3], shared=True)
    cluster.release()
    jobs[0].wait_for_log("rank 3 is holding up 3 ranks")
    cluster.release("resume")
    for job in jobs:
        job.finish()
    until(lambda: not sidecars_under(tmp_path))
    assert "waiting for rank 3" in str(verdict := jobs[0].analyze())
    assert verdict.kind == "healthy"
    assert {path.suffix for path in verdict.path.iterdir()} == {".trace"}


def test_a_mismatch_across_nodes_is_proven_and_aborted_on_each(cluster):
    jobs = cluster.start(
        nodes.with_fault, "other op", [2, 3], nodes=3, shared=True, NCCLWATCH_ON_HANG="abort"
    )
    cluster.release()
    for job in jobs:
        job.wait_for_log("ranks 2-3 differ in the op")
        assert 0 not in job.exit_codes()


def test_a_node_that_crashed_and_left_is_still_heard(cluster):
    survivor, crashed = cluster.start(nodes.crashes_unnoticed)
    crashed.release()
    try:
        crashed.wait_for_file("ended")
        os.kill(crashed.pids[1], signal.SIGKILL)
        os.kill(crashed.pids[0], signal.SIGTERM)
        survivor.release()
        survivor.wait_for_log("rank 3 raised ValueError")
    finally:
        for pid in crashed.pids:
            with suppress(ProcessLookupError):
                os.killpg(pid, signal.SIGKILL)


@pytest.mark.parametrize("lost", [0, 1], ids=["the store's host", "another"])
def test_after_a_lost_node_the_other_tells_what_it_knows(cluster, tmp_path, lost):
    survivor = cluster.start(nodes.with_fault)[1 - lost]
    until(lambda: list(survivor.output.glob("*/*.trace")))
    cluster.lose(lost)
    survivor.wait_for_log(f"no current trace of ranks {2 * lost}-{2 * lost + 1} (unknown)")
    assert all("(unknown)" in message for message in survivor.messages)
    survivor.kill()
    until(lambda: not survivor.spools)
    assert (survivor.analyze().culprits, len(survivor.load().ranks)) == ([], 2)


@EITHER_WAY
def test_a_cut_link_is_transport(cluster, tmp_path, shared):
    jobs = cluster.start(nodes.reduces_when_released, shared=shared)
    cluster.unplug(1)
    cluster.release()
    for job in jobs:
        job.wait_for_log("(transport" if shared else "(unknown)")
    verdict = gathered(jobs, tmp_path)
    assert (verdict.kind, verdict.culprits) == ("transport", []), verdict


def test_a_stall_that_ends_in_mid_round_does_not_block_the_next(cluster):
    jobs = cluster.start(nodes.stalls_unheard_then_deadlocks, shared=True)
    cluster.release()
    until(lambda: list(jobs[0].output.glob("*/.exchange/summaries-1")))
    cluster.release("resume")
    for job in jobs:
        job.wait_for_log("(deadlock")
