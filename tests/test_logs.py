"""Logs with known answers, as they are and as people paste them."""

import gzip
import json
import subprocess
import sys
import tracemalloc
from random import Random

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import ncclwatch
from ncclwatch.model.known_errors import KNOWN_ERRORS
from tests import pasting
from tests.harness import REPOSITORY, findings

LOGS = REPOSITORY / "tests/logs"
EXPECTED = json.loads((LOGS / "expected.json").read_text())
EVERY_LOG = pytest.mark.parametrize("name", EXPECTED)
SILENT_RANK = "silent-rank0-hard-wrapped.log"
REUSING_FILES = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


def text_of(name):
    return (LOGS / name).read_bytes().decode()


def expected(name):
    return EXPECTED[name]["kind"], EXPECTED[name]["culprits"]


@pytest.fixture
def analyze(tmp_path):
    def of_text(text):
        (tmp_path / "job.log").write_bytes(text.encode())
        return ncclwatch.analyze(tmp_path / "job.log")

    return of_text


def answer(verdict):
    return verdict.kind, verdict.culprits


def timeout(rank, seq=7, op="ALLREDUCE", sizes=(8, 8), place=None, group=None):
    place = rank if place is None else place
    header = f"[rank{rank}]:[E104 10:00:00.000000000 ProcessGroupNCCL.cpp:616]"
    work = f"SeqNum={seq}, OpType={op}, NumelIn={sizes[0]}, NumelOut={sizes[1]}, Timeout(ms)=600000"
    who = f"[PG GUID {group} Rank {place}]" if group else f"[Rank {place}]"
    return (
        f"{header} {who} Watchdog caught collective operation timeout: WorkNCCL({work})"
        f" ran for {600010 + rank} milliseconds before timing out.\n"
    )


def timeouts(ranks, world, **details):
    return f"world_size={world}\n" + "".join(timeout(rank, **details) for rank in ranks)


@EVERY_LOG
def test_known_answer_and_the_lines_that_it_rests_on(name):
    verdict = ncclwatch.analyze(LOGS / name)
    assert answer(verdict) == expected(name), verdict
    quotes = findings(verdict, "quote")
    assert bool(quotes) == bool(verdict.advice) or verdict.kind == "healthy", verdict
    for quote in quotes:
        number, _, said = quote.text.partition(".log:")[2].partition(": ")
        assert said[:20] in text_of(name).split("\n")[int(number) - 1], quote


@EVERY_LOG
@pytest.mark.parametrize("wrap", [pasting.cut, pasting.cut_and_trimmed, pasting.folded_at_spaces])
def test_any_width(analyze, name, wrap):
    text = text_of(name)
    if name == SILENT_RANK:
        text = "".join(line + "\n" * (len(line) != 124) for line in text.split("\n"))
    for width in [60, 80, 200, *Random(name + wrap.__name__).sample(range(61, 200), 6)]:
        assert answer(analyze(wrap(text, width))) == expected(name), width


@EVERY_LOG
@pytest.mark.parametrize("prefix", pasting.PREFIXES)
def test_any_prefix_before_or_after_wrapping(analyze, name, prefix):
    text, width = text_of(name), Random(name + prefix).randint(60, 200)
    if prefix == "0: " and expected(name) == ("crash", []):
        prefix = "pod-a | "  # a task's label would give the rank away
    assert answer(analyze(pasting.prefixed(text, prefix))) == expected(name)
    if name != SILENT_RANK:
        assert answer(analyze(pasting.cut(pasting.prefixed(text, prefix), width))) == expected(name)
        assert answer(analyze(pasting.prefixed(pasting.cut(text, width), prefix))) == expected(name)


@EVERY_LOG
def test_other_mishaps(analyze, name):
    text = text_of(name)
    for mishap in (pasting.in_prose, pasting.unindented, pasting.coloured, pasting.with_crlf):
        assert answer(analyze(mishap(text))) == expected(name), mishap
    assert answer(analyze(pasting.renumbered(text, Random(name).randrange(10**6)))) == expected(
        name
    )


@given(st.integers(3, 64), st.data())
@REUSING_FILES
def test_any_rank_may_be_the_silent_one(analyze, world, data):
    silent, *waiters = data.draw(st.permutations(range(world)))
    assert answer(analyze(timeouts(waiters, world))) == ("straggler", [silent])


@pytest.mark.parametrize(
    ("waiters", "world"), [(range(8), 16), (range(8, 24), 24), ([1, 2], 8), ([0, 1], 4), ([1], 2)]
)
def test_a_part_of_the_log_blames_nobody(analyze, waiters, world):
    assert answer(analyze(timeouts(waiters, world))) == ("unknown", [])


def test_a_rank_that_waits_in_another_group_is_not_silent(analyze):
    log = timeouts([0, 1], 4, group="0(default_pg)")
    log += timeout(2, 3, "_ALLGATHER_BASE", (8, 16), place=0, group="5(mesh_tp)")
    assert answer(analyze(log)) == ("straggler", [3])


def test_equal_numbers_in_different_groups_are_no_mismatch(analyze):
    log = "".join(timeout(r, sizes=(r // 2 + 1,) * 2, place=r % 2) for r in range(4))
    assert answer(analyze(log)) == ("unknown", [])


def test_an_uneven_all_to_all_is_no_mismatch(analyze):
    log = "".join(timeout(rank, op="ALLTOALL_BASE", sizes=(rank + 1, 9)) for rank in range(3))
    assert answer(analyze(f"world_size=4\n{log}")) == ("straggler", [3])


def test_the_launchers_root_cause_is_corrected():
    assert "root cause, rank 3, is only a victim" in str(ncclwatch.analyze(LOGS / SILENT_RANK))


@pytest.mark.parametrize("first", ["cuda-oom-then-others-time-out.log", SILENT_RANK])
@pytest.mark.parametrize(
    "last", ["torch1-no-seqnum-silent-rank.log", SILENT_RANK, "healthy-nccl-info-and-warnings.log"]
)
def test_the_last_attempt_counts(analyze, first, last):
    verdict = analyze(text_of(first).replace("ran for 1800", "ran for 1801") + text_of(last))
    assert answer(verdict) == expected(last)
    assert "last attempt" in verdict.notices[-1]


def test_files_folders_gzip_and_standard_input(tmp_path):
    folder = tmp_path / "logs"
    folder.mkdir()
    for rank in range(4):
        text = "" if rank == 2 else timeout(rank).partition(":")[2]
        (folder / f"rank{rank}.log.gz").write_bytes(gzip.compress(text.encode()))
    assert answer(ncclwatch.analyze(folder)) == ("straggler", [2])
    assert answer(ncclwatch.analyze(*folder.iterdir())) == ("straggler", [2])
    command = [sys.executable, "-m", "ncclwatch", "analyze", "--json", "-"]
    done = subprocess.run(command, input=text_of(SILENT_RANK), capture_output=True, text=True)
    assert (done.returncode, json.loads(done.stdout)["culprits"]) == (1, [0])


def test_logs_of_two_runs_are_refused():
    with pytest.raises(ncclwatch.EvidenceError, match="different runs"):
        ncclwatch.analyze(LOGS / SILENT_RANK, LOGS / "dump-signal-rank-behind.log")


@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("broken gpu", "RuntimeError: CUDA error: uncorrectable ECC error encountered"),
        (
            "device busy",
            "RuntimeError: CUDA error: all CUDA-capable devices are busy or unavailable",
        ),
        ("device ordinal", "torch.AcceleratorError: CUDA error: invalid device ordinal"),
        ("device assert", "RuntimeError: CUDA error: device-side assert triggered"),
        ("cuda memory", "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2 GiB"),
        ("host memory", "RuntimeError: DataLoader worker (pid 7) is killed by signal: Killed."),
        (
            "shared memory",
            "RuntimeError: unable to write to file </torch_1_2>: No space left on device",
        ),
        ("cuda toolkit", "OSError: CUDA_HOME environment variable is not set."),
        ("local rank", "train.py: error: unrecognized arguments: --local-rank=1"),
        (
            "duplicate gpu",
            "torch.distributed.DistBackendError: NCCL error\nLast error:\nDuplicate GPU detected",
        ),
        (
            "port",
            "RuntimeError: The server socket has failed (errno: 98 - Address already in use).",
        ),
        (
            "infiniband",
            "RuntimeError: NCCL error: NET/IB : Got completion from peer with status=12",
        ),
        (
            "socket",
            "torch.distributed.DistBackendError: socketStartConnect: Connect to x failed",
        ),
    ],
)
def test_a_known_error_gets_its_kind_and_its_remedy(analyze, name, line):
    verdict = analyze(line)
    assert verdict.kind == KNOWN_ERRORS[name].kind, verdict
    assert KNOWN_ERRORS[name].remedy in verdict.advice[0]


def test_a_traceback_that_the_job_got_over_is_no_crash(analyze):
    error = 'Traceback (most recent call last):\n  File "a.py", line 1, in log\nOSError: retrying\n'
    verdict = analyze(f"NCCL version 2.21.5\n{error}" + "step 1 loss 0.5\n" * 200)
    assert verdict.kind == "healthy"
    assert "went on after the traceback" in verdict.notices[0]


@pytest.mark.parametrize(
    "filler", ["step 9 loss 0.25\n", "\r 12%|##  | 1/9", "x", "[Rank 1] ", "long " * 50 + "\n"]
)
def test_a_long_log_or_line_is_read_in_bounded_memory(tmp_path, filler):
    with (tmp_path / "job.log").open("w") as file:
        file.write(f"{filler * (2_000_000 // len(filler))}\n{text_of(SILENT_RANK)}")
    ncclwatch.analyze(LOGS / SILENT_RANK)
    tracemalloc.start()
    try:
        verdict = ncclwatch.analyze(tmp_path / "job.log")
        assert tracemalloc.get_traced_memory()[1] < 3_000_000
    finally:
        tracemalloc.stop()
    assert answer(verdict) == ("straggler", [0])
    line = 2 + (2_000_000 // len(filler)) * filler.count("\n")
    assert f"job.log:{line + 4}:" in str(findings(verdict, "quote"))


@EVERY_LOG
def test_damage_never_gives_a_traceback(tmp_path, name):
    random, whole = Random(name), (LOGS / name).read_bytes()
    for _ in range(12):
        data = bytearray(whole)
        for _ in range(random.choice([1, 5, 60])):
            at = random.randrange(len(data) or 1)
            junk = random.choice([b"", b"9" * 30, b"\n", b"0", b"-", random.randbytes(9)])
            data[at : at + random.choice([0, 1, 40])] = junk
        (tmp_path / "job.log").write_bytes(data)
        try:
            assert json.loads(ncclwatch.analyze(tmp_path / "job.log").to_json())["summary"]
        except ncclwatch.EvidenceError as error:
            assert "job" in str(error)


@EVERY_LOG
def test_ordinary_output_between_the_lines_changes_nothing(analyze, name):
    text, random = text_of(name), Random(name)
    head = "step 9 loss 0.25\n" * random.randrange(7000, 7700)  # the log straddles two chunks
    assert answer(analyze(f"NCCL version 2\n{head}{text}")) == expected(name)
