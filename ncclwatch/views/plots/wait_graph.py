"""The wait-for graph."""

import textwrap
from collections import Counter

from matplotlib.axes import Axes
from matplotlib.patches import FancyArrowPatch
from matplotlib.text import Text

from ncclwatch.views.cast import Cast
from ncclwatch.views.chain import Chain, Node
from ncclwatch.views.palette import CULPRIT, FAINT, INK, UNFINISHED, WORKING
from ncclwatch.views.plots import canvas

INCHES_PER_LEVEL, NODES_ACROSS, LINES_PER_LEVEL = 1.15, 4, 7
Places = dict[int, tuple[float, float]]  # x from 0 to 1, and y in levels from the top
# Where the boxes of a cycle stand, clockwise.
RINGS = {
    2: [(0.25, 0.0), (0.75, 0.0)],
    3: [(0.5, 0.0), (0.78, 1.1), (0.22, 1.1)],
    4: [(0.25, 0.0), (0.75, 0.0), (0.75, 1.1), (0.25, 1.1)],
    5: [(0.17, 0.0), (0.5, 0.0), (0.83, 0.0), (0.7, 1.1), (0.3, 1.1)],
    6: [(0.17, 0.0), (0.5, 0.0), (0.83, 0.0), (0.83, 1.1), (0.5, 1.1), (0.17, 1.1)],
}


def wait_graph(cast: Cast, ax: Axes | None = None) -> Axes:
    """Who waits for whom. The culprits are at the top, and ranks that wait alike share a box."""
    chain = Chain(cast)
    places = _places(chain)
    levels = max((y for _, y in places.values()), default=0) + 1
    ax = canvas.axes_for(ax, INCHES_PER_LEVEL * levels - 0.9)
    if not chain.nodes:
        return canvas.say_instead(ax, cast.verdict, "No rank waits for another.")
    canvas.set_title(ax, cast.verdict)
    ax.set(xlim=(0, 1), ylim=(levels - 0.5, -0.5), xticks=[], yticks=[])
    ax.spines[:].set_visible(False)
    across = max(Counter(round(y) for _, y in places.values()).values())
    points = ax.get_window_extent().height / ax.figure.dpi * 72
    size = min(max(points / levels / LINES_PER_LEVEL, 5), canvas.NORMAL)
    width = int(0.8 * canvas.characters_across(ax, size, bold=True) / max(across, 2.5))
    boxes = {
        index: _box(ax, chain.nodes[index], place, (width, size), (index, index) in chain.edges)
        for index, place in places.items()
    }
    for waiter, holder in chain.edges:
        if waiter != holder:
            _link(ax, boxes[waiter], boxes[holder], "-|>", _bend(chain, places, waiter, holder))
    for place, other in enumerate(chain.sides[1:]):
        _link(ax, boxes[chain.sides[0]], boxes[other], "-", -0.22 * bool(place))
    keys = ["an arrow points to the ranks that are waited for"] * bool(chain.edges)
    keys += ["a dashed line joins calls that do not fit"] * (len(chain.sides) > 1)
    key = "; ".join(keys) or "the evidence shows no rank that these wait for"
    ax.set_xlabel(key, size=canvas.SMALL, color=FAINT)
    return ax


def _bend(chain: Chain, places: Places, waiter: int, holder: int) -> float:
    """Around the arrow that comes back, or around the boxes in between."""
    (x, y), (to_x, to_y) = places[waiter], places[holder]
    if (holder, waiter) in chain.edges:
        return 0.12
    if (y == to_y or abs(y - to_y) > 1.9) and not chain.nodes[waiter].row.is_culprit:
        return 0.25 if (x + to_x) / 2 >= 0.5 else -0.25
    return 0.0


def _link(ax: Axes, one: Text, other: Text, style: str, bend: float) -> None:
    arrow = FancyArrowPatch(
        one.get_position(),
        other.get_position(),
        patchA=one.get_bbox_patch(),
        patchB=other.get_bbox_patch(),
        arrowstyle=style,
        linestyle="--" if style == "-" else "-",
        connectionstyle=f"arc3,rad={bend}",
        mutation_scale=18,
        color=canvas.ink(),
        linewidth=1.4,
        zorder=4,  # the boxes have their size only once they are drawn
    )
    ax.add_patch(arrow).set_in_layout(False)


def _places(chain: Chain) -> Places:
    ring = _ring(chain)
    places = dict(zip(ring, RINGS.get(len(ring), ()), strict=True))
    level = max((y + 1.3 for _, y in places.values()), default=0.0)
    for depth in sorted({node.depth for node in chain.nodes}):
        rest = [i for i, node in enumerate(chain.nodes) if node.depth == depth and i not in ring]
        # Under what they wait for, so that fewer arrows cross.
        rest.sort(key=lambda i: [places[h][0] for w, h in chain.edges if w == i and h in places])
        for first in range(0, len(rest), NODES_ACROSS):
            across = rest[first : first + NODES_ACROSS]
            places |= {index: ((n + 0.5) / len(across), level) for n, index in enumerate(across)}
            level += 1
    return places


def _ring(chain: Chain) -> list[int]:
    """The culprits that wait for other culprits, in the order of their cycle."""
    blamed = {index for index, node in enumerate(chain.nodes) if node.row.is_culprit}
    onward = {w: h for w, h in reversed(chain.edges) if w != h and {w, h} <= blamed}
    ring: list[int] = []
    for index in sorted(onward):
        while index in onward and index not in ring:
            ring.append(index)
            index = onward[index]
    return ring if len(ring) > 1 else []


def _box(
    ax: Axes, node: Node, place: tuple[float, float], font: tuple[int, float], is_loop: bool
) -> Text:
    width, size = font
    lines = [
        *textwrap.wrap(("▶ " * node.row.is_culprit) + node.row.name, width),
        *textwrap.wrap(node.deed.what, width, max_lines=2, placeholder="…"),
        *filter(None, node.deed.lines(width)[1:]),
        *["↻ and for each other"] * is_loop,
    ]
    color = CULPRIT if node.row.is_culprit else UNFINISHED if node.waits else WORKING
    return ax.text(
        *place,
        "\n".join(canvas.literal(line, max(width + 4, 32)) for line in lines),
        ha="center",
        va="center",
        size=size,
        color=INK if color == WORKING else "white",
        weight="bold" if node.row.is_culprit else "normal",
        bbox={"boxstyle": "round,pad=0.5", "facecolor": color, "edgecolor": "none"},
    )
