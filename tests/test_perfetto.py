"""Chrome trace JSON."""

import json

import ncclwatch
from ncclwatch.cli.main import main
from ncclwatch.views import perfetto
from tests.gallery import faulty_job
from tests.harness import REPOSITORY
from tests.looking import perfetto_events
from tests.synthetic import Script


def slices_of(events, rank):
    return [event for event in events if event["ph"] == "X" and event["pid"] % 10**7 == rank]


def test_each_rank_is_a_process_with_all_its_calls(tmp_path, capsys):
    run, output = REPOSITORY / "tests/traces/format-1", tmp_path / "trace.json"
    assert main(["analyze", str(run), "--json", "--perfetto", str(output)]) == 1
    assert json.loads(capsys.readouterr().out)["culprits"] == [0]
    events = json.loads(output.read_text())["traceEvents"]
    names = [event["name"] for event in slices_of(events, 2)]
    assert names == [
        "init_process_group",
        "barrier",
        "broadcast",
        "all_reduce",
        "broadcast (unfinished)",
    ]
    wait = slices_of(events, 2)[-1]
    assert (wait["args"]["seq"], wait["args"]["numel_in"], round(wait["dur"] / 1e6)) == (4, 112, 20)
    assert slices_of(events, 0)[-1]["name"] == "CULPRIT: stuck at train.py:22 generate"


def test_clocks_are_aligned():
    events = perfetto_events(ncclwatch.analyze(faulty_job("straggler", 4)))
    one, other = (slices_of(events, rank)[1] for rank in (0, 2))
    assert abs(one["ts"] + one["dur"] - other["ts"] - other["dur"]) < 100


def test_overlapping_calls_keep_their_times():
    script = Script(2)
    for number in range(3):
        script.together("all_reduce", script.world, 1 + number, 5 + number)
    slices = slices_of(perfetto_events(ncclwatch.analyze(script.job())), 0)
    assert [round(one["dur"] / 1e6) for one in slices] == [4, 4, 4]


def test_a_job_too_large_to_open_keeps_the_incident_and_says_so(monkeypatch):
    monkeypatch.setattr(perfetto, "MOST_CALLS", 640)
    verdict = ncclwatch.analyze(faulty_job("straggler", 64))
    assert "10 or more of each rank's calls" in perfetto.PerfettoTrace(verdict.job, verdict).cut
    events = perfetto_events(verdict)
    assert (len(slices_of(events, 9)), len(slices_of(events, 40))) == (10, 49)
    assert slices_of(events, 9)[-1]["name"] == "all_reduce (unfinished)"
