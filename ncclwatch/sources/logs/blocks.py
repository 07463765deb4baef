"""Stream a log in blocks, and pass over the stretches that hold only ordinary output."""

from collections.abc import Iterator
from typing import IO, NamedTuple

from ncclwatch.sources.logs.keywords import possible_keywords

CHUNK_CHARACTERS, CONTEXT = 1 << 16, 1 << 11


class Block(NamedTuple):
    first_line: int
    text: str  # empty in the last block, which only tells where the log ends
    follows_gap: bool


def blocks(file: IO[str]) -> Iterator[Block]:
    """A short log is read whole, and so is the start of a long one."""
    line, unread, owed = 1, "", CHUNK_CHARACTERS
    for chunk in _chunks(file):
        text, read_to = unread + chunk, 0
        hits = _hits(text, len(unread))
        for start, end in _stretches(text, hits, owed):
            line += text.count("\n", read_to, start)
            yield Block(line, text[start:end], follows_gap=start > 0 or not owed)
            line, read_to = line + text.count("\n", start, end), end
        kept_from = max(read_to, len(text) - CONTEXT)
        line, unread = line + text.count("\n", read_to, kept_from), text[kept_from:]
        owed = max(max(hits, default=-CONTEXT) + CONTEXT - len(text), 0)
    yield Block(line + unread.count("\n"), "", True)


def _chunks(file: IO[str]) -> Iterator[str]:
    """Whole lines, but for an enormous one, which comes in parts that overlap."""
    rest = ""
    while chunk := file.read(CHUNK_CHARACTERS):
        # NUL fills the holes that a network file system leaves, and every other byte of UTF-16.
        text = rest + chunk.replace("\0", "")
        end = text.rfind("\n") + 1 if len(chunk) == CHUNK_CHARACTERS else len(text)
        is_enormous = len(text) - end > CHUNK_CHARACTERS // 2
        yield text if is_enormous else text[:end]
        rest = text[-CONTEXT:] if is_enormous else text[end:]
    yield rest


def _hits(text: str, start: int) -> list[int]:
    hits = []
    for keyword in possible_keywords(text):
        at = text.find(keyword, start)
        while at >= 0:
            hits.append(at)
            at = text.find(keyword, at + CONTEXT // 8)
    return sorted(hits)


def _stretches(text: str, hits: list[int], owed: int) -> list[tuple[int, int]]:
    """The first `owed` characters, and those around each hit, in whole lines where possible."""
    stretches: list[tuple[int, int]] = []
    for start, end in [(0, owed), *((max(at - CONTEXT, 0), at + CONTEXT) for at in hits)]:
        start = text.rfind("\n", max(start - CONTEXT, 0), start) + 1 or start
        end = end and (text.find("\n", end, end + CONTEXT) + 1 or min(end, len(text)))
        if stretches and start <= stretches[-1][1]:
            start, end = stretches[-1][0], max(stretches.pop()[1], end)
        stretches.append((start, end))
    return [(start, end) for start, end in stretches if end > start]
