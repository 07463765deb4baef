"""Whole jobs under torchrun, and the package as a user installs it."""

import os
import shutil
import subprocess
import sys

import ncclwatch
from tests.harness import PATIENCE_SECONDS, REPOSITORY, torchrun


def test_a_torchrun_restart_is_a_run_of_its_own(tmp_path):
    log = torchrun("tests.jobs.restarted", 2, "--max-restarts=1")
    newest = ncclwatch.analyze()
    assert newest.kind == "healthy", log
    (first,) = set((tmp_path / "traces").iterdir()) - {newest.path}
    assert ncclwatch.analyze(first).culprits == [1]
    assert log.count("ncclwatch: rank 1 is holding up 1 rank") == 1


def test_the_demo_runs_from_a_wheel_outside_the_checkout(tmp_path, monkeypatch):
    source, installed = tmp_path / "source", tmp_path / "site-packages"
    shutil.copytree(REPOSITORY / "ncclwatch", source / "ncclwatch")
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(REPOSITORY / name, source)
    offline = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation"]
    install = [sys.executable, "-m", "pip", "install", *offline, "--target", installed, source]
    subprocess.run(install, check=True)

    monkeypatch.delenv("NCCLWATCH_DIR")
    demo = subprocess.run(
        [installed / "bin/ncclwatch", "demo"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(installed)},
        capture_output=True,
        text=True,
        timeout=3 * PATIENCE_SECONDS,
    )
    assert demo.returncode == 0, demo.stderr
    live, afterwards = demo.stdout.split("$ ncclwatch analyze")
    assert str(installed) in live
    assert "rank 0 is holding up 6 ranks (straggler). Timeout in" in live
    assert "rank 0 held up 6 ranks (straggler)" in afterwards
    for report in (live, afterwards):
        assert "broadcast #4 (default_pg, root 0, 112 x int64)" in report
        assert " generate" in report
    assert len(list(tmp_path.glob("ncclwatch-traces/*/*.trace"))) == 7
