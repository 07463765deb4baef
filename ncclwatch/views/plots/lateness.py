"""The lateness heat map."""

import warnings
from collections.abc import Iterable

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap

from ncclwatch.model.groups import Group
from ncclwatch.views.cast import Cast, Row, select
from ncclwatch.views.lateness import lateness_of
from ncclwatch.views.palette import CULPRIT, FAINT, UNFINISHED, WAITED
from ncclwatch.views.plots import canvas

INCHES_PER_ROW, LEVELS, ABSENCE_SHARE = 0.36, 4, 0.12
# Below this, lateness is only the scheduler's noise, and must not look dark.
LEAST_SCALE_SECONDS = 0.02
SHADES = LinearSegmentedColormap.from_list("lateness", ["#F2F6FA", WAITED, UNFINISHED, "#00223A"])


def lateness(
    cast: Cast,
    ax: Axes | None = None,
    *,
    ranks: Iterable[int] | int | None = None,
    group: Group | str | None = None,
) -> Axes:
    """How long after a call's first member each rank arrived. A folded row shows its mean."""
    found = lateness_of(cast, None if group is None else set(cast.groups_named(group)))
    chosen = [
        n for n in select(cast.job, ranks) if found and (n in found.ranks or n in cast.culprits)
    ]
    if found is None or not chosen:
        why = "The evidence has no times of calls that several ranks made."
        return canvas.say_instead(canvas.axes_for(ax, 0.5), cast.verdict, why)
    nothing = np.zeros_like(next(iter(found.ranks.values())))
    table = np.array([found.ranks.get(number, nothing) for number in chosen])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # the mean of no call
        means = np.nan_to_num(np.divide(*table.sum(axis=2).T))
        worst = max(means.max(), LEAST_SCALE_SECONDS)
        levels = dict(zip(chosen, np.round(LEVELS * means / worst), strict=True))
        rows = cast.fold(chosen, lambda rank: (levels[rank], cast.wait_kind(rank)), levels.get)
        sums = np.array([table[np.searchsorted(chosen, row.ranks)].sum(axis=0) for row in rows])
        shown, row_means = sums[:, 0] / sums[:, 1], np.divide(*sums.sum(axis=2).T)
        # One long pause, such as the start of the job, must not wash out all the rest.
        usual = np.nan_to_num(np.nanquantile(shown, 0.9, axis=1))
    # In a job that was not slow, whoever is a little late is no suspect, and stays pale.
    top = max(usual.max(), LEAST_SCALE_SECONDS) * (1 if cast.verdict.kind == "slow" else 3)
    unit, per_second = ("ms", 1000) if top < 2 else ("s", 1)

    ax = canvas.axes_for(ax, INCHES_PER_ROW * len(rows))
    canvas.set_title(ax, cast.verdict)
    extent = (-found.span, 0, len(rows) - 0.5, -0.5)
    image = ax.imshow(
        shown * per_second,
        SHADES,
        vmin=0,
        vmax=top * per_second,
        extent=extent,
        aspect="auto",
        interpolation="nearest",
    )
    ax.hlines(np.arange(len(rows)) + 0.5, -found.span, 0, color="white", linewidth=2)
    canvas.set_rows(ax, rows)
    ax.set_xlabel("seconds before the last call", size=canvas.SMALL, color=FAINT)
    for y, (row, mean) in enumerate(zip(rows, row_means, strict=True)):
        average = f"{mean * per_second:,.1f} {unit} on average" if mean >= 0 else ""
        if is_absent := _is_absent(cast, row):
            ax.barh(y, ABSENCE_SHARE * found.span, 0.94, color=CULPRIT)
            ax.set_xlim(-found.span, ABSENCE_SHARE * found.span)
        remark = ("then " * bool(average) + "never arrived") * is_absent
        canvas.write_beside(ax, y, row, [average, remark])
    ax.set_xticks([tick for tick in ax.get_xticks() if -found.span <= tick <= 0])
    key = ax.inset_axes((0, 0, 0.35, 0.09), transform=canvas.strip_below(ax))
    extend = "max" if np.nanmax(shown, initial=0) > top else "neither"
    bar = ax.figure.colorbar(image, key, orientation="horizontal", extend=extend)
    key.tick_params(labelsize=canvas.SMALL)
    bar.set_label(f"{unit} after the first member to arrive", size=canvas.SMALL)
    return ax


def _is_absent(cast: Cast, row: Row) -> bool:
    waits = (wait for wait in cast.situation.waiting if wait.began_at is not None)
    return row.is_culprit and any(row.ranks[0] in wait.holders for wait in waits)
