"""Flight Recorder dumps: real ones from Gloo and NCCL, and simulated ones of other topologies."""

import json
import os
import pickle
import resource
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from random import Random

import pytest

import ncclwatch
from ncclwatch.sources.dumps import decoding
from tests.harness import findings, functions
from tests.jobs import unwatched
from tests.simulator.cases import FAULTS, make_case
from tests.simulator.recorder import dump_of
from tests.test_logs import timeout

# NVIDIA's recordings, from github.com/NVIDIA/nvidia-resiliency-ext, as `gil-held` and `gpu-error`.
RECORDINGS = Path(os.environ.get("NCCL_DUMPS") or Path(__file__).parents[2] / "shared/nccl-dumps")


def answer(*paths):
    verdict = ncclwatch.analyze(*paths)
    return verdict.kind, verdict.culprits


def queued_cases(fault, count):
    seeds = range([one.__name__ for one in FAULTS].index(fault), 10**6, len(FAULTS))
    cases = (made for seed in seeds if (made := make_case(seed))[2].queued)
    return [next(cases)[1:] for _ in range(count)]


def write_dumps(folder, case, name="nccl_trace_rank_{}", encode=pickle.dumps, **how):
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    for host in case.machine.hosts:
        (folder / name.format(host.rank)).write_bytes(
            encode(dump_of(case.machine, host.rank, **how))
        )
    return folder


@pytest.fixture
def hang(tmp_path):
    """The case, with its dumps in `tmp_path / "dumps"`."""
    case = next(
        case
        for _, case in queued_cases("straggler", 12)
        if len(case.machine.hosts) > 3
        and not any(work.call.is_transfer for work in case.machine.hosts[0].works)
    )
    write_dumps(tmp_path / "dumps", case)
    return case


@pytest.mark.skipif(not RECORDINGS.exists(), reason="set NCCL_DUMPS to NVIDIA's recordings")
@pytest.mark.parametrize(("name", "kind"), [("gil-held", "straggler"), ("gpu-error", "device")])
def test_real_nccl_hangs(name, kind):
    files = sorted((RECORDINGS / name).iterdir())
    assert answer(RECORDINGS / name) == answer(RECORDINGS / name / "_dump_") == (kind, [9, 14])
    for left_out in files:
        assert set(answer(*set(files) - {left_out})[1]) <= {9, 14}, left_out


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ("none", ("healthy", [])),
        ("straggler", ("straggler", [3])),
        ("chain", ("straggler", [3])),
        ("mismatch", ("mismatch", [1])),
    ],
)
def test_stock_gloo_dumps(launch, fault, expected):
    job = launch(unwatched.dumps_after, fault, ranks=4)
    for rank in job.ranks:
        job.wait_for_file(f"ready-{rank}")
    assert answer(job.folder / "pickle") == answer(job.folder / "json") == expected
    verdict = ncclwatch.analyze(job.folder / "json", job.folder / "pickle")
    assert all("dumps_after" in functions(f.stack) for f in findings(verdict, "waiter")), verdict


@pytest.mark.parametrize("fault", ["healthy", "straggler", "device"])
@pytest.mark.parametrize(
    "how", [{}, {"only_active": True}, {"batched": True}, {"only_active": True, "batched": True}]
)
def test_other_topologies(tmp_path, fault, how):
    for number, (expected, case) in enumerate(queued_cases(fault, 16)):
        folder = write_dumps(tmp_path / "dumps", case, **how)
        assert answer(folder) == expected, (number, ncclwatch.analyze(folder))
        next(folder.glob(f"*_{Random(number).randrange(len(case.machine.hosts))}")).unlink()
        assert set(answer(folder)[1]) <= set(expected[1]), (number, ncclwatch.analyze(folder))


def as_version_1(dump):
    entries = [e | {"seq_id": e["collective_seq_id"]} for e in dump["entries"]]
    for entry in entries:
        del entry["collective_seq_id"], entry["p2p_seq_id"], entry["timeout_ms"]
    return pickle.dumps({"version": "1.5", "pg_config": dump["pg_config"], "entries": entries})


def as_json(dump):
    dump["pg_status"] = {k: {n: str(v) for n, v in s.items()} for k, s in dump["pg_status"].items()}
    return json.dumps(dump, indent=1).encode()


@pytest.mark.parametrize(
    ("name", "encode"),
    [("fr{}", as_version_1), ("job7-rank{}-try2.json", as_json), ("{}.pkl", pickle.dumps)],
)
def test_other_schemas_and_names(tmp_path, hang, name, encode):
    assert answer(write_dumps(tmp_path / "other", hang, name, encode)) == ("straggler", [hang.rank])


def test_a_truncated_dump_is_named_and_its_rank_is_not_judged(tmp_path, hang):
    cut = tmp_path / f"dumps/nccl_trace_rank_{hang.rank}"
    cut.write_bytes(cut.read_bytes()[:-9])
    verdict = ncclwatch.analyze(tmp_path / "dumps")
    assert (verdict.kind, verdict.culprits) == ("unknown", [])
    assert any("cut short" in notice for notice in verdict.notices)


def test_a_log_names_the_rank_that_left_no_dump(tmp_path, hang):
    (tmp_path / f"dumps/nccl_trace_rank_{hang.rank}").unlink()
    others = [host.rank for host in hang.machine.hosts if host.rank != hang.rank]
    log = f"world_size={len(others) + 1}\n" + "".join(map(timeout, others))
    (tmp_path / "dumps/job.log").write_text(log)
    assert answer(tmp_path / "dumps") == ("straggler", [hang.rank])
    error = f"[rank{hang.rank}]: torch.OutOfMemoryError: CUDA out of memory.\n"
    (tmp_path / "dumps/job.log").write_text(error + log)
    assert answer(tmp_path / "dumps") == ("crash", [hang.rank])


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


@pytest.mark.parametrize("protocol", [2, 5])
def test_a_pickle_that_names_a_function_is_refused(tmp_path, monkeypatch, protocol):
    monkeypatch.chdir(tmp_path)
    Path("trace_0").write_bytes(pickle.dumps({"entries": [Trap()]}, protocol))
    with pytest.raises(ncclwatch.EvidenceError, match=r"refused: it names posix\.mkdir"):
        ncclwatch.analyze("trace_0")
    assert not Path("sprung").exists()


def test_an_unrelated_pickle_in_the_folder_is_left_out(tmp_path, hang):
    (tmp_path / "dumps/cache_1.pkl").write_bytes(pickle.dumps(Random()))
    verdict = ncclwatch.analyze(tmp_path / "dumps")
    assert (verdict.kind, verdict.culprits) == ("straggler", [hang.rank])
    assert "cache_1.pkl is refused" in verdict.notices[-1]


def test_loads_that_overlap_leave_the_memory_limit_as_it_was(monkeypatch):
    monkeypatch.setattr(decoding.DataOnly, "load", lambda _: time.sleep(0.05) or [])
    before = resource.getrlimit(resource.RLIMIT_AS)
    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(decoding.decode, [b"\x80"] * 8))
        assert resource.getrlimit(resource.RLIMIT_AS) == before
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


@pytest.mark.parametrize("encode", [lambda dump: pickle.dumps(dump, 2), as_json])
def test_damage_never_gives_a_traceback(tmp_path, hang, encode):
    folder, random = write_dumps(tmp_path / "damaged", hang, encode=encode, size=12), Random(1)
    victim = folder / "nccl_trace_rank_0"
    whole = victim.read_bytes()
    for _ in range(300):
        data = bytearray(whole)
        for _ in range(random.choice([1, 1, 4])):
            data[random.randrange(len(data))] = random.choice(
                [*b"09[]{}N\xff", random.randrange(256)]
            )
        victim.write_bytes(data)
        try:
            assert json.loads(ncclwatch.analyze(folder).to_json())["summary"]
        except ncclwatch.EvidenceError as error:
            assert "nccl_trace_rank_0" in str(error)
