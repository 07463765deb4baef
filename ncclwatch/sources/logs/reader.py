"""Read one log file into the facts of its newest attempt."""

import math
import re
from collections.abc import Iterator
from typing import IO

from ncclwatch.sources.logs import backends, launchers  # noqa: F401  # they fill the table
from ncclwatch.sources.logs.blocks import Block, blocks
from ncclwatch.sources.logs.facts import Attempt
from ncclwatch.sources.logs.formats import MESSAGES
from ncclwatch.sources.logs.journal import Journal
from ncclwatch.sources.logs.lines import lines_of
from ncclwatch.sources.logs.prefixes import Speaker
from ncclwatch.sources.logs.tracebacks import Tracebacks

RANK_IN_NAME = re.compile(r"(?i)(?<!local_)(?<!node_)rank[-_.]?(\d{1,7})(?!\d)[^/]*$")
TORCHRUN_FOLDER = re.compile(r"attempt_\d+/(\d{1,4})/std\w+\.log")
# Our own live verdict quotes errors, and is no evidence.
OUR_REPORT = "ncclwatch: "


def read_log(file: IO[str], name: str, is_alone: bool, notices: list[str]) -> Attempt:
    journal, writer = Journal(name), Speaker().stream if is_alone else _writer(name)
    tracebacks, our_line = Tracebacks(journal), -math.inf
    for line in lines_of(_counting(blocks(file), journal)):
        indented = line.text.startswith("  ") and line.speaker.rank is None
        if line.text.startswith(OUR_REPORT) or (indented and line.number <= our_line + 3):
            our_line = line.number + len(line.seams)
            continue
        if line.speaker.stream == Speaker().stream:
            line = line._replace(speaker=line.speaker._replace(stream=writer))
        tracebacks.read(line)
        for pattern, reader in MESSAGES:
            for match in pattern.finditer(line.text):
                reader(journal, line, match)
        if line.speaker.rank is not None or line.speaker.stream[0] in ("mpi", "tee", "file"):
            journal.now.of(line.speaker)
            journal.now.is_recognized |= line.speaker.rank is not None
    attempt = journal.newest()
    if failure := journal.earlier_failure:
        notices.append(f"This is the last attempt in {name}; one failed at line {failure.line}.")
    if writer[0]:
        attempt.of(Speaker(None, writer))
    return attempt


def _counting(stream: Iterator[Block], journal: Journal) -> Iterator[Block]:
    for block in stream:
        yield block
        journal.now.last_line = block.first_line


def _writer(name: str) -> tuple[str, str]:
    """The process behind a file that is named for one."""
    if local := TORCHRUN_FOLDER.search(name):
        return "tee", local[1]
    return ("file", named[1]) if (named := RANK_IN_NAME.search(name)) else Speaker().stream
