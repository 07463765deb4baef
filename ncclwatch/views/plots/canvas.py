"""What the figures share: their axes, title, row names and legend."""

import textwrap
from collections.abc import Iterable, Sequence
from contextlib import suppress

from matplotlib import pyplot
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.transforms import (
    BboxTransformTo,
    ScaledTranslation,
    Transform,
    blended_transform_factory,
)

from ncclwatch.model.verdict import Verdict
from ncclwatch.model.wording import sentence
from ncclwatch.views.cast import Row
from ncclwatch.views.palette import CULPRIT, FAINT
from ncclwatch.views.terminal import kind_and_doubt, printable

WIDTH_INCHES, MARGIN_INCHES = 11.0, 1.7
SMALL, NORMAL = 8, 9
LONGEST_REMARK = 52
REGULAR, BOLD = 0.52, 0.6  # a character's width, as a share of the font's size


def axes_for(ax: Axes | None, inches: float, share_of_width: float = 1.0) -> Axes:
    if ax is None:
        size = WIDTH_INCHES * share_of_width, inches + MARGIN_INCHES
        _, ax = pyplot.subplots(figsize=size, layout="constrained")
    elif (figure := ax.figure.figure).get_layout_engine() is None:
        # The legend and the remarks stand outside the axes, and need room.
        with suppress(RuntimeError):  # not with a colour bar of the user's own
            figure.set_layout_engine("constrained")
    return ax


def ink() -> str:
    """For lines on the figure's own background, which may be dark."""
    return str(pyplot.rcParams["text.color"])


def literal(text: str, longest: int = 200) -> str:
    """matplotlib would read a pair of dollar signs as a formula."""
    text = printable(text[: longest + 1])
    return (text if len(text) <= longest else text[: longest - 1] + "…").replace("$", r"\$")


def characters_across(ax: Axes, size: float = SMALL, bold: bool = False) -> int:
    points = ax.get_window_extent().width / ax.figure.dpi * 72
    return int(points / (size * (BOLD if bold else REGULAR)))


def set_title(ax: Axes, verdict: Verdict) -> None:
    title, width = (
        sentence(f"{verdict.summary} ({kind_and_doubt(verdict)})"),
        characters_across(ax, 11, True),
    )
    text = "\n".join(map(literal, textwrap.wrap(title, int(0.95 * width), max_lines=3)))
    ax.set_title(text, loc="left", fontsize=11, fontweight="bold", pad=8)


def set_rows(ax: Axes, rows: Sequence[Row]) -> None:
    names = [f"▶ {row.name}" if row.is_culprit else row.name for row in rows]
    ax.set_yticks(range(len(rows)), names, fontsize=NORMAL)
    for label, row in zip(ax.get_yticklabels(), rows, strict=True):
        if row.is_culprit:
            label.set(color=CULPRIT, fontweight="bold")
    ax.set_ylim(len(rows) - 0.5, -0.5)
    ax.tick_params(axis="y", length=0)
    ax.tick_params(axis="x", labelsize=SMALL)
    ax.spines[["left", "right", "top"]].set_visible(False)


def write_beside(ax: Axes, y: int, row: Row, lines: Iterable[str]) -> None:
    ax.annotate(
        "\n".join(literal(line, LONGEST_REMARK) for line in lines if line),
        (1.01, y),
        xycoords=ax.get_yaxis_transform(),
        va="center",
        size=SMALL,
        color=CULPRIT if row.is_culprit else FAINT,
        weight="bold" if row.is_culprit else "normal",
    )


def set_legend(ax: Axes, entries: dict[str, Artist]) -> None:
    ax.legend(
        list(entries.values()),
        list(entries),
        loc="upper left",
        bbox_to_anchor=(0, 0.1),
        bbox_transform=strip_below(ax),
        ncols=max(characters_across(ax) // 22, 1),
        frameon=False,
        fontsize=SMALL,
        borderpad=0,
        columnspacing=1.5,
    )


def say_instead(ax: Axes, verdict: Verdict, why: str) -> Axes:
    set_title(ax, verdict)
    ax.text(0.5, 0.5, why, transform=ax.transAxes, ha="center", va="center", color=FAINT, wrap=True)
    ax.set_axis_off()
    return ax


def strip_below(ax: Axes) -> Transform:
    """Under the x axis's label: x is a share of the axes' width, and y is in inches."""
    inches = ax.figure.dpi_scale_trans
    from_corner = (
        inches
        + ScaledTranslation(0, 0, BboxTransformTo(ax.bbox))
        + ScaledTranslation(0, -0.55, inches)
    )
    return blended_transform_factory(ax.transAxes, from_corner)
