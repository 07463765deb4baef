"""Ranks, durations and counts, written as people read them."""

from collections.abc import Collection, Iterable

MOST_RANGES = 6


def rank_ranges(ranks: Iterable[int]) -> str:
    """`0, 2-5, 9`, cut short when the list would not fit on a line."""
    spans: list[list[int]] = []
    for rank in sorted(set(ranks)):
        if spans and spans[-1][1] == rank - 1:
            spans[-1][1] = rank
        else:
            spans.append([rank, rank])
    shown = spans if len(spans) <= MOST_RANGES else spans[: MOST_RANGES - 2]
    text = ", ".join(str(low) if low == high else f"{low}-{high}" for low, high in shown)
    hidden = sum(high - low + 1 for low, high in spans[len(shown) :])
    return f"{text} and {hidden:,} more" if hidden else text


def ranks_named(ranks: Collection[int]) -> str:
    return f"{agree(ranks, 'rank', 'ranks')} {rank_ranges(ranks)}"


def agree(subjects: Collection[object], singular: str, plural: str) -> str:
    return singular if len(subjects) == 1 else plural


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def sentence(text: str) -> str:
    return text[:1].upper() + text[1:]


def duration(seconds: float) -> str:
    if seconds < 9.95:
        return f"{max(seconds, 0):.1f}".removesuffix(".0") + " s"
    minutes, whole_seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours}h{minutes:02}m"
    return f"{minutes}m{whole_seconds:02}s" if minutes else f"{whole_seconds} s"
