"""`ncclwatch analyze` and `ncclwatch.load()` on stored traces, whole and damaged."""

import json
import shutil
import struct
import subprocess
import sys

import pytest

import ncclwatch
from ncclwatch.cli.main import main
from ncclwatch.model.ops import State
from tests.harness import REPOSITORY, findings, functions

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
