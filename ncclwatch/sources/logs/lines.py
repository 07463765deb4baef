"""Undo what terminals and launchers did to the lines: wrapping, colours, prefixes and glue."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from ncclwatch.sources.logs.blocks import Block

COLOUR = re.compile(
    r"(?:\x1b|\^\[|\\u001b|\\x1b|\\033|␛|\ufffd)\[[0-9;?]{0,20}[A-Za-z]|\[[\d;]{1,8}m"
)
# A named group tells which process printed the line.
PREFIX = re.compile(
    r"\[\d+,(?P<mpi>\d+)\]<std\w+>:"
    r"|\[(?:default|trainer|worker)(?P<tee>\d+)\]:"
    r"| {0,5}(?P<task>\d{1,6}):(?: |$)"
    r"|\((?:[\w.:]+ ){0,2}?(?:rank=(?P<rank>\d+) )?pid=(?P<pid>\d+(?:, ip=[\d.]+)?)\) ?"
    r"|\[(?P<pod>pod/[^\]\s]{1,200})\] ?"
    r"|(?P<service>[\w.-]{1,60}) {1,30}\| "
    r"|(?P<node>[a-z][a-z.-]{0,40}\d[\w.-]{0,40}|\d+\.\d+\.\d+\.\d+): (?!error)"
    r"|\[?\d{4}-\d\d-\d\d[T ][\d:.,]{8,20}(?:Z|[+-][\d:]{4,5})?\]?(?: std\w+ [FP])?(?: |$)"
    r"|(?:ERROR|WARNING|INFO) \d\d-\d\d [\d:]{8} (?:\[[\w./]+:\d+\]|[\w.]+:\d+\]) ?"
    r"|> ?"
)
# Where a message begins in the middle of a line.
GLUE = re.compile(
    r"\r|\\n|(?=\[rank\d+\]: ?)|(?=\[\d+,\d+\]<std)|(?=\[default\d+\]:)"
    r"|(?<!\]:)(?<!\]: )(?=\[[EWF]\d{0,4} [\d:. ]{0,22}\w+\.cpp:|Traceback ?\(most|what\(\):)"
)
OWN_RANK = re.compile(r"\s*\[rank(\d{1,7})\]: ?")
NARROWEST, LONGEST_LINE, DEEPEST_PREFIX = 40, 1 << 17, 4


class Speaker(NamedTuple):
    rank: int | None = None  # global, from torch's own prefix
    stream: tuple[str, str] = ("", "")  # a launcher's kind of label, and the label


class Line(NamedTuple):
    number: int
    speaker: Speaker
    text: str
    seams: tuple[int, ...] = ()  # where lines were joined, rightly or not


@dataclass
class Joined:
    speaker: Speaker
    numbers: list[int] = field(default_factory=list)
    parts: list[str] = field(default_factory=list)
    length: int = 0


def lines_of(blocks: Iterable[Block]) -> Iterator[Line]:
    joined: Joined | None = None
    was_full, room = False, 0
    for block in blocks:
        raw = [line.rstrip("\r") for line in block.text.removesuffix("\n").split("\n")]
        plain = [COLOUR.sub("", line) if "[" in line else line for line in raw]
        speakers, bare = zip(*map(_without_prefixes, plain), strict=True)
        labelled = sum(len(text) < len(line) for text, line in zip(bare, plain, strict=True))
        # If every line has a prefix, the wrapping came first.
        always_labelled = labelled >= 0.9 * sum(map(bool, plain))
        measures = [(texts, _widths(texts)) for texts in (raw, plain, bare)]
        for n, (speaker, text) in enumerate(zip(speakers, bare, strict=True)):
            word = len(plain[n].partition(" ")[0])
            goes_on = was_full or (text is plain[n] and 0 < room <= word and text[:1] != " ")
            if joined and goes_on and text and not (n == 0 and block.follows_gap):
                same = speaker == joined.speaker
                # What only looks like a prefix, at the start of a continuation, is text.
                is_text = not always_labelled and (len(plain[n]) - len(text) < 9 and not same)
                if joined.length < LONGEST_LINE and (same or is_text or text is plain[n]):
                    part = (plain[n] if is_text else text) if was_full else f" {text}"
                    _add(joined, block.first_line + n, part)
                    speaker = None
            if speaker is not None:
                yield from _split(joined) if joined else ()
                _add(joined := Joined(speaker), block.first_line + n, text)
            was_full = any(len(texts[n]) in widths for texts, widths in measures)
            room = max(measures[2][1], default=0) - len(text) if len(text) >= NARROWEST / 2 else 0
    yield from _split(joined) if joined else ()


def _add(joined: Joined, number: int, text: str) -> None:
    joined.numbers.append(number)
    joined.parts.append(text)
    joined.length += len(text)


def _without_prefixes(line: str) -> tuple[Speaker, str]:
    speaker = Speaker()
    for _ in range(DEEPEST_PREFIX):
        if not (match := PREFIX.match(line)):
            break
        line = line[match.end() :]
        if match.lastgroup:
            rank = int(match["rank"]) if match["rank"] else speaker.rank
            speaker = Speaker(rank, (match.lastgroup, match[match.lastgroup]))
    return speaker, line


def _widths(lines: Iterable[str]) -> set[int]:
    """The lengths at which a line may have been cut. A few longer lines are the user's prose."""
    lengths = sorted((len(line) for line in lines), reverse=True)
    spare = max(6, len(lengths) // 5)
    longest = Counter(n for n in lengths if n >= max(NARROWEST, lengths[: spare + 1][-1]))
    return {*list(longest)[:1], *(length for length, _ in longest.most_common(1))}


def _split(joined: Joined) -> Iterator[Line]:
    text, seams = "", []
    for part in joined.parts:
        seams.append(len(text))
        text += part
    cuts = [(match.start(), match.end()) for match in GLUE.finditer(text)]
    seam = 0
    for (_, start), (end, _) in pairwise([(0, 0), *cuts, (len(text), 0)]):
        while seam + 1 < len(seams) and seams[seam + 1] <= start:
            seam += 1
        piece = COLOUR.sub("", text[start:end]) if len(seams) > 1 else text[start:end]
        speaker, piece = _without_prefixes(piece) if start else (Speaker(), piece)
        speaker = speaker if speaker.stream[0] in ("mpi", "tee") else joined.speaker
        if own := OWN_RANK.match(piece):
            speaker, piece = speaker._replace(rank=int(own[1])), piece[own.end() :]
        if piece.strip():
            inside = (at - (end - len(piece)) for at in seams[seam + 1 : seam + 200] if at < end)
            yield Line(joined.numbers[seam], speaker, piece, tuple(at for at in inside if at > 0))
