"""Each view of 4,096 ranks, from the verdict to the finished file or picture."""

import io
import time
from functools import partial

from rich.console import Console

import ncclwatch
from benchmarks.evidence import CULPRIT, write_traces
from ncclwatch.views.cast import Cast
from ncclwatch.views.live_table import live_screen
from ncclwatch.views.perfetto import PerfettoTrace

SIZE, CALLS = 4096, 2000


def measure(scratch):
    write_traces(folder := scratch / "views", SIZE, CALLS)
    verdict = ncclwatch.analyze(folder)
    assert verdict.culprits == [CULPRIT], verdict
    views = {
        f"`plots.{name}`": partial(_picture, name, verdict) for name in ncclwatch.plots.__all__
    }
    views["`--html`"] = verdict.to_html
    views["`--perfetto`"] = lambda: "".join(PerfettoTrace(verdict.job, verdict))
    views["`top`, one screen"] = partial(_screen, verdict)
    views["`Job.table()`"] = lambda: verdict.job.table().nbytes
    for name, view in views.items():
        began = time.perf_counter()
        made = view()
        seconds, size = time.perf_counter() - began, made if isinstance(made, int) else len(made)
        yield (
            f"{name}, {SIZE:,} ranks of {CALLS:,} calls",
            f"{seconds:.2f} s, {size / 1e6:.2f} MB",
            "",
        )


def _picture(name, verdict):
    getattr(ncclwatch.plots, name)(verdict).figure.savefig(file := io.BytesIO())
    return file.getvalue()


def _screen(verdict):
    Console(file=(file := io.StringIO())).print(
        live_screen(Cast(verdict.job, verdict), (120, 40), None, "")
    )
    return file.getvalue()
