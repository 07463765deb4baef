"""The things that happen to a log on its way to us."""

import re
import textwrap

OWN_PREFIX = re.compile(
    r"^(\d+: |\[pod/\S+\] \S+ |\[1,\d\]<std\w+>:|\[default\d\]:|\x1b\[3\dm\()", re.M
)
PREFIXES = ("2027-01-04T10:00:00.123456789Z ", "trainer-1  | ", "node07: ", "> ", "0: ", "    ")


def cut(text, width):
    lines = text.split("\n")
    return "\n".join(
        line[at : at + width] for line in lines for at in range(0, len(line) or 1, width)
    )


def cut_and_trimmed(text, width):
    return re.sub(r" +$", "", cut(text, width), flags=re.M)


def folded_at_spaces(text, width):
    lines = text.split("\n")
    return "\n".join(textwrap.fill(line, width, break_on_hyphens=False) for line in lines)


def prefixed(text, prefix):
    if prefix == "0: " and OWN_PREFIX.search(text) is not None:
        return text
    return "".join(prefix + line for line in text.splitlines(keepends=True))


def in_prose(text):
    before = "Hi all, our job dies every night and we have no idea why. " * 5
    return f"{before}\n\n```\n{text}\n```\n\nRank 0 does the logging. Any hints?\n"


def unindented(text):
    return re.sub(r"^[ \t]+", "", text, flags=re.M)


def coloured(text):
    return re.sub(r"(?m)^(.+)$", "\x1b[31m\\1\x1b[0m", text)


def with_crlf(text):
    return text.replace("\n", "\r\n")


def renumbered(text, shift):
    """Other sequence numbers and pids, in the same relation to each other."""
    counts = r"(SeqNum=|SequenceNumber=|work: |sequence id: |process |pid: |PID |pid=)(\d+)"
    return re.sub(counts, lambda match: f"{match[1]}{int(match[2]) + shift}", text)
