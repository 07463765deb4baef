"""Check this machine before a launch. A failed check takes its fix from the known errors."""

import os
import re
import shutil
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Literal, NamedTuple

from ncclwatch.model.known_errors import KNOWN_ERRORS, recognize
from ncclwatch.model.wording import counted
from ncclwatch.sidecar.py_spy import NoStacksError, dump_threads

LEAST_SHARED_MEMORY = 1 << 30
TOOL_SECONDS, IMPORT_SECONDS, ALL_REDUCE_SECONDS = 10, 600, 60
MOST_RANKS_TRIED = 8
Status = Literal["ok", "warn", "FAIL", "skip"]
COMPUTE_MODES: dict[str, Status] = {"Prohibited": "FAIL", "Exclusive": "warn"}


class Result(NamedTuple):
    status: Status
    name: str
    found: str
    fix: str = ""


class Gpu(NamedTuple):
    number: str
    uuid: str
    compute_mode: str


def visible_gpus() -> list[Gpu] | Result:
    """From nvidia-smi, which takes no GPU for itself, even in exclusive mode."""
    query = ["nvidia-smi", "--query-gpu=index,uuid,compute_mode", "--format=csv,noheader"]
    try:
        done = subprocess.run(query, capture_output=True, text=True, timeout=TOOL_SECONDS)
    except FileNotFoundError:
        return Result("skip", "GPUs", "there is no nvidia-smi, so ranks can only use the CPU")
    except (subprocess.TimeoutExpired, OSError):
        return Result(
            "FAIL", "GPUs", "nvidia-smi does not answer", KNOWN_ERRORS["broken gpu"].remedy
        )
    if done.returncode:
        said = (done.stdout + done.stderr).strip().partition("\n")[0]
        return Result(
            "FAIL", "GPUs", f"nvidia-smi failed: {said}", "Reload or reinstall the driver."
        )
    gpus = [Gpu(*row) for line in done.stdout.splitlines() if len(row := line.split(", ")) == 3]
    if (wanted := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return gpus
    visible: list[Gpu] = []
    for name in map(str.strip, wanted.split(",")):
        named = [
            g for g in gpus if name == g.number or (name[:4] == "GPU-" and g.uuid.startswith(name))
        ]
        if name.startswith("MIG-"):
            named = [Gpu(name, name, "Default")]
        if not named or named[0] in visible:  # CUDA stops at the first entry that it cannot use
            break
        visible.append(named[0])
    return visible


def check_gpu_count(gpus: list[Gpu], ranks: int) -> Result:
    found = f"{len(gpus)} visible, for {counted(ranks, 'rank')}"
    if ranks <= len(gpus):
        return Result("ok", "GPUs", found)
    return Result("FAIL", "GPUs", found, KNOWN_ERRORS["device ordinal"].remedy)


def check_compute_mode(gpus: list[Gpu]) -> Result:
    for mode, status in COMPUTE_MODES.items():
        if named := [gpu.number for gpu in gpus if gpu.compute_mode.startswith(mode)]:
            found = f"{mode.lower()} on GPU {', '.join(named)}"
            fix = KNOWN_ERRORS["device busy"].remedy
            return Result(status, "compute mode", found, fix)
    return Result("ok" if gpus else "skip", "compute mode", "default" if gpus else "no GPU")


def check_toolkit(has_gpus: bool) -> Result:
    """The places that torch.utils.cpp_extension tries, in its order."""
    told, fix = (
        os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH"),
        KNOWN_ERRORS["cuda toolkit"].remedy,
    )
    nvcc = shutil.which(
        "nvcc", path=f"{told}/bin" if told else f"{os.environ.get('PATH', '')}:/usr/local/cuda/bin"
    )
    if nvcc:
        return Result("ok", "CUDA toolkit", nvcc)
    if told:
        return Result("FAIL", "CUDA toolkit", f"CUDA_HOME is {told}, which has no bin/nvcc", fix)
    found = "none; DeepSpeed and extensions that compile need one"
    return (
        Result("warn", "CUDA toolkit", found, fix)
        if has_gpus
        else Result("skip", "CUDA toolkit", "none, and no GPU")
    )


def check_shared_memory(folder: Path = Path("/dev/shm")) -> Result:
    free = shutil.disk_usage(folder).free if os.access(folder, os.W_OK) else 0
    found = f"{free / (1 << 20):,.0f} MiB free"
    if free >= LEAST_SHARED_MEMORY:
        return Result("ok", "/dev/shm", found)
    return Result("FAIL", "/dev/shm", found, KNOWN_ERRORS["shared memory"].remedy)


def check_port(port: int) -> Result:
    try:
        socket.create_server(("", port)).close()
    except OSError as error:
        return Result(
            "FAIL",
            "port",
            f"{port}: {os.strerror(error.errno or 0)}",
            "End the process that holds it, or set another MASTER_PORT.",
        )
    return Result("ok", "port", f"{port} is free")


def check_py_spy(py_spy: str | None) -> Result:
    """On a process that is not py-spy's own child, as a rank is not."""
    command = [sys.executable, "-S", "-c", "print(flush=True); input()"]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as target:
        assert target.stdout is not None
        target.stdout.readline()
        try:
            dump_threads(py_spy, target.pid, time.monotonic() + TOOL_SECONDS)
        except NoStacksError as error:
            found, _, fix = str(error).partition(": ")
            # Under Yama's default, the ranks of a job that calls enable() let their sidecar in.
            return Result(
                "warn" if "sudo env" in fix else "FAIL",
                "py-spy",
                found,
                fix or "Run it by hand to see why.",
            )
    return Result("ok", "py-spy", "may attach")


def check_all_reduce(ranks: int, gpus: int, store: Path) -> Result:
    size, backend = (min(ranks, gpus, MOST_RANKS_TRIED), "nccl") if gpus else (2, "gloo")
    command = [sys.executable, "-m", "ncclwatch.demo.all_reduce", backend, str(store), str(size)]
    processes = [
        subprocess.Popen(
            [*command, str(rank)],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        for rank in range(size)
    ]
    deadline = time.monotonic() + IMPORT_SECONDS
    # A rank whose pipe is full would stop, and NCCL_DEBUG=INFO soon fills one.
    with ThreadPoolExecutor(size) as readers:
        printed = readers.map(lambda process: process.communicate()[0], processes)
        try:
            while None in (codes := [p.poll() for p in processes]) and not any(codes):
                if store.exists():  # before that they import torch, which can take minutes
                    deadline = min(deadline, time.monotonic() + ALL_REDUCE_SECONDS)
                if time.monotonic() > deadline:
                    break
                time.sleep(0.02)
        finally:
            for process in processes:
                process.kill()
        outputs = list(printed)
    what = f"{counted(size, 'rank')} on {backend}"
    if codes == [0] * size:
        return Result("ok", "all-reduce", what)
    output = next((text for code, text in zip(codes, outputs, strict=True) if code), "")
    errors = re.findall(r"[\w.]+(?:Error|Exception): .*", output)
    known = recognize(output)
    fix = "Check NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME, and try NCCL_P2P_DISABLE=1."
    found = f"{what}: {errors[-1][:200] if errors else 'it died' if any(codes) else 'it hangs'}"
    return Result("FAIL", "all-reduce", found, known.remedy if known else fix)
