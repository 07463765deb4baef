"""Figures of a job. Each takes a verdict, a job or a path, and optional axes, which it returns."""

import os
from collections.abc import Callable
from functools import wraps
from typing import Concatenate, ParamSpec

from matplotlib.axes import Axes

import ncclwatch
from ncclwatch.model.job import Job
from ncclwatch.views.cast import Cast
from ncclwatch.views.plots.alignment import alignment as _alignment
from ncclwatch.views.plots.lateness import lateness as _lateness
from ncclwatch.views.plots.timeline import timeline as _timeline
from ncclwatch.views.plots.wait_graph import wait_graph as _wait_graph
from ncclwatch.views.report import Report

__all__ = ["alignment", "lateness", "timeline", "wait_graph"]

P = ParamSpec("P")
Evidence = Report | Job | str | os.PathLike[str]


def _of_any_evidence(
    draw: Callable[Concatenate[Cast, P], Axes],
) -> Callable[Concatenate[Evidence, P], Axes]:
    @wraps(draw)
    def plot(evidence: Evidence, /, *args: P.args, **kwargs: P.kwargs) -> Axes:
        verdict = evidence if isinstance(evidence, Report) else ncclwatch.analyze(evidence)
        return draw(Cast(verdict.job, verdict), *args, **kwargs)

    return plot


alignment = _of_any_evidence(_alignment)
lateness = _of_any_evidence(_lateness)
timeline = _of_any_evidence(_timeline)
wait_graph = _of_any_evidence(_wait_graph)
