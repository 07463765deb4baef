"""The verdict that `ncclwatch.analyze()` returns, which can show itself."""

import html

from ncclwatch.model.verdict import Verdict
from ncclwatch.views.json_report import render_json
from ncclwatch.views.terminal import render


class Report(Verdict):
    def __repr__(self) -> str:
        return render(self)

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(render(self))}</pre>"

    def to_json(self) -> str:
        return render_json(self)
