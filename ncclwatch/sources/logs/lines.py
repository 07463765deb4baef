"""The log as messages: unwrapped, free of prefixes, and parted where they ran together."""

import re
from collections.abc import Iterable, Iterator
from itertools import accumulate, pairwise
from typing import NamedTuple

from ncclwatch.sources.logs.blocks import Block
from ncclwatch.sources.logs.prefixes import Speaker, layers, without_prefixes
from ncclwatch.sources.logs.wrapping import COLOUR, Joined, unwrapped

# Where a message begins in the middle of a line.
GLUE = re.compile(
    r"\r|\\n|(?=[\[Tw])(?:(?=\[rank\d+\]:|\[\d+,\d+\]<std|\[default\d+\]:)"
    r"|(?<!\]:)(?<!\]: )(?=\[[EWF]\d{0,4} [\d:. ]{0,22}\w+\.cpp:|Traceback ?\(most|what\(\):))"
)
MOST_SEAMS = 200


class Line(NamedTuple):
    number: int
    speaker: Speaker
    text: str
    seams: tuple[int, ...] = ()  # where lines were joined, rightly or not


def lines_of(blocks: Iterable[Block]) -> Iterator[Line]:
    for joined in unwrapped(blocks):
        if joined.length:
            yield from _parted(joined)


def _parted(joined: Joined) -> Iterator[Line]:
    text, seams = "".join(joined.parts), [0, *accumulate(map(len, joined.parts[:-1]))]
    cuts = [match.span() for match in GLUE.finditer(text)]
    outer, seam = Speaker(), 0
    for (_, start), (end, _) in pairwise([(0, 0), *cuts, (len(text), 0)]):
        while seam + 1 < len(seams) and seams[seam + 1] <= start:
            seam += 1
        # A colour code may have been cut in two.
        piece = COLOUR.sub("", text[start:end]) if len(seams) > 1 else text[start:end]
        if (labelled := layers(piece, outer)[-1][0]).stream[0] in ("mpi", "tee") or not start:
            outer = labelled
        speaker, piece = without_prefixes(piece, outer)
        if piece.strip():
            inside = (
                at - end + len(piece) for at in seams[seam + 1 : seam + MOST_SEAMS] if at < end
            )
            speaker = speaker._replace(stream=outer.stream)
            yield Line(joined.numbers[seam], speaker, piece, tuple(at for at in inside if at > 0))
