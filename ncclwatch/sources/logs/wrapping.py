"""Join the lines that a terminal or an editor has wrapped, under or over their prefixes.

A line that only happens to be as long as the wrapped ones is joined too, so the seams are kept.
"""

import re
import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise

from ncclwatch.sources.logs.blocks import Block
from ncclwatch.sources.logs.prefixes import MOST_PREFIXES, OWN_RANK, Speaker, layers

COLOUR = re.compile(
    r"(?:\x1b|\^\[|\\u001b|\\x1b|\\033|␛|\ufffd)\[[0-9;?]{0,20}[A-Za-z]|\[[\d;]{1,8}m"
)
# Ends that are complete as they stand.
COMPLETE = re.compile(r"(?:, in [\w<>.]+|[a-z] [a-z]+\.|version [\d.]+\d|>\))$")
LAUNCHERS_HEADER = re.compile(r"[EIW]\d{4} \d\d:\d\d:\d\d")
NARROWEST, LONGEST_LINE = 40, 1 << 17
# Anything shorter, such as `3: `, turns up by chance at the start of a continuation.
SURE_PREFIX = 9
Layers = list[tuple[Speaker, str]]


@dataclass
class Joined:
    numbers: list[int] = field(default_factory=list)
    parts: list[str] = field(default_factory=list)
    length: int = 0

    def add(self, number: int, text: str) -> None:
        self.numbers.append(number)
        self.parts.append(text)
        self.length += len(text)


def unwrapped(blocks: Iterable[Block]) -> Iterator[Joined]:
    joined, room = Joined(), list[tuple[int, int]]()
    before: Layers = []
    for block in blocks:
        text = block.text.replace("\r\n" if "\n" in block.text else "\r", "\n")
        raw = textwrap.dedent(text).removesuffix("\n").split("\n")
        plain = [COLOUR.sub("", line) if "[" in line else line for line in raw]
        lines = [layers(line, Speaker()) for line in plain]
        # Under each number of prefixes, with and without the colour codes.
        measures = [
            (depth, lengths, _widths(lengths) | _cuts_in_words(lengths, lines))
            for depth in range(min(max(map(len, lines)), MOST_PREFIXES))
            for lengths in _lengths(lines, raw, depth)
        ]
        for n, line in enumerate(lines):
            is_next = not (n == 0 and block.follows_gap) and joined.length < LONGEST_LINE
            part = _continuation(before, line, room) if is_next else None
            if part is None:
                yield joined
                joined, part = Joined(), plain[n]
            joined.add(block.first_line + n, part)
            before = line
            room = [
                (d, w - own[n]) for d, own, widths in measures for w in widths if w >= own[n] > 0
            ]
    yield joined


def _continuation(before: Layers, line: Layers, room: list[tuple[int, int]]) -> str | None:
    """`room` is how much more the line before could have held, under so many prefixes."""
    if not before or COMPLETE.search(before[0][1][-200:]) or OWN_RANK.match(line[-1][1]):
        return None
    for depth, spare in sorted(room, key=lambda fit: (fit[1] > 0, -fit[0])):
        if depth >= min(len(line), len(before)) or line[depth][0] != before[depth][0]:
            continue
        text = line[depth][1]
        if not text or LAUNCHERS_HEADER.match(text) or len(text) - len(line[-1][1]) >= SURE_PREFIX:
            continue
        if spare <= 1:  # a space at the end may have been trimmed
            return " " * spare + text
        if text is line[-1][1] and spare <= len(text.partition(" ")[0]):
            return f" {text}"
    return None


def _lengths(lines: list[Layers], raw: list[str], depth: int) -> list[list[int]]:
    visible = [len(line[depth][1]) if depth < len(line) else 0 for line in lines]
    hidden = [len(text) - len(line[0][1]) for text, line in zip(raw, lines, strict=True)]
    with_codes = [seen and seen + codes for seen, codes in zip(visible, hidden, strict=True)]
    return [visible, with_codes] if any(hidden) else [visible]


def _widths(lengths: list[int]) -> set[int]:
    """The lengths at which a line may have been cut. A few longer lines are the user's prose."""
    ranked = sorted(lengths, reverse=True)
    least = max(NARROWEST, ranked[: max(6, len(ranked) // 5) + 1][-1])
    longest = Counter(length for length in ranked if length >= least)
    return {*list(longest)[:1], *(length for length, count in longest.most_common(2) if count > 1)}


def _cuts_in_words(lengths: list[int], lines: list[Layers]) -> set[int]:
    """Lengths at which different lines break in mid-word, in a log that is wrapped only in part."""
    breaks = {
        (length, line[-1][1][-8:])
        for length, (line, following) in zip(lengths, pairwise(lines), strict=False)
        if line[-1][1][-1:].isalpha() and following[-1][1][:1].islower()
    }
    counts = Counter(length for length, _ in breaks if length >= NARROWEST)
    return {length for length, count in counts.most_common(1) if count > 2}
