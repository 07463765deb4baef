"""Stream a log in blocks, and pass over those that hold only ordinary output."""

from collections.abc import Iterator
from typing import IO, NamedTuple

BLOCK_CHARACTERS, OVERLAP = 1 << 16, 1 << 12
# Every message that matters has one of these in it, or near it.
KEYWORDS = (
    *("rror", "Traceback", "Exception", "ProcessGroup", "Rank ", "RANK", "ranks ", "WARN"),
    *("elastic", "launch", "ignal", "xit", "illed", "world_size"),
)


class Block(NamedTuple):
    first_line: int
    text: str  # empty in the last block, which only tells where the log ends
    follows_gap: bool


def blocks(file: IO[str]) -> Iterator[Block]:
    line, rest, skipped, was_telling = 1, "", "", True
    while True:
        # NUL fills the holes that a network file system leaves, and every other byte of UTF-16.
        chunk = file.read(BLOCK_CHARACTERS)
        text = rest + chunk.replace("\0", "")
        end = text.rfind("\n") + 1 if len(chunk) == BLOCK_CHARACTERS else len(text)
        if len(text) - end > BLOCK_CHARACTERS // 2:  # one enormous line
            rest = text[-OVERLAP:]
        else:
            text, rest = text[:end], text[end:]
        is_telling = any(keyword in text for keyword in KEYWORDS)
        if is_telling or was_telling:
            yield Block(line - skipped.count("\n"), skipped + text, bool(skipped))
            skipped = ""
        else:
            skipped = text[-OVERLAP:]
        line, was_telling = line + text.count("\n"), is_telling
        if len(chunk) < BLOCK_CHARACTERS:
            yield Block(line, "", True)
            return
