"""The verdict and the job that `ncclwatch` returns, which can show themselves."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from ncclwatch.model.job import Job
from ncclwatch.model.verdict import Verdict
from ncclwatch.views.cast import select
from ncclwatch.views.json_report import render_json
from ncclwatch.views.table import calls_table
from ncclwatch.views.terminal import render


@dataclass(frozen=True, repr=False, kw_only=True)
class Report(Verdict):
    job: Job = field(compare=False)

    def __repr__(self) -> str:
        return render(self)

    def _repr_html_(self) -> str:
        from ncclwatch.views.html.pages import verdict_fragment

        return verdict_fragment(self)

    def to_json(self) -> str:
        return render_json(self)

    def to_html(self) -> str:
        """The whole report, as one page that needs no network."""
        from ncclwatch.views.html.pages import report_page

        return report_page(self.job, self)


class LoadedJob(Job):
    def _repr_html_(self) -> str:
        from ncclwatch.views.html.pages import job_fragment

        return job_fragment(self)

    def table(self, ranks: Iterable[int] | int | None = None) -> NDArray[np.void]:
        """A row for each call, in a table that `pandas.DataFrame` takes."""
        return calls_table([self.ranks[n] for n in select(self, ranks) if n in self.ranks])
