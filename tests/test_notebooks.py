"""The walk-throughs run, and what a notebook shows of a job and a verdict."""

import nbformat
import pandas as pd
import pytest
from nbclient import NotebookClient

import ncclwatch
from tests.harness import REPOSITORY

TELLS = {"broadcast-timeout": "Rank 0 held up 3 ranks", "slow-rank": "Rank 2 keeps the others"}


def shown(notebook, kind):
    outputs = (output for cell in notebook.cells for output in cell.get("outputs", ()))
    return [output.data[kind] for output in outputs if kind in output.get("data", ())]


@pytest.mark.parametrize("path", sorted(REPOSITORY.glob("notebooks/*")), ids=lambda path: path.stem)
def test_a_walk_through_shows_what_it_has_saved(path, tmp_path, monkeypatch):
    monkeypatch.delenv("MPLBACKEND")
    saved, fresh = nbformat.read(path, 4), nbformat.read(path, 4)
    NotebookClient(fresh, resources={"metadata": {"path": tmp_path}}).execute()
    assert len(shown(fresh, "image/png")) == len(shown(saved, "image/png")) >= 2
    assert [TELLS[path.stem] in "".join(shown(one, "text/html")) for one in (saved, fresh)] == [
        True
    ] * 2


def test_pandas_takes_the_table_as_it_is():
    job = ncclwatch.load(REPOSITORY / "tests/traces/format-1")
    calls = pd.DataFrame(job.table())
    assert calls.groupby("rank").size().tolist() == [3, 4, 4]
    last = calls.iloc[-1]
    assert last[["host", "group", "op", "seq", "dtype", "state"]].tolist() == [
        *("node0", "default_pg", "broadcast", 4, "int64", "FAILED")
    ]
    assert (last.site.split()[-1], round(last.seconds)) == ("share_completions", 20)
    assert set(job.table(ranks=[1])["rank"]) == {1}
    assert pd.DataFrame(job.ranks[1].records).seq.tolist() == [1, 2, 3, 4]
    assert "<td>node0</td><td>0-2</td><td>11</td>" in job._repr_html_()
