"""The report: its answer first, one screen, and users' text kept as text."""

import json
from dataclasses import replace

import pytest

import ncclwatch
from ncclwatch.model.frames import Frame, library_of
from ncclwatch.model.wording import duration, rank_ranges
from ncclwatch.views.stacks import trail
from tests.synthetic import Script, stack_at

PACKAGES = "/env/lib/python3.11/site-packages"


def frame(file, function, line=1):
    return Frame(file, function, line, library_of(file))


def report(script):
    return ncclwatch.analyze(script.job())


def hang(size, stacks):
    script = Script(size).warm_up()
    script.together("broadcast", script.world, 70, but=stacks, peer=0, numel=112, dtype="int64")
    for rank, stack in stacks.items():
        script[rank].seen_at(99, stack)
    return script


def test_the_report_of_a_plain_straggler():
    stack = (
        *stack_at("generate", 205),
        frame(f"{PACKAGES}/requests/api.py", "post"),
        frame("/env/lib/python3.11/http/client.py", "getresponse"),
        frame("/env/lib/python3.11/socket.py", "readinto"),
    )
    assert str(report(hang(7, {0: stack}))).splitlines()[:8] == [
        "ncclwatch: rank 0 is holding up 6 ranks (straggler). Timeout in 9m30s.",
        "",
        "  Ranks 1-6 have waited 30 s in broadcast #4 (default_pg, root 0, 112 x int64)",
        "    at train.py:1 step",
        "  Rank 0 (node0, pid 1000) finished #3 and has not called #4. It is blocked on a socket,"
        " at 0% CPU,",
        "    not advancing:",
        "    train.py:99 <module> > train.py:205 generate > (2 frames in requests, http)"
        " > readinto",
        "",
    ]


def test_equal_stacks_are_merged():
    text = str(report(hang(64, dict.fromkeys([8, 9, 10, 40], stack_at("save")))))
    assert "Ranks 8-10, 40 (node0)" in text
    assert text.count("train.py:1 save") == 1


@pytest.mark.parametrize("size", [8, 4096])
def test_one_screen_holds_any_job(size):
    def deep(rank):
        return tuple(frame(f"/job/{'module' * 9}.py", f"f{rank}_{n}" * 9, n) for n in range(80))

    verdict = report(hang(size, {rank: deep(rank) for rank in range(1, size, 3)}))
    lines = str(replace(verdict, notices=["long " * 500] * 9)).splitlines()
    assert len(lines) <= 24
    assert max(map(len, lines)) <= 100
    assert json.loads(verdict.to_json())["culprits"] == list(range(1, size, 3))


@pytest.mark.parametrize("word", ["long ", "\0"])
def test_the_evidence_is_cut_and_the_advice_stays(word):
    verdict = report(hang(8, {1: stack_at("save")}))
    parts = ("waiter", "chain", "culprit", "helper", "call", "cause", "failure", "note")
    evidence = [replace(verdict.evidence[0], part=part, text=word * 500) for part in parts]
    text = str(replace(verdict, evidence=evidence, notices=[word * 500] * 9))
    assert len(text.splitlines()) <= 24
    assert text.index("--json has the rest") < text.index("Next:") < text.index("Note:")


def test_hostile_names_stay_text():
    script = hang(2, {0: (frame("/job/\x1b[2J.py", "<script>alert(1)</script>\r\u202e"),)})
    script[0].host = "node\x07\n0"
    verdict = report(script)
    assert all(line.isprintable() for line in str(verdict).split("\n"))
    assert "\\x1b[2J.py" in str(verdict)
    assert "<script>" not in verdict._repr_html_()
    assert "&lt;script&gt;" in verdict._repr_html_()


def test_json_holds_the_whole_verdict():
    verdict = json.loads(report(hang(3, {1: stack_at("save", 7)})).to_json())
    assert (verdict["kind"], verdict["culprits"]) == ("straggler", [1])
    assert {"confidence", "summary", "advice"} <= verdict.keys()
    waiters, culprit = verdict["evidence"]
    assert (waiters["ranks"], verdict["stall"]["seconds"]) == ([0, 2], 30)
    innermost = {"file": "/job/train.py", "function": "save", "line": 7, "library": None}
    assert culprit["stack"][-1] == innermost


def test_a_frameworks_line_is_named_where_the_users_only_starts_it():
    stack = (
        frame("/job/train.py", "main", 48),
        frame(f"{PACKAGES}/transformers/trainer.py", "train"),
        frame(f"{PACKAGES}/trl/trainer/grpo_trainer.py", "_generate", 703),
        frame(f"{PACKAGES}/torch/nn/modules/module.py", "_call_impl"),
    )
    assert trail(stack, 9) == [
        "train.py:48 main",
        "(1 frame in transformers)",
        "trl/grpo_trainer.py:703 _generate",
        "_call_impl",
    ]


@pytest.mark.parametrize(
    ("ranks", "text"),
    [
        ([3], "3"),
        ([5, 0, 2, 3, 4, 9], "0, 2-5, 9"),
        (range(0, 4096, 2), "0, 2, 4, 6 and 2,044 more"),
    ],
)
def test_ranks_are_written_as_ranges(ranks, text):
    assert rank_ranges(ranks) == text


@pytest.mark.parametrize(
    ("seconds", "text"),
    [(0.26, "0.3 s"), (9.96, "10 s"), (59.6, "1m00s"), (1770, "29m30s"), (3725, "1h02m")],
)
def test_durations(seconds, text):
    assert duration(seconds) == text
