"""Random programs with one fault each, under blocking and queued semantics."""

import json
from random import Random

import pytest

from ncclwatch.diagnosis.engine import diagnose
from ncclwatch.model.job import Job
from ncclwatch.views.json_report import render_json
from ncclwatch.views.terminal import HEIGHT, render
from tests.simulator.cases import FAULTS, make_case

CASES_OF_EACH = 160
CAN_RESOLVE = ("healthy", "slow", "straggler", "device", "transport")


def with_files_removed(job, random):
    kept = random.sample(sorted(job.ranks), random.randint(1, len(job.ranks) - 1))
    return Job(job.world_size, {rank: job.ranks[rank] for rank in sorted(kept)})


@pytest.mark.parametrize("first_seed", range(len(FAULTS)), ids=[f.__name__ for f in FAULTS])
def test_exactly_the_guilty_are_named(first_seed):
    semantics, wrapped = set(), 0
    for seed in range(first_seed, CASES_OF_EACH * len(FAULTS), len(FAULTS)):
        job, (kind, culprits), case = make_case(seed)
        verdict = diagnose(job)
        report = f"seed {seed}\n{render(verdict)}"
        assert (verdict.kind, verdict.culprits) == (kind, culprits), report
        assert not (verdict.proven and kind in CAN_RESOLVE), report
        assert json.loads(render_json(verdict))["kind"] == kind
        assert report.count("\n") <= HEIGHT, report

        partial = diagnose(with_files_removed(job, Random(seed)))
        assert set(partial.culprits) <= set(culprits), f"seed {seed}\n{render(partial)}"
        assert partial.kind == "healthy" or kind != "healthy", f"seed {seed}\n{render(partial)}"
        semantics.add(case.queued)
        wrapped += any(len(rank.records) < rank.calls_issued for rank in job.ranks.values())
    assert semantics == {"slow": {False}, "device": {True}}.get(kind, {False, True})
    assert wrapped or kind == "slow"
