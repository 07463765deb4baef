"""One screen of `ncclwatch top`."""

import time
from collections.abc import Hashable, Iterator
from functools import partial

import numpy as np
from rich.console import Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from ncclwatch.model.calls import Call, SetupCall
from ncclwatch.model.frames import Stack
from ncclwatch.model.job import NS, Rank
from ncclwatch.model.ops import State
from ncclwatch.model.thresholds import LIVE_SECONDS
from ncclwatch.model.wording import duration, rank_ranges, sentence
from ncclwatch.views.cast import Cast, Likeness, Row, select
from ncclwatch.views.deeds import common_deed, short_name, tail
from ncclwatch.views.merged_stacks import merged_stacks
from ncclwatch.views.palette import CULPRIT
from ncclwatch.views.stacks import call_site
from ncclwatch.views.terminal import headline, printable

RATE_SECONDS, FEWEST_ROWS, MOST_STEPS = 5.0, 4, 6
LONGEST_CELL, WIDE = 11, 110


def live_screen(
    cast: Cast, size: tuple[int, int], stacks_since: float | None, footer: str
) -> RenderableType:
    """`stacks_since` is when stacks were asked for, if they are to be shown."""
    verdict, (width, height) = cast.verdict, size
    above = [_line(sentence(headline(verdict)), "bold")]
    above += [_line(f"Next: {advice}") for advice in verdict.advice[:1]]
    below = [] if stacks_since is None else [Text(), *_stacks(cast, stacks_since)]
    below += [Text(), _line(footer, "dim")] if footer else []
    # Long lines take two.
    room = max((height - 2 * len(above) - len(below) - 2) // (1 + (width < WIDE)), FEWEST_ROWS)
    likenesses = (partial(_with_condition, cast, one) for one in (cast.last_place, cast.wait_kind))
    rows = cast.fold(select(cast.job, None), *likenesses, most=room)
    return Group(*above, Text(), _table(cast, rows, width < WIDE), *below)


def _with_condition(cast: Cast, likeness: Likeness, number: int) -> Hashable:
    return _condition(cast.job.ranks[number]), likeness(number)


def _condition(rank: Rank) -> str:
    """Empty for a rank that runs and is being recorded."""
    if rank.ending:
        return "finished" if rank.ending.clean else "failed"
    if time.time() - rank.observed_at > LIVE_SECONDS:
        return "out of date"
    return "stopped" if rank.stopped else "unrecorded" if rank.recording_ended else ""


def _line(text: str, style: str = "") -> Text:
    """As a `Text`, since rich would read a string as markup."""
    return Text(printable(text), style)


def _table(cast: Cast, rows: list[Row], may_wrap: bool) -> Table:
    fixed = (Column(name, no_wrap=True) for name in ("RANK", "HOST", "STATE"))
    numbers = (Column(name, no_wrap=True, justify="right") for name in ("FOR", "CALLS/S"))
    table = Table(
        *fixed, *numbers, Column("CALL", ratio=1, no_wrap=not may_wrap), box=None, expand=True
    )
    table.pad_edge = False
    for row in rows:
        ranks = [cast.job.ranks[number] for number in row.ranks if number in cast.job.ranks]
        hosts = {rank.host for rank in ranks}
        host = f"{len(hosts):,} hosts" if len(hosts) > 1 else tail("".join(hosts), LONGEST_CELL)
        cells = _cells(cast, ranks[0], row) if ranks else ("no trace",)
        name = rank_ranges(row.ranks)
        name = name if len(name) <= LONGEST_CELL else f"{len(row.ranks):,} ranks"
        table.add_row(*map(_line, (name, host, *cells)), style=f"bold {CULPRIT}" * row.is_culprit)
    return table


def _cells(cast: Cast, rank: Rank, row: Row) -> tuple[str, str, str, str]:
    """Its state, the time in that, its rate and its call."""
    columns, now = rank.columns, rank.observed_at
    call = _open_call(cast, rank)
    state, since, lead = "in a call", call.issued_at if call else 0.0, ""
    if call is None:
        state, since, lead = "working", rank.last_call_at or rank.started_at, "after "
        call = rank.call(len(columns) - 1) if len(columns) else None
    conditions = {_condition(cast.job.ranks[n]) for n in row.ranks if n in cast.job.ranks}
    if conditions != {""}:
        state = conditions.pop() if len(conditions) == 1 else "various"
    elif cast.status(rank.rank) == "waiting" and cast.verdict.kind != "slow":
        state = "waiting"
    where = f"{lead}{short_name(call)}" if call else ""
    where += "".join(f" at {step}" for step in call_site(call.stack, 1)[-1:]) if call else ""
    if rank.rank in cast.culprits:
        state, where = "CULPRIT", str(common_deed(cast, row))
    where += "".join(f" [{name}={value}]" for name, value in rank.labels_at(now).items())
    if rank.ending or not rank.has_measured_times:
        return state, "", "", where
    return state, _brief(now - since), f"{_rate(rank):,.1f}", where


def _open_call(cast: Cast, rank: Rank) -> Call | SetupCall | None:
    wait = cast.waiting.get(rank.rank)
    if wait and (row := wait.rows[rank.rank]) is not None:
        return rank.call(row)
    for row in np.flatnonzero(rank.columns["state"] == State.PENDING)[:1]:
        return rank.call(int(row))
    return next((setup for setup in rank.setup_calls if not setup.finished_at), None)


def _rate(rank: Rank) -> float:
    """By the records' numbers, since a fast job's ring holds less than the window."""
    issued, indexes = rank.columns["issued_ns"] / NS, rank.columns["index"]
    recent = np.flatnonzero(issued > rank.observed_at - RATE_SECONDS)
    if not len(recent):
        return 0.0
    first = int(recent[0])
    has_earlier = first > 0 and indexes[first] == indexes[first - 1] + 1
    seconds = RATE_SECONDS if has_earlier else max(rank.observed_at - issued[first], 0.1)
    return float((indexes[-1] - indexes[first] + 1) / seconds)


def _brief(seconds: float) -> str:
    return f"{max(seconds, 0) * 1000:.0f} ms" if seconds < 1 else duration(seconds)


def _stacks(cast: Cast, since: float) -> Iterator[Text]:
    stacks: dict[int, Stack] = {}
    problems: dict[str, None] = {}
    for number, rank in cast.job.ranks.items():
        for sample in (sample for sample in rank.samples if sample.at >= since):
            stacks[number] = sample.main_stack or stacks.get(number, ())
            problems |= {sample.problem: None} if sample.problem else {}
    branches, _ = merged_stacks(cast, stacks)
    yield _line(f"Stacks, asked for {duration(time.time() - since)} ago:", "dim")
    for depth, steps, row in branches:
        text = " > ".join(["..."] * (len(steps) > MOST_STEPS) + list(steps[-MOST_STEPS:]))
        yield _line(f"{'  ' * depth}{row.name}: {text}", CULPRIT * row.is_culprit)
    yield from map(_line, problems or ["No stack has been sampled yet."] * (not branches))
