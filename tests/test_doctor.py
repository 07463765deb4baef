"""`ncclwatch doctor`, with a stand-in for nvidia-smi."""

import os
import socket

import pytest

from ncclwatch.cli.main import main
from ncclwatch.probes import checks
from tests.harness import free_port


@pytest.fixture
def gpus(tmp_path, monkeypatch):
    def with_modes(*modes, exit_code=0):
        rows = "".join(f"{n}, GPU-{n}abc, {mode}\n" for n, mode in enumerate(modes))
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\nprintf '{rows}'\nexit {exit_code}\n")
        (tmp_path / "nvidia-smi").chmod(0o755)
        return checks.visible_gpus()

    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return with_modes


def test_it_is_useful_without_a_gpu(capsys, monkeypatch):
    monkeypatch.setattr(checks, "visible_gpus", lambda: checks.Result("skip", "GPUs", "none"))
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["doctor", "--master-port", str(taken.getsockname()[1])]) == 1
    report = " ".join(capsys.readouterr().out.split())
    assert "FAIL port" in report
    assert "set another MASTER_PORT" in report
    assert "ok all-reduce 2 ranks on gloo" in report
    assert checks.check_port(free_port()).status == "ok"


@pytest.mark.parametrize(
    ("visible", "count"), [("0,2", 2), ("", 0), ("1,7,2", 1), ("GPU-1a", 1), ("-1", 0), ("0,0", 1)]
)
def test_only_visible_gpus_count(gpus, monkeypatch, visible, count):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    seen = gpus("Default", "Default", "Default")
    assert checks.check_gpu_count(seen, count).status == "ok"
    assert "no more ranks" in checks.check_gpu_count(seen, count + 1).fix


@pytest.mark.parametrize(
    ("mode", "status"), [("Default", "ok"), ("Exclusive_Process", "warn"), ("Prohibited", "FAIL")]
)
def test_compute_mode(gpus, mode, status):
    result = checks.check_compute_mode(gpus("Default", mode))
    assert (result.status, "nvidia-smi -c" in result.fix) == (status, status != "ok")


def test_a_broken_driver(gpus):
    assert gpus(exit_code=9).status == "FAIL"


def test_the_toolkit_is_looked_for_under_cuda_home(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    assert "Install the CUDA toolkit" in checks.check_toolkit(has_gpus=True).fix
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/nvcc").touch(0o755)
    assert checks.check_toolkit(has_gpus=True).status == "ok"


def test_missing_shared_memory_and_py_spy(tmp_path):
    assert "--shm-size" in checks.check_shared_memory(tmp_path / "none").fix
    assert "pip install py-spy" in checks.check_py_spy(None).fix


def test_an_all_reduce_that_fails_says_why(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "no-such-link")
    result = checks.check_all_reduce(2, 0, tmp_path / "store")
    assert (result.status, "GLOO_SOCKET_IFNAME" in result.fix) == ("FAIL", True)
    assert "no-such-link" in result.found


@pytest.mark.parametrize(("code", "found"), [(0, "on gloo"), (1, "ValueError: at the end")])
def test_a_rank_that_prints_much_does_not_hang(tmp_path, monkeypatch, code, found):
    rank = tmp_path / "python"
    rank.write_text(f"#!/bin/sh\nseq 100000\necho ValueError: at the end\nexit {code}\n")
    rank.chmod(0o755)
    monkeypatch.setattr(checks.sys, "executable", str(rank))
    assert checks.check_all_reduce(2, 0, tmp_path / "store").found.endswith(found)


@pytest.mark.parametrize(
    ("script", "found"), [("sleep 1", "on gloo"), ('touch "$4"; exec sleep 600', "it hangs")]
)
def test_a_slow_import_is_no_hang(tmp_path, monkeypatch, script, found):
    rank = tmp_path / "python"
    rank.write_text(f"#!/bin/sh\n{script}\n")
    rank.chmod(0o755)
    monkeypatch.setattr(checks.sys, "executable", str(rank))
    monkeypatch.setattr(checks, "ALL_REDUCE_SECONDS", 0.1)
    assert checks.check_all_reduce(2, 0, tmp_path / "store").found.endswith(found)
