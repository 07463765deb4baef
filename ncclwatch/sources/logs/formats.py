"""The table of messages. To add one, write a function under `@message`."""

import re
from collections.abc import Callable

from ncclwatch.sources.logs.journal import Journal
from ncclwatch.sources.logs.lines import Line

Reader = Callable[[Journal, Line, re.Match[str]], None]
MESSAGES: list[tuple[re.Pattern[str], Reader]] = []


def message(pattern: str) -> Callable[[Reader], Reader]:
    """A space matches any few or none, since wrapping loses them. `#` matches a number."""

    def add(reader: Reader) -> Reader:
        loose = pattern.replace(" ", r"\s{0,12}").replace("#", r"(?<!\d)\d{1,20}")
        MESSAGES.append((re.compile(loose), reader))
        return reader

    return add


def rank_list(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d{1,7}", text)]
