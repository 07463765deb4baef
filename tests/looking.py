"""What must hold for every view of any verdict."""

import json
from collections import defaultdict
from itertools import combinations, pairwise

from matplotlib import pyplot
from matplotlib.text import Text

from ncclwatch import plots
from ncclwatch.views.perfetto import PerfettoTrace

PLOTS = (plots.timeline, plots.alignment, plots.lateness, plots.wait_graph)


def drawn_texts(ax):
    """Each text that a reader sees, with its box."""
    drawn, draw = {}, Text.draw

    def note(text, renderer):
        if text.get_visible() and text.get_text().strip():
            drawn[text] = Text.get_window_extent(text, renderer)
        draw(text, renderer)

    ax.figure.canvas.draw()  # the layout settles
    Text.draw = note
    try:
        ax.figure.canvas.draw()
    finally:
        Text.draw = draw
    return [(text.get_text(), box) for text, box in drawn.items()]


def check_legible(ax):
    texts, page = drawn_texts(ax), ax.figure.bbox.padded(1)
    pyplot.close(ax.figure)
    clipped = [t for t, box in texts if not (page.contains(*box.min) and page.contains(*box.max))]
    pairs = combinations(((text, box.padded(-1)) for text, box in texts), 2)
    overlapping = [(one, other) for (one, a), (other, b) in pairs if a.overlaps(b)]
    assert (clipped, overlapping) == ([], [])
    return [text for text, _ in texts]


def perfetto_events(verdict):
    events = json.loads("".join(PerfettoTrace(verdict.job, verdict)))["traceEvents"]
    slices = defaultdict(list)
    for event in (event for event in events if event["ph"] == "X"):
        assert event["ts"] >= 0 < event["dur"]
        slices[event["pid"], event["tid"]].append((event["ts"], event["ts"] + event["dur"]))
    # Perfetto drops a slice that only partly overlaps another.
    assert all(a[1] <= b[0] for own in slices.values() for a, b in pairwise(sorted(own)))
    return events


def check_views(verdict, figures=True):
    titles = [e["args"]["name"] for e in perfetto_events(verdict) if e["name"] == "process_name"]
    blamed = [int(title.split()[2]) for title in titles if title.startswith("CULPRIT")]
    assert blamed == [rank for rank in verdict.culprits if rank in verdict.job.ranks]
    assert verdict.to_html().count('<tr class="culprit">') == len(verdict.culprits)
    for plot in PLOTS * figures:
        marked = [text for text in check_legible(plot(verdict)) if text.startswith("▶")]
        assert bool(marked) <= bool(verdict.culprits)
