"""Lightning, forked twice from one real kernel. The second fit hangs."""

import os

from nbclient import NotebookClient
from nbformat.v4 import new_code_cell, new_notebook

cells = [
    f"import sys; sys.path.append({os.path.dirname(__file__)!r}); from fit import fit",
    "import ncclwatch; ncclwatch.enable()",
    "fit('ddp_notebook', hangs=False)",
    "fit('ddp_notebook')",
]


class Echoing(NotebookClient):
    def output(self, outputs, message, *args):
        print(message["content"].get("text", ""), end="", flush=True)
        return super().output(outputs, message, *args)


Echoing(new_notebook(cells=list(map(new_code_cell, cells)))).execute()
