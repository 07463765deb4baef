"""What launchers and log collectors put in front of a line, and whom it names."""

import re
from typing import NamedTuple

# A named group tells which process printed the line.
PREFIX = re.compile(
    r" {0,8}(?:\[\d+,(?P<mpi>\d{1,7})\]<std\w+>:"
    r"|\[(?:default|trainer|worker)(?P<tee>\d{1,4})\]:"
    r"|(?P<task>\d{1,6}):(?: |$)"
    r"|\((?:[\w.:]+ ){0,2}?(?:rank=(?P<rank>\d{1,7}) )?pid=(?P<pid>\d+(?:, ip=[\d.]+)?)\) ?"
    r"|\[(?P<pod>pod/[^\]\s]{1,200})\] ?"
    r"|(?P<service>[\w.-]{1,60}) {1,30}\|(?: |$)"
    r"|(?P<node>[a-z][a-z.-]{0,40}\d[\w.-]{0,40}|\d+\.\d+\.\d+\.\d+):(?: (?!error|task)|$)"
    r"|\[?\d{4}-\d\d-\d\d[T ][\d:.,]{8,20}(?:Z|[+-][\d:]{4,5})?\]?(?: std\w+ [FP])?(?: |$)"
    r"|(?:ERROR|WARNING|INFO) \d\d-\d\d [\d:]{8} (?:\[[\w./]+:\d+\]|[\w.]+:\d+\]) ?"
    r"|> ?)"
)
OWN_RANK = re.compile(r"\s*\[rank(\d{1,7})\]: ?")
MOST_PREFIXES = 4


class Speaker(NamedTuple):
    rank: int | None = None  # global, from torch's own prefix
    stream: tuple[str, str] = ("", "")  # a launcher's kind of label, and the label


def layers(line: str, speaker: Speaker) -> list[tuple[Speaker, str]]:
    """The line, and what is left of it after each prefix in turn."""
    found = [(speaker, line)]
    while len(found) <= MOST_PREFIXES and (match := PREFIX.match(line)):
        line = line[match.end() :]
        if match.lastgroup:
            rank = int(match["rank"]) if match["rank"] else speaker.rank
            speaker = Speaker(rank, (match.lastgroup, match[match.lastgroup]))
        found.append((speaker, line))
    return found


def without_prefixes(line: str, speaker: Speaker) -> tuple[Speaker, str]:
    speaker, line = layers(line, speaker)[-1]
    if own := OWN_RANK.match(line):
        return speaker._replace(rank=int(own[1])), line[own.end() :]
    return speaker, line
