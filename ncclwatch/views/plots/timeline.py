"""The rank timeline."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter, MaxNLocator

from ncclwatch.model.groups import Group
from ncclwatch.views.cast import Cast
from ncclwatch.views.framing import Window
from ncclwatch.views.palette import CULPRIT, FAINT, INK, UNFINISHED, WAITED, WORKING
from ncclwatch.views.plots import canvas
from ncclwatch.views.timeline import Timeline
from ncclwatch.views.tracks import Mark, Style, Track

INCHES_PER_ROW, BAR, TICK_CHARACTERS = 0.42, 0.5, 11
LONGEST_LABEL = 30
BARS: dict[str, dict[str, Any]] = {
    "working": {"facecolor": WORKING},
    "in flight": {"facecolor": FAINT, "edgecolor": FAINT, "linewidth": 0.8},
    "waiting in a call": {"facecolor": WAITED, "edgecolor": UNFINISHED, "linewidth": 0.6},
    "unfinished": {"facecolor": UNFINISHED, "edgecolor": UNFINISHED, "linewidth": 1},
    "culprit": {"facecolor": CULPRIT, "edgecolor": CULPRIT, "linewidth": 0},
    "culprit's call": {"facecolor": CULPRIT, "edgecolor": INK, "linewidth": 1.2},
}
MARKS: dict[str, tuple[str, dict[str, Any]]] = {
    "sample": ("stack sample", {"marker": "v", "markersize": 4}),
    "label": ("label", {"marker": "|", "markersize": 6}),
    "cause": ("first divergence", {"marker": "D", "markersize": 6, "markerfacecolor": CULPRIT}),
    "end": ("ended badly", {"marker": "x", "markersize": 6, "markeredgewidth": 1.6}),
}
ROUND_SECONDS = (1, 2, 5, 10, 20, 30, 60, 120, 300, 600, 1200, 1800, 3600, 7200, 21600, 86400)


def timeline(
    cast: Cast,
    ax: Axes | None = None,
    *,
    ranks: Iterable[int] | int | None = None,
    group: Group | str | None = None,
    start: float | None = None,
    end: float | None = None,
) -> Axes:
    """A row for each rank, with its calls as bars.

    `start` and `end` are seconds on the figure's axis, where 0 is the incident. Without them it
    shows the last steps, and compresses the wait that follows.
    """
    shown = Timeline(cast, ranks, group)
    window = shown.window if start is None and end is None else _chosen_window(shown, start, end)
    ax = canvas.axes_for(ax, INCHES_PER_ROW * len(shown.tracks))
    if not any(len(track.spans) for track in shown.tracks):
        return canvas.say_instead(ax, cast.verdict, "The evidence holds no call to draw.")
    canvas.set_title(ax, cast.verdict)
    canvas.set_rows(ax, [track.row for track in shown.tracks])
    ax.set_ylim(bottom=len(shown.tracks) - 0.3)  # room for the last row's caption
    _set_time_axis(ax, shown, window)
    legend: dict[str, Artist] = {}
    for y, track in enumerate(shown.tracks):
        legend |= _draw_bars(ax, y, track, window) | _draw_marks(ax, y, track, window)
        _write_caption(ax, y, track, window)
    order = [*BARS, *(name for name, _ in MARKS.values())]
    canvas.set_legend(ax, {name: legend[name] for name in order if name in legend})
    return ax


def _chosen_window(shown: Timeline, start: float | None, end: float | None) -> Window:
    lives = np.array([track.alive for track in shown.tracks])
    window = Window(lives.min() if start is None else start, lives.max() if end is None else end)
    if not window.start < window.end:
        raise ValueError(f"start ({window.start:g}) must be before end ({window.end:g})")
    return window


def _set_time_axis(ax: Axes, shown: Timeline, window: Window) -> None:
    label = f"time from {shown.zero_is}"
    if (knee := window.knee) is not None:
        ratio = window.compression
        ax.set_xscale("function", functions=(_bent(knee, 1 / ratio), _bent(knee, ratio)))
        ax.set_xlim(window.start, window.end)
        ax.axvline(knee, color=FAINT, linestyle=(0, (3, 3)), linewidth=0.8, zorder=0)
        before = MaxNLocator(5).tick_values(window.start, knee)
        step = next((s for s in ROUND_SECONDS if window.end <= 5 * s), window.end / 4)
        after = (
            step * np.arange(1, 6) if window.end > 2 else MaxNLocator(4).tick_values(0, window.end)
        )
        ticks = [float(t) for t in before if window.start <= t <= knee]
        ticks += [float(t) for t in after if knee < t <= window.end and shown.has_durations]
        ax.set_xticks(_spaced_out(ax, ticks, window))
        if shown.has_durations:
            label += f"; right of the dashed line it runs {ratio:,.0f} times as fast"
    ax.set_xlim(window.start, window.end)
    ax.xaxis.set_major_formatter(FuncFormatter(_time_label))
    if not shown.is_timed:
        ax.set_xticks([])
        label = "order of events; the evidence has no times"
    ax.set_xlabel(label, fontsize=canvas.SMALL, color=FAINT)


def _spaced_out(ax: Axes, ticks: list[float], window: Window) -> list[float]:
    kept, least = ticks[:1], TICK_CHARACTERS / canvas.characters_across(ax)
    for tick in ticks[1:]:
        kept += [tick] * (_share(ax, tick, window) - _share(ax, kept[-1], window) >= least)
    return kept


def _bent(knee: float, slope: float) -> Callable[[Any], Any]:
    return lambda x: np.where(x > knee, knee + (x - knee) * slope, x)


def _time_label(seconds: float, _: object) -> str:
    size = round(abs(seconds), 9)
    text = f"{size * 1000:.6g} ms" if size < 1 else f"{size:.6g} s"
    text = f"{size / 60:g} min" if size >= 120 and not size % 60 else text
    return ("\N{MINUS SIGN}" if seconds < 0 else "+") + text if size else "0"


def _draw_bars(ax: Axes, y: int, track: Track, window: Window) -> dict[str, Artist]:
    spans = track.spans[(track.spans["end"] >= window.start) & (track.spans["start"] <= window.end)]
    # A call that never finished runs to the edge, wherever its rank was ended.
    spans["end"][(spans["style"] == Style.UNFINISHED) & (spans["end"] >= track.alive[1])] = np.inf
    waits = {style: spans[spans["style"] == style][["blocked", "end"]] for style in Style}
    visible = ((window.knee or window.end) - window.start) / 500
    is_async = (spans["blocked"] - spans["start"] > visible) | (spans["blocked"] == spans["end"])
    finished = waits[Style.FINISHED]
    bars = {
        "working": [track.alive] if track.rank else [],
        "culprit": track.gaps,
        "in flight": spans[is_async][["start", "blocked"]].tolist(),
        "waiting in a call": finished[finished["end"] > finished["blocked"]].tolist(),
        "unfinished": waits[Style.UNFINISHED].tolist(),
        "culprit's call": waits[Style.BLAMED].tolist(),
    }
    legend: dict[str, Artist] = {}
    for name, extents in bars.items():
        ends = np.array([e for e in extents if e[1] >= window.start and e[0] <= window.end])
        if len(ends):
            half = BAR / (7 if name == "in flight" else 2)
            corners = np.empty((len(ends), 4, 2))
            corners[..., 0] = ends.clip(window.start, window.end)[:, [0, 0, 1, 1]]
            corners[..., 1] = [y - half, y + half, y + half, y - half]
            ax.add_collection(PolyCollection(list(corners), **BARS[name]), autolim=False)
            legend[name] = Patch(**BARS[name])
            if name == "in flight":
                legend[name] = Line2D([], [], color=FAINT, linewidth=3)
    return legend


def _draw_marks(ax: Axes, y: int, track: Track, window: Window) -> dict[str, Artist]:
    legend: dict[str, Artist] = {}
    marks = [mark for mark in track.marks if window.start <= mark.at <= window.end]
    labels = _with_room(ax, [mark for mark in marks if mark.kind == "label"], window)
    marks = [mark for mark in marks if mark.kind != "label"] + labels
    for kind, (name, style) in MARKS.items():
        if times := [mark.at for mark in marks if mark.kind == kind]:
            heights, ink = [y - BAR / 2 - 0.09] * len(times), canvas.ink()
            (legend[name],) = ax.plot(times, heights, ls="", color=ink, clip_on=False, **style)
    for at, _, text in labels if y == 0 or track.row.is_culprit else ():
        text = canvas.literal(text, LONGEST_LABEL)
        ax.annotate(text, (at, y - BAR / 2), (2, 2), textcoords="offset points", size=7)
    return legend


def _with_room(ax: Axes, labels: list[Mark], window: Window) -> list[Mark]:
    """From the latest back, as many as can be written side by side."""
    kept, room_to, characters = [], 1.0, canvas.characters_across(ax, 7, bold=True)
    for label in reversed(labels):
        x = _share(ax, label.at, window)
        if x + (len(label.text[:LONGEST_LABEL]) + 1) / characters <= room_to:
            kept.append(label)
            room_to = x
    return kept


def _write_caption(ax: Axes, y: int, track: Track, window: Window) -> None:
    """Inside the long wait if it has room, or else under the row."""
    if track.caption is None:
        return
    unfinished = track.spans[track.spans["style"] == track.spans["style"].max(initial=1)]
    extents = [*track.gaps[-1:], *unfinished[["blocked", "end"]].tolist()]
    extents = [(_share(ax, start, window), _share(ax, end, window)) for start, end in extents]
    left, right = max(extents, key=lambda extent: extent[1] - extent[0], default=(0.0, 0.0))
    across = canvas.characters_across(ax, bold=track.row.is_culprit)
    # Text comes out a little wider at some resolutions.
    text = track.caption.within(room := int(0.95 * across * (right - left)) - 2)
    place: dict[str, Any]
    if inside := len(text) <= room:
        place = {"xy": (left, y), "xytext": (6, -0.5), "ha": "left", "va": "center"}
    else:
        text, below = track.caption.within(across), y + BAR / 2 * bool(track.rank)
        place = {"xy": (1, below), "xytext": (0, -2), "ha": "right", "va": "top"}
    ax.annotate(
        canvas.literal(text, across),
        xycoords=ax.get_yaxis_transform(),
        textcoords="offset points",
        color="white" if inside else CULPRIT if track.row.is_culprit else FAINT,
        fontsize=canvas.SMALL,
        fontweight="bold" if track.row.is_culprit else "normal",
        annotation_clip=False,
        **place,
    )


def _share(ax: Axes, at: float, window: Window) -> float:
    """Of the way across the axes."""
    at = min(max(at, window.start), window.end)
    return float((ax.transData + ax.transAxes.inverted()).transform((at, 0))[0])
