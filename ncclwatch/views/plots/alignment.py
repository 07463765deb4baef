"""The alignment grid."""

from typing import Any

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.patches import Patch, Rectangle

from ncclwatch.model.groups import Group
from ncclwatch.views.alignment import COLUMNS, Cell, Content, Grid
from ncclwatch.views.cast import Cast
from ncclwatch.views.deeds import common_deed
from ncclwatch.views.palette import CULPRIT, DIFFERENT, FAINT, INK, UNFINISHED, WORKING
from ncclwatch.views.plots import canvas

INCHES_PER_ROW = 0.42
LOOKS: dict[str, dict[str, Any]] = {
    "finished": {"facecolor": WORKING},
    "issued": {"facecolor": "white", "edgecolor": UNFINISHED},
    "unfinished": {"facecolor": UNFINISHED},
    "unlike most": {"facecolor": DIFFERENT},
    "not called": {"facecolor": "white", "edgecolor": FAINT, "linestyle": ":"},
    "forgotten": {"facecolor": "white", "edgecolor": WORKING, "hatch": "//"},
    "culprit": {"facecolor": CULPRIT},
}


def alignment(
    cast: Cast,
    ax: Axes | None = None,
    *,
    group: Group | str | None = None,
    around: int | None = None,
) -> Axes:
    """A group's ranks by sequence number. By default, the group and the call where they part."""
    grid = Grid(cast, group, around)
    share = 0.55 + 0.45 * len(grid.columns) / COLUMNS
    ax = canvas.axes_for(ax, INCHES_PER_ROW * len(grid.rows), share)
    if grid.group is None or not grid.columns:
        return canvas.say_instead(ax, cast.verdict, "The evidence holds no numbered collective.")
    canvas.set_title(ax, cast.verdict)
    canvas.set_rows(ax, grid.rows)
    ax.set_xlim(grid.columns[0] - 0.5, grid.columns[-1] + 0.5)
    ax.set_xticks(grid.columns, [f"#{seq}" for seq in grid.columns])
    label = f"calls of {grid.group.label}"
    label += f"; the ranks part at #{grid.focus}" * (grid.is_cause and grid.focus in grid.columns)
    ax.set_xlabel(canvas.literal(label), size=canvas.SMALL, color=FAINT)
    ax.spines["bottom"].set_visible(False)
    if grid.focus in grid.columns and cast.verdict.kind != "slow":
        ax.get_xticklabels()[grid.columns.index(grid.focus or 0)].set(weight="bold", size=11)

    legend: dict[str, Artist] = {}
    usual = [grid.usual(column) for column in range(len(grid.columns))]
    shown = list(map(grid.cells_of, grid.rows))
    for y, row in enumerate(grid.rows):
        for column, cell in enumerate(shown[y]):
            seq, others = grid.columns[column], [cells[column].content for cells in shown]
            look = _look(cell, usual[column], row.is_culprit, seq, grid)
            ax.add_patch(Rectangle((seq - 0.47, y - 0.44), 0.94, 0.88, **LOOKS[look]))
            legend[look] = Patch(**LOOKS[look])
            color = "white" if look in ("unfinished", "culprit") else INK
            text = _text(cell, [content for content in others if content])
            ax.text(seq, y, text, ha="center", va="center", size=7, color=color)
        canvas.write_beside(ax, y, row, common_deed(cast, row).lines(canvas.LONGEST_REMARK))
    canvas.set_legend(ax, {name: legend[name] for name in LOOKS if name in legend})
    return ax


def _look(cell: Cell, usual: Content | None, is_culprit: bool, seq: int, grid: Grid) -> str:
    differs = cell.content is not None and cell.content != usual
    is_odd = differs or cell.state in ("not called", "unfinished")
    if is_culprit and is_odd and seq >= (grid.focus or 0):
        return "culprit"
    return "unlike most" if differs else cell.state


def _text(cell: Cell, column: list[Content]) -> str:
    """The op, and the first thing in which the column's calls differ, or else the line."""
    if cell.content is None:
        return "not called" if cell.state == "not called" else ""
    details = zip(cell.content[1:], list(zip(*column, strict=True))[1:], strict=True)
    same_op = len({content.op for content in column}) == 1
    detail = next(
        (own for own, told in details if same_op and len(set(told)) > 1), cell.content.line
    )
    return f"{cell.content.op.replace('monitored_', 'mon. ')}\n{detail}".strip()
