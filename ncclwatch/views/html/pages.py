"""Fill in the templates. Every value is escaped, since logs and paths are other people's text."""

import base64
import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from ncclwatch.model.job import Job
from ncclwatch.model.verdict import Verdict
from ncclwatch.model.wording import counted, rank_ranges, sentence
from ncclwatch.views import palette
from ncclwatch.views.cast import Cast
from ncclwatch.views.chain import Chain
from ncclwatch.views.deeds import deed_of
from ncclwatch.views.html.timeline_data import timeline_data
from ncclwatch.views.merged_stacks import merged_stacks, stack_of
from ncclwatch.views.stacks import steps_of
from ncclwatch.views.terminal import printable, time_left
from ncclwatch.views.timeline import Timeline

MOST_TABLE_ROWS, LONGEST_TEXT = 4096, 2000


class RankLine(NamedTuple):
    ranks: list[int]
    host: str
    pid: int | None
    status: str
    deed: str
    calls: int | None


def _as_text(value: object) -> object:
    if type(value) is not str:
        return value
    return printable(value[:LONGEST_TEXT]) + "…" * (len(value) > LONGEST_TEXT)


TEMPLATES = Environment(
    loader=PackageLoader(__package__ or ""),
    autoescape=True,
    finalize=_as_text,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
TEMPLATES.globals.update(palette=palette, steps_of=steps_of, time_left=time_left, counted=counted)
TEMPLATES.filters.update(ranges=rank_ranges, sentence=sentence)
TEMPLATES.policies["json.dumps_kwargs"] = {"separators": (",", ":")}


def report_page(job: Job, verdict: Verdict) -> str:
    cast = Cast(job, verdict)
    stacks, left_out = merged_stacks(cast, {number: stack_of(cast, number) for number in job.ranks})
    lines = sorted(_rank_lines(cast), key=lambda line: line.status != "culprit")
    script = TEMPLATES.get_template("timeline.js").render()
    return TEMPLATES.get_template("report.html").render(
        job=job,
        verdict=verdict,
        timeline=timeline_data(Timeline(cast)),
        chain=Chain(cast),
        stacks=stacks,
        stacks_left_out=left_out,
        lines=lines[:MOST_TABLE_ROWS],
        lines_left_out=sum(len(line.ranks) for line in lines[MOST_TABLE_ROWS:]),
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def verdict_fragment(verdict: Verdict) -> str:
    return TEMPLATES.get_template("verdict.html").render(verdict=verdict)


def job_fragment(job: Job) -> str:
    hosts: dict[str, list[int]] = defaultdict(list)
    for number, rank in job.ranks.items():
        hosts[rank.host].append(number)
    return TEMPLATES.get_template("job.html").render(
        job=job,
        hosts=hosts,
        calls={
            host: sum(job.ranks[n].calls_issued for n in ranks) for host, ranks in hosts.items()
        },
        groups=Counter((group.label, group.backend, len(group.members)) for group in job.groups),
    )


def _rank_lines(cast: Cast) -> Iterator[RankLine]:
    """In a large job, neighbours on one host that stand alike share a line."""

    def line(number: int) -> RankLine:
        rank, status, deed = cast.job.ranks.get(number), cast.status(number), deed_of(cast, number)
        known = (rank.host, rank.pid or None) if rank else ("", None)
        return RankLine(
            [number], *known, status, str(deed)[:160], rank.calls_issued if rank else None
        )

    def likeness(one: RankLine) -> object:
        is_alone = cast.job.world_size <= 256 or one.status == "culprit"
        return one if is_alone else (one.host, one.status, cast.wait_kind(one.ranks[0]), one.calls)

    for _, run in groupby(map(line, range(cast.job.world_size)), likeness):
        first, *rest = run
        ranks = [rank for one in (first, *rest) for rank in one.ranks]
        yield first._replace(ranks=ranks, pid=None) if rest else first
