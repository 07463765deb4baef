import os
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest
from hypothesis import settings

from tests.harness import REPOSITORY, RunningJob, sidecars_under

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")
os.environ["MPLBACKEND"] = "agg"
os.environ.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1", TORCHINDUCTOR_COMPILE_THREADS="1")


@pytest.fixture(autouse=True)
def private_folders(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("NCCLWATCH_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("NCCLWATCH_DIR", str(tmp_path / "traces"))
    monkeypatch.setenv("NCCLWATCH_SPOOL_DIR", str(tmp_path / "spool"))
    yield
    if (tmp_path / "spool").exists():
        for sidecar in psutil.wait_procs(sidecars_under(tmp_path), timeout=0)[1]:
            with suppress(psutil.NoSuchProcess):
                sidecar.kill()


@pytest.fixture(scope="session")
def zygote():
    clean = {name: value for name, value in os.environ.items() if not name.startswith("NCCLWATCH_")}
    with subprocess.Popen(
        [sys.executable, "-u", "-m", "tests.zygote"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env=clean | {"PYTHONPATH": str(REPOSITORY)},
    ) as process:
        assert process.stdout.readline().startswith("ready")
        yield process


@pytest.fixture
def launch(zygote, tmp_path, private_folders):
    """`launch(program, *args, ranks=2, **environment)` starts a job and returns at once."""
    jobs = []

    def start(program, *args, ranks=2, **environment):
        ours = {name: value for name, value in os.environ.items() if name.startswith("NCCLWATCH_")}
        env = ours | {name: str(value) for name, value in environment.items()}
        jobs.append(RunningJob(zygote, tmp_path / f"job-{len(jobs)}", program, args, ranks, env))
        return jobs[-1]

    yield start
    for job in jobs:
        job.kill()
