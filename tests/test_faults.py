"""Whatever is wrong with the host, the job's result and exit code stay as they are."""

import os
import signal
import subprocess
import sys

import pytest

import ncclwatch
from tests.harness import REPOSITORY, RunningJob, reserved_port, sidecars_under, until
from tests.jobs.faulty_hosts import trains

NOBODY = 65534
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to mount or change user")


@pytest.fixture(scope="module")
def weights(zygote, tmp_path_factory):
    folder = tmp_path_factory.mktemp("bare")
    env = {"NCCLWATCH_DIR": str(folder), "NCCLWATCH_SPOOL_DIR": str(folder)}
    job = RunningJob(zygote, folder / "job", trains, ["none", False], 2, env)
    assert job.exit_codes() == [0, 0], job.log
    return job.result(0)


@pytest.fixture
def unharmed(weights, tmp_path):
    def check(job, warning=None):
        assert job.exit_codes() == [0, 0], job.log
        assert [job.result(0), job.result(1)] == [weights] * 2
        job.wait_for_log(warning or "")
        until(lambda: not sidecars_under(tmp_path))
        assert len(job.messages) == bool(warning), job.log
        return job

    return check


@pytest.fixture
def mounted(tmp_path):
    def mount(options):
        (folder := tmp_path / "traces").mkdir()
        subprocess.run(["mount", "-t", "tmpfs", "-o", options, "none", folder], check=True)

    yield mount
    subprocess.run(["umount", "--lazy", tmp_path / "traces"])


def is_whole(job):
    verdict = job.analyze()
    return (verdict.kind, verdict.confidence, len(verdict.job.ranks)) == ("healthy", "high", 2)


def paused(launch, tmp_path):
    job = launch(trains, "pause")
    until(
        lambda: len(list(job.folder.glob("paused-*"))) == 2 and list(job.output.glob("*/*.trace"))
    )
    (sidecar,) = sidecars_under(tmp_path)
    return job, sidecar


@needs_root
@pytest.mark.parametrize(("options", "warning"), [("size=4k", "No space"), ("ro", "Read-only")])
def test_a_full_or_read_only_output_folder(launch, unharmed, mounted, options, warning):
    mounted(options)
    assert is_whole(unharmed(launch(trains), warning))


@pytest.mark.parametrize("variable", ["NCCLWATCH_DIR", "NCCLWATCH_SPOOL_DIR"])
def test_a_folder_that_cannot_be_made(launch, unharmed, tmp_path, variable):
    (tmp_path / "file").touch()
    job = unharmed(launch(trains, **{variable: tmp_path / "file/folder"}), "Not a directory")
    assert variable == "NCCLWATCH_SPOOL_DIR" or is_whole(job)


def test_an_output_folder_that_blocks(launch, weights, tmp_path):
    job = launch(trains, "output blocks")
    assert (job.exit_codes(), job.result(0)) == ([0, 0], weights)
    (sidecar,) = sidecars_under(tmp_path)
    until(lambda: os.readlink(f"/proc/{sidecar.pid}/fd/2") == os.devnull)
    assert (is_whole(job), job.messages) == (True, [])


@needs_root
@pytest.mark.parametrize("fault", ["tiny shm", "shm fills up"])
def test_a_tiny_or_full_shared_memory(launch, unharmed, fault):
    job = unharmed(launch(trains, fault))
    until(lambda: list(job.output.glob("*/*.trace")) and is_whole(job))


@needs_root
def test_no_room_for_the_rings(launch, unharmed):
    unharmed(launch(trains, "no room for the rings"), "No space")


def test_a_killed_sidecar(launch, unharmed, tmp_path):
    job, sidecar = paused(launch, tmp_path)
    sidecar.kill()
    job.release()
    assert is_whole(unharmed(job))
    assert all(rank.ending for rank in job.load().ranks.values())


def test_a_stopped_sidecar_does_not_outlive_the_job(launch, unharmed, tmp_path):
    job, sidecar = paused(launch, tmp_path)
    sidecar.send_signal(signal.SIGSTOP)
    job.release()
    assert is_whole(unharmed(job))
    assert job.spools == []


@pytest.mark.parametrize(
    "py_spy_does", [None, "echo Permission denied >&2; exit 1", "exec sleep 600"]
)
def test_py_spy_missing_denied_or_hanging(launch, weights, tmp_path, py_spy_does):
    if py_spy_does:
        (tmp_path / "py-spy").write_text(f"#!/bin/sh\n{py_spy_does}\n")
        (tmp_path / "py-spy").chmod(0o755)
    job = launch(trains, "pause", NCCLWATCH_PY_SPY=tmp_path / "py-spy", NCCLWATCH_STALL_SECONDS=1)
    until(lambda: len(list(job.folder.glob("paused-*"))) == 2)
    until(lambda: any(sample.problem for sample in job.load().ranks[0].samples))
    job.release()
    assert (job.exit_codes(), job.result(0), is_whole(job)) == ([0, 0], weights, True)


def test_an_error_in_our_hook(launch, unharmed):
    job = unharmed(launch(trains, "error in our hook"), "ZeroDivisionError")
    assert (job.analyze().culprits, len(job.load().ranks[0].calls) > 3) == ([], True)


def test_a_torch_without_an_interface(launch, unharmed):
    job = unharmed(launch(trains, "missing interface"), "lacks an interface")
    assert (job.spools, job.output.exists()) == ([], False)


@pytest.mark.parametrize("fault", ["signal handler", "group churn"])
def test_unusual_calls(launch, unharmed, fault):
    job = unharmed(launch(trains, fault))
    assert is_whole(job), job.analyze()
    assert job.spools == []


def test_two_jobs_on_a_node_and_in_a_folder(launch, unharmed, tmp_path):
    for job in [launch(trains), launch(trains)]:
        unharmed(job)
    runs = [ncclwatch.analyze(run) for run in (tmp_path / "traces").iterdir()]
    assert [(run.kind, len(run.job.ranks)) for run in runs] == [("healthy", 2)] * 2


@needs_root
def test_a_user_who_is_not_root(weights, tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    os.chown(home, NOBODY, NOBODY)
    # It may read any file, since Python and the test's folder may lie in root's own.
    become = ["setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"]
    become += ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
    env = {"NCCLWATCH_DIR": f"{home}/traces", "NCCLWATCH_SPOOL_DIR": str(home), "HOME": str(home)}
    env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(reserved_port()), "WORLD_SIZE": "2"}
    ranks = [
        subprocess.Popen(
            [*become, sys.executable, "-m", "tests.jobs.faulty_hosts"],
            cwd=home,
            env=os.environ | env | {"RANK": rank, "PYTHONPATH": str(REPOSITORY)},
            stderr=subprocess.PIPE,
        )
        for rank in "01"
    ]
    said = [rank.communicate()[1] for rank in ranks]
    assert ([rank.returncode for rank in ranks], b"ncclwatch" in b"".join(said)) == ([0, 0], False)
    assert weights in (home / "result-0").read_text()
    assert ncclwatch.analyze(home / "traces").confidence == "high"
    spools = home / f"ncclwatch-{NOBODY}"
    assert (spools.stat().st_mode & 0o777, list(spools.iterdir())) == (0o700, [])
