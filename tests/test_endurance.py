"""Nothing grows in a long job, and nothing is left of many short ones."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import ncclwatch
from tests.harness import RunningJob, sidecars_under, until
from tests.jobs import enduring

pytestmark = pytest.mark.endurance
ENDINGS = ("plain", "destroy", "unwaited", "unwaited, destroy")
SLACK = {"memory": 4 << 20, "descriptors": 2, "disk": 1 << 16}


def test_a_million_collectives(launch):
    job = launch(enduring.soak, 1_000_000, 20, ranks=1)
    while not (job.folder / "exit-0").exists():
        time.sleep(1)
    usage = job.finish().result(0)
    print(usage[4], usage[-1])
    for name in usage[0]:
        early, late = (min(one[name] for one in part) for part in (usage[4:10], usage[-6:]))
        assert late - early <= SLACK[name.split()[-1]], (name, usage)
    assert job.analyze().summary == "no hang in 1,000,000 calls by 1 rank"
    assert job.messages == []


def test_two_hundred_short_jobs(zygote, tmp_path):
    env = {"NCCLWATCH_DIR": f"{tmp_path}/traces", "NCCLWATCH_SPOOL_DIR": f"{tmp_path}/spool"}

    def run(number):
        ending = ENDINGS[number % len(ENDINGS)]
        job = RunningJob(zygote, tmp_path / str(number), enduring.short, [ending], 2, env)
        try:
            return ending, job.exit_codes(), job
        finally:
            job.kill()

    with ThreadPoolExecutor(3) as pool:
        ended = list(pool.map(run, range(200)))
    until(lambda: not sidecars_under(tmp_path))
    assert [(how, codes, job.log) for how, codes, job in ended if any(codes) or job.messages] == []
    assert list((tmp_path / "spool").glob("*/*")) == []
    kinds = [ncclwatch.analyze(run).kind for run in (tmp_path / "traces").iterdir()]
    assert kinds == ["healthy"] * 200
