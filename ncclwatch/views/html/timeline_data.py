"""A timeline as the plain data that the page's script draws, within a bounded size."""

import json
import math
from typing import Any

from ncclwatch.model.calls import Call, describe_call
from ncclwatch.views.framing import WAIT_SHARE
from ncclwatch.views.stacks import call_site
from ncclwatch.views.terminal import printable
from ncclwatch.views.timeline import Timeline
from ncclwatch.views.tracks import Track

MOST_CALLS, MOST_BYTES, LONGEST_TEXT = 24_000, 2_500_000, 240


def timeline_data(timeline: Timeline) -> dict[str, Any]:
    calls = MOST_CALLS // max(len(timeline.tracks), 1)
    while len(json.dumps(data := _data(timeline, calls))) > MOST_BYTES and calls > 1:
        calls //= 2
    return data


def _data(timeline: Timeline, calls: int) -> dict[str, Any]:
    texts: dict[str, int] = {}
    tracks = [_track(timeline.track(track.row, calls), texts) for track in timeline.tracks]
    return {
        "window": timeline.window._asdict(),
        "waitShare": WAIT_SHARE,
        "zeroIs": timeline.zero_is,
        "isTimed": timeline.is_timed,
        "hasDurations": timeline.has_durations,
        "hasCalls": any(track["spans"] for track in tracks),
        "cutTo": calls if any(len(track.spans) > calls for track in timeline.tracks) else None,
        "tracks": tracks,
        "texts": list(texts),
    }


def _track(track: Track, texts: dict[str, int]) -> dict[str, Any]:
    def text(words: str) -> int:
        return texts.setdefault(printable(words[:LONGEST_TEXT]), len(texts))

    spans = []
    for row, *times, style in track.spans.tolist():
        call = track.call(row)
        name, _, details = describe_call(call, in_full=True).partition(" (")
        state = call.state.name.lower() if isinstance(call, Call) else ""
        told = name, details[:-1], " > ".join(call_site(call.stack, 2)), call.error or state
        spans.append([*map(_seconds, times), style, *map(text, told)])
    return {
        "name": track.row.name,
        "shows": track.row.ranks[0] if len(track.row.ranks) > 1 else None,
        "isCulprit": track.row.is_culprit,
        "caption": printable(str(track.caption or "")[:LONGEST_TEXT]),
        "alive": list(map(_seconds, track.alive)) if track.rank else None,
        "gaps": [list(map(_seconds, gap)) for gap in track.gaps],
        "marks": [[_seconds(mark.at), mark.kind, text(mark.text)] for mark in track.marks],
        "spans": spans,
    }


def _seconds(value: float) -> float:
    return round(value, 6) if math.isfinite(value) else 1e12
