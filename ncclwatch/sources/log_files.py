"""Read several log files as the output of one run."""

import re
from collections.abc import Container, Iterator
from pathlib import Path

from ncclwatch.model.errors import EvidenceError
from ncclwatch.model.job import Job
from ncclwatch.sources.files import STANDARD_INPUT, as_text, opened
from ncclwatch.sources.logs.facts import Attempt
from ncclwatch.sources.logs.job import job_of
from ncclwatch.sources.logs.prefixes import Speaker
from ncclwatch.sources.logs.reader import read_log
from ncclwatch.sources.meter import Meter

NO_EVIDENCE = (
    "is not an ncclwatch trace or a Flight Recorder dump, and has no line that a distributed job"
    " or its errors would print"
)


def job_of_logs(
    paths: list[Path], named: Container[Path], problems: list[str], meter: Meter
) -> Job | None:
    """A folder may hold any text, so only `named` files are a problem for holding no evidence."""
    attempts: dict[Path, Attempt] = {}
    notices: dict[Path, list[str]] = {path: [] for path in paths}
    for path in paths:
        try:
            with opened(path, meter.add) as file:
                attempts[path] = read_log(
                    as_text(file), _name(path), len(paths) == 1, notices[path]
                )
        except EvidenceError as error:
            problems.append(f"{_name(path)} {error}")
    unread = [path for path in paths if path not in attempts]
    is_usable = any(attempt.is_recognized for attempt in attempts.values())
    # An empty file that is named for a rank shows that the rank was silent.
    telling = {p: one for p, one in attempts.items() if one.is_recognized or one.said}
    useless = (path for path in attempts if not (is_usable and path in telling))
    problems += [f"{_name(path)} {NO_EVIDENCE}" for path in useless if path in named]
    if not is_usable:
        return None
    copies = set(_copies(telling))
    first, *others = (path for path in telling if path not in copies)
    if copies and not others and _writers(telling[first]) and first.is_file():
        return job_of_logs([first], named, problems, meter)  # its name is not that of one rank
    whole = Attempt()
    for path, attempt in attempts.items():
        if path in copies:
            attempt.said, attempt.killed_pids = {}, set()  # these would count twice
        if other := whole.contradiction_with(attempt):
            raise EvidenceError(
                f"{other.file} and {_name(path)} are from different runs; give one of them"
            )
        whole.absorb(attempt)
    job = job_of(whole)
    job.notices += [text for path in attempts if path not in copies for text in notices[path]]
    series = {_series(path) for path in telling}
    if any(path in named or _series(path) in series for path in unread):
        # A rank that seems silent may have spoken in that file.
        job.ranks = {n: r for n, r in job.ranks.items() if len(r.columns) or r.quotes or r.raised}
    return job


def _name(path: Path) -> str:
    return "stdin" if path == STANDARD_INPUT else str(path)


def _series(path: Path) -> str:
    """What the files of several ranks or nodes have in common."""
    return re.sub(r"\d+|\.gz$", "", path.name)


def _writers(attempt: Attempt) -> set[tuple[str, str]]:
    """The rank that its file is named for, if any."""
    return {speaker.stream for speaker in attempt.said if speaker.stream[0] == "file"}


def _copies(attempts: dict[Path, Attempt]) -> Iterator[Path]:
    """The files that only repeat others, whole or in part, as `tee` leaves them."""
    writers = {writer for attempt in attempts.values() for writer in _writers(attempt)}
    # Two ranks' own files may well hold the same words.
    ignored = writers if len(writers) == 1 else set()
    facts = {path: set(_facts(attempt, ignored)) for path, attempt in attempts.items()}
    seen: set[object] = set()
    for path in sorted(facts, key=lambda path: -len(facts[path])):
        if facts[path] and facts[path] <= seen:
            yield path
        seen |= facts[path]


def _facts(attempt: Attempt, ignored: set[tuple[str, str]]) -> Iterator[object]:
    yield from (pid for _, pid in attempt.killed_pids)
    for speaker, said in attempt.said.items():
        who = Speaker(speaker.rank) if speaker.stream in ignored else speaker
        yield from [who] * (who != Speaker())
        yield from ((who, work.identity) for work in said.works)
        yield from ((who, counters.quote.text) for counters in said.counters)
        yield from ((who, error.text, error.stack) for error in said.errors)
        yield from ((who, end.code, said.pid) for end in filter(None, [said.exit]))
