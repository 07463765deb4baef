"""`ncclwatch analyze` and `ncclwatch.load()` on stored traces, whole and damaged."""

import gzip
import json
import os
import shutil
import struct
import subprocess
import sys

import pytest

import ncclwatch
from ncclwatch.cli.main import main
from ncclwatch.model.ops import State
from ncclwatch.sources.meter import MeteredFile
from tests.harness import REPOSITORY, findings, functions
from tests.test_logs import EVERY_LOG, LOGS, answer, expected, timeout, timeouts

# The demo's job with three ranks, as format 1 stored it. Every release must read these bytes.
FORMAT_1 = REPOSITORY / "tests/traces/format-1"


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(FORMAT_1, tmp_path / "traces" / "run")


def trace_of(run, rank):
    return next(run.glob(f"rank{rank}-*"))


def refusal(capsys, *paths):
    assert main(["analyze", *map(str, paths)]) == 2
    printed = capsys.readouterr()
    (line,) = printed.err.splitlines()
    assert printed.out == ""
    return line


def test_format_1_opens_whole():
    job = ncclwatch.load(FORMAT_1)
    assert (job.world_size, [rank.host for rank in job.ranks.values()]) == (3, ["node0"] * 3)
    assert [(c.op, c.seq, c.numel_in, c.dtype, c.peer, c.state) for c in job.ranks[2].calls] == [
        ("barrier", 1, 0, None, None, State.FINISHED),
        ("broadcast", 2, 112, "int64", 0, State.FINISHED),
        ("all_reduce", 3, 112, "float32", None, State.FINISHED),
        ("broadcast", 4, 112, "int64", 0, State.FAILED),
    ]
    (membership,) = job.ranks[2].memberships.values()
    assert (membership.group.members, membership.timeout) == ((0, 1, 2), 20)
    assert "share_completions" in functions(job.ranks[2].calls[-1].stack)
    assert [setup.function for setup in job.ranks[0].setup_calls] == ["init_process_group"]
    assert all(rank.ending and not rank.ending.clean for rank in job.ranks.values())
    (culprit,) = findings(ncclwatch.analyze(FORMAT_1), "culprit")
    assert (culprit.ranks, functions(culprit.stack)[-1]) == ([0], "generate")


def test_every_way_to_name_a_run_gives_one_verdict(run, capsys):
    for paths in ([], [run.parent], [run], sorted(run.iterdir())):
        assert main(["analyze", "--json", *map(str, paths)]) == 1
        verdict = json.loads(capsys.readouterr().out)
        assert (verdict["kind"], verdict["culprits"]) == ("straggler", [0])


def test_folders_from_several_nodes_are_merged(run, tmp_path):
    (tmp_path / "other node").mkdir()
    shutil.move(trace_of(run, 0), tmp_path / "other node")
    assert ncclwatch.analyze(run).culprits == []
    assert ncclwatch.analyze(run, tmp_path / "other node").culprits == [0]


def test_stray_files_beside_the_traces_change_nothing(run):
    for name in ("notes.txt", ".DS_Store", f"._{trace_of(run, 0).name}"):
        (run / name).write_bytes(b"\0\5\x16\7")
    shutil.copy(trace_of(run, 1), run / "rank1 (copy).trace")
    assert ncclwatch.analyze(run).evidence == ncclwatch.analyze(FORMAT_1).evidence
    assert ncclwatch.analyze(run).notices == []


OUT_OF_MEMORY = "[rank0]: torch.OutOfMemoryError: CUDA out of memory.\n"


def write_after_the_start(path, text, seconds=60):
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)
    os.utime(path, (ncclwatch.load(FORMAT_1).ranks[0].started_at + seconds,) * 2)


@pytest.fixture
def gathered(tmp_path):
    """Each node's output folder, side by side."""
    for rank in range(3):
        (tmp_path / f"all/node{rank}/run").mkdir(parents=True)
        shutil.copy(trace_of(FORMAT_1, rank), tmp_path / f"all/node{rank}/run")
    return tmp_path / "all"


@pytest.mark.parametrize(
    "text", ["to do", timeouts([1, 2], 3), timeouts([0, 1, 3, 4], 5)], ids=["prose", "own", "other"]
)
@pytest.mark.parametrize("name", ["notes.txt", "slurm-1.out", "node1/job.log"])
def test_no_file_hides_gathered_traces(gathered, name, text):
    write_after_the_start(gathered / name, text)
    verdict = ncclwatch.analyze(gathered)
    assert answer(verdict) == ("straggler", [0])
    assert [rank.source for rank in verdict.job.ranks.values()] == ["trace"] * 3
    assert any("another run" in notice for notice in verdict.notices) == ("rank" in text)


@pytest.mark.parametrize("name", ["job.log", "logs/job.log", "node1/job.log"])
def test_a_log_near_the_traces_adds_to_them_if_it_is_surely_theirs(gathered, name):
    shutil.rmtree(gathered / "node0")
    text = OUT_OF_MEMORY + timeouts([1, 2], 3)
    pid = ncclwatch.load(gathered).ranks[1].pid

    def answer_with(pid, seconds=60):
        table = (
            f"  host      : vm\n  rank      : 1 (local_rank: 1)\n  exitcode  : -6 (pid: {pid})\n"
        )
        write_after_the_start(gathered / name, text + table * bool(pid), seconds)
        return answer(ncclwatch.analyze(gathered))

    assert answer_with(pid) == ("crash", [0])
    assert [answer_with(pid, -60), answer_with(pid + 1), answer_with(0)] == [("unknown", [])] * 3


def test_a_log_in_a_run_folder_counts_and_the_live_verdict_is_no_log(run):
    trace_of(run, 0).unlink()
    (run / "live-verdict.txt").write_text(OUT_OF_MEMORY)
    assert answer(ncclwatch.analyze(run)) == ("unknown", [])
    write_after_the_start(run / "job.log", OUT_OF_MEMORY, -60)
    assert answer(ncclwatch.analyze(run)) == answer(ncclwatch.analyze()) == ("crash", [0])


def test_logs_of_several_runs_do_not_get_in_the_way_of_traces(gathered):
    for number in (1, 2):
        text = timeouts([1, 2], 3).replace("ran for 600", f"ran for 60{number}")
        write_after_the_start(gathered / f"slurm-{number}.out", text)
    verdict = ncclwatch.analyze(gathered)
    assert (answer(verdict), "different runs" in str(verdict.notices)) == (("straggler", [0]), True)


@EVERY_LOG
def test_a_copy_of_a_log_changes_nothing(tmp_path, name):
    (tmp_path / "copy.log.gz").write_bytes(gzip.compress((LOGS / name).read_bytes()))
    alone = ncclwatch.analyze(LOGS / name)
    for paths in ([LOGS / name, tmp_path], [tmp_path, LOGS / name]):
        verdict = ncclwatch.analyze(*paths)
        assert (answer(verdict), verdict.summary) == (expected(name), alone.summary)


def test_a_copy_of_part_of_a_log_changes_nothing(tmp_path):
    lines = [timeout(rank).partition(":")[2] for rank in (0, 1, 3)]
    (tmp_path / "a.log").write_text("".join(lines[:2]))
    (tmp_path / "b.log").write_text("".join(["world_size=4\n", *lines]))
    assert answer(ncclwatch.analyze(tmp_path)) == ("straggler", [2])


def test_a_useless_file_is_mentioned_only_if_it_was_named(tmp_path):
    (tmp_path / "job.log").write_text(timeouts([0, 1], 3))
    (tmp_path / "junk.txt").write_bytes(b"\0\1 nothing")
    assert ncclwatch.analyze(tmp_path).notices == []
    (notice,) = ncclwatch.analyze(*tmp_path.iterdir()).notices
    assert "junk.txt is not an ncclwatch trace" in notice


@pytest.mark.parametrize(
    ("name", "culprits"), [("notes_1.txt", [3]), ("data_1", [3]), ("node1.log", [])]
)
def test_an_unreadable_file_is_named_and_makes_no_rank_silent(
    tmp_path, monkeypatch, name, culprits
):
    def open_unless_locked(path, on_read):
        if path.name == name:  # no file mode stops root
            raise PermissionError(13, "Permission denied")
        return MeteredFile(path, on_read)

    monkeypatch.setattr("ncclwatch.sources.files.MeteredFile", open_unless_locked)
    (tmp_path / "node0.log").write_text(timeouts([0, 1, 2], 4))
    (tmp_path / name).touch()
    verdict = ncclwatch.analyze(tmp_path)
    assert verdict.culprits == culprits
    assert f"{name} cannot be read" in verdict.notices[-1]


@pytest.mark.parametrize("option", ["--html", "--perfetto"])
def test_no_output_replaces_an_input(run, tmp_path, capsys, option):
    log = tmp_path / "logs/job.log"
    log.parent.mkdir()
    log.write_text(timeouts([0, 1], 3))
    os.link(log, tmp_path / "link")
    for *paths, output in ([log.parent, log], [log, tmp_path / "link"], [trace_of(run, 0)]):
        before = output.read_bytes()
        assert "part of the input" in refusal(capsys, *paths, option, output)
        assert output.read_bytes() == before
    with log.open() as given:
        command = [sys.executable, "-m", "ncclwatch", "analyze", "-", option, log]
        assert subprocess.run(command, stdin=given, capture_output=True).returncode == 2


def test_two_outputs_need_two_files(run, capsys):
    assert "give two files" in refusal(capsys, "--html", run / "x", "--perfetto", run / "../run/x")
    assert not (run / "x").exists()


def test_missing_empty_and_foreign_paths_get_one_line(tmp_path, capsys):
    assert "does not exist" in refusal(capsys, tmp_path / "no\nsuch")
    assert "holds no ncclwatch traces" in refusal(capsys, tmp_path)
    for content in (b"", b"step 1: loss 0.3\n" * 99):
        (tmp_path / "job.log").write_bytes(content)
        assert "job.log is not an ncclwatch trace" in refusal(capsys, tmp_path / "job.log")


def test_a_newer_format_asks_for_an_upgrade(run, capsys):
    data = bytearray(trace_of(run, 1).read_bytes())
    struct.pack_into("<I", data, 8, 99)
    trace_of(run, 1).write_bytes(data)
    assert "has trace format 99" in refusal(capsys, run)


@pytest.mark.parametrize("size", [20, 200, -1])
def test_a_cut_file_is_named_and_its_rank_is_not_judged(run, capsys, size):
    trace_of(run, 0).write_bytes(trace_of(run, 0).read_bytes()[:size])
    assert "is cut short" in refusal(capsys, trace_of(run, 0))
    verdict = ncclwatch.analyze(run)
    assert (verdict.kind, verdict.culprits) == ("unknown", [])
    assert any("is cut short" in notice for notice in verdict.notices)


def test_no_changed_byte_turns_a_victim_into_a_culprit(run):
    victim = trace_of(run, 1)
    intact = victim.read_bytes()
    for position in [*range(0, 640, 5), *range(640, len(intact), 97)]:
        victim.write_bytes(intact[:position] + b"\xa5" + intact[position + 1 :])
        try:
            assert ncclwatch.analyze(run).culprits in ([0], []), position
        except ncclwatch.EvidenceError as error:
            assert "upgrade ncclwatch" in str(error)


def test_analysis_does_not_import_torch(run):
    script = "import ncclwatch, sys; str(ncclwatch.analyze()); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
