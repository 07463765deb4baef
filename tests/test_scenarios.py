"""Every scenario of `ncclwatch demo`, as real processes that run to their own end."""

import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

import ncclwatch
from ncclwatch.demo.catalog import SCENARIOS, play
from ncclwatch.model.wording import ranks_named
from tests.harness import RunningJob, sidecars_under, until
from tests.looking import check_views

# Most of a scenario's time is spent waiting for its timeout.
JOBS_AT_ONCE = 5
# What the report must say, besides the kind and the culprits.
SAYS = {
    "broadcast": ["blocked on a socket", "generate", "not advancing"],
    "chain": ["-> ranks 1, 4, 6 -> rank 5", "wait_for_ever"],
    "two-stragglers": ["wait_for_ever", "in queue"],
    "late-to-init": ["called init_process_group"],
    "late-to-new-group": ["called new_group"],
    "labels": ["[step=7, phase=evaluate]"],
    "dead-thread": ["thread prefetch died of ZeroDivisionError"],
    "dropped-callback": ["KeyError: 'reward'", "store_reward"],
    "data-loader": ["waiting for a data loader worker", "read_samples"],
    "checkpoint": ["writing or reading a checkpoint"],
    "compiling": ["compiling,", "stale lock file"],
    "lock": ["waiting for a lock"],
    "debugger": ["debugger's prompt", "inspect_loss"],
    "stopped": ["stopped, by a signal"],
    "uninterruptible": ["uninterruptible I/O", "open_dataset"],
    "computing": ["busy computing", "search"],
    "native-call": ["holds the GIL"],
    "wrong-op": ["Rank 2 called broadcast #2", "Ranks 0-1, 3 called all_reduce #2"],
    "wrong-size": ["4,096 x float32", "1,024 x float32"],
    "wrong-dtype": ["8 x int32", "cannot be trusted"],
    "wrong-root": ["root 1", "root 0"],
    "wrong-reduce-op": ["max)", "sum)", "cannot be trusted"],
    "wrong-splits": ["Rank 1 sends 5 elements to rank 0, which expects 4"],
    "skipped-call": ["rank 2 skipped all_reduce #8 "],
    "added-call": ["rank 0 added all_reduce #13 "],
    "crossed-groups": ["0 -> 1 -> 2 -> 0"],
    "crossed-threads": ["on thread logger", "hold no lock"],
    "receive-first": ["0 -> 3 -> 2 -> 1 -> 0"],
    "crossed-batches": ["0 -> 1 -> 0", "recv #1"],
    "exception": ["ValueError: the batch has no tokens", "check_batch"],
    "segfault": ["SIGSEGV", "string_at"],
    "killed": ["SIGKILL", "out of memory"],
    "crash-before-joining": ["ValueError: the batch has no tokens", "check_batch"],
    "hang-in-teardown": ["ValueError: the batch has no tokens", "check_batch"],
    "uneven-data": ["uneven data", "uneven_data"],
    "early-break": ["#7", "early_break"],
    "cut-link": ["all_reduce #2", "network"],
    "port-in-use": ["MASTER_PORT", "address already in use"],
    "slow-rank": ["Rank 2", "between slowness.py:19 and slowness.py:18"],
    "slow-stage": ["Rank 1"],
    "skipped-new-group": ["Rank 2 called new_group (ranks 0-2)", "Every rank must call new_group"],
    "long-checkpoint": ["1 stall resolved", "waiting for rank 0"],
}


@pytest.fixture(scope="module")
def played(request, zygote, tmp_path_factory):
    def run(name, folder):
        env = {"NCCLWATCH_DIR": f"{folder}/traces", "NCCLWATCH_SPOOL_DIR": f"{folder}/spool"}
        job = RunningJob(zygote, folder / "job", play, [name], SCENARIOS[name].ranks, env)
        try:
            job.end_as_a_launcher_would()
        finally:
            job.kill()
        until(lambda: not sidecars_under(folder))
        return job

    chosen = (item for item in request.session.items if "played" in item.fixturenames)
    names = dict.fromkeys(item.callspec.params["name"] for item in chosen)
    with ThreadPoolExecutor(JOBS_AT_ONCE) as pool:
        yield {name: pool.submit(run, name, tmp_path_factory.mktemp(name)) for name in names}


@pytest.mark.parametrize("name", SCENARIOS)
def test_scenario(played, name):
    scenario, job = SCENARIOS[name], played[name].result()
    verdict = job.analyze()
    assert (verdict.kind, verdict.culprits) == (scenario.kind, scenario.culprits), verdict
    report = " ".join(str(verdict).split())
    assert [phrase for phrase in SAYS.get(name, ()) if phrase not in report] == [], verdict

    if scenario.kind != "healthy":
        assert name in SAYS
        live = " ".join(job.log[job.log.index("ncclwatch: ") :].split())
        assert re.search(rf"\({scenario.kind}[,)]", live), job.log
        assert not scenario.culprits or ranks_named(scenario.culprits) in job.messages[0], job.log
        assert len(job.messages) == 1, job.log
    else:
        assert job.exit_codes() == [0] * scenario.ranks, job.log
        assert len(job.messages) == (2 if name == "long-checkpoint" else 0), job.log


@pytest.mark.parametrize("name", SCENARIOS)
def test_every_view_shows_the_scenario(played, name):
    check_views(played[name].result().analyze(), figures=SCENARIOS[name].kind != "healthy")


@pytest.mark.parametrize("name", SCENARIOS)
def test_the_jobs_own_output_never_leads_to_an_innocent_rank(played, name, tmp_path):
    log = played[name].result().log
    (tmp_path / "job.log").write_text(re.sub(r"(?m)^ncclwatch: .*\n(?:(?:  .*)?\n)*", "", log))
    with suppress(ncclwatch.EvidenceError):  # most healthy jobs print nothing
        verdict = ncclwatch.analyze(tmp_path / "job.log")
        assert set(verdict.culprits) <= set(SCENARIOS[name].culprits), verdict
        assert (verdict.kind == "healthy") == (
            played[name].result().exit_codes() == [0] * SCENARIOS[name].ranks
        ), verdict
