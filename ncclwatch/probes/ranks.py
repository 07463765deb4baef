"""Find the ranks that run on this node, and tell their jobs apart."""

import os
import re
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from ncclwatch.model.errors import EvidenceError

RANK_VARIABLES = {
    "RANK": "WORLD_SIZE",
    "OMPI_COMM_WORLD_RANK": "OMPI_COMM_WORLD_SIZE",
    "PMI_RANK": "PMI_SIZE",
    "SLURM_PROCID": "SLURM_NTASKS",
}
NODE_VARIABLES = {
    "NODE_RANK": "NNODES",
    "GROUP_RANK": "GROUP_WORLD_SIZE",
    "SLURM_NODEID": "SLURM_STEP_NUM_NODES",
}
LOOPBACK = re.compile(r"localhost|127\.[\d.]+|::1")
JOB_VARIABLES = ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT")
JOB_VARIABLES_WITHOUT_A_STORE = ("SLURM_JOB_ID", "SLURM_STEP_ID", "PMIX_NAMESPACE")
BACKEND_THREAD = re.compile(r"gloo|nccl", re.IGNORECASE)


class RankProcess(NamedTuple):
    pid: int
    rank: int
    world_size: int
    is_guessed: bool  # its rank comes from the order in which the processes started
    started_at: float


class Found(NamedTuple):
    process: psutil.Process
    environment: dict[str, str]
    has_backend: bool
    parent: int


def running_jobs() -> dict[str, list[RankProcess]]:
    """By a name that is the same on every node of a job."""
    found = {one.process.pid: one for p in psutil.process_iter() if (one := _examine(p))}
    ancestors = {pid: _ancestors(one.process) & found.keys() for pid, one in found.items()}
    launchers = {
        a for pid, above in ancestors.items() for a in above if _outranks(found[pid], found[a])
    }
    for one in list(found.values()):
        # Lightning's rank 0 starts the others, and sets the job's variables only after its start.
        if one.has_backend and one.parent in found and found[one.parent].has_backend:
            environment = {n: v for n, v in one.environment.items() if n in JOB_VARIABLES}
            first = found[one.parent]
            found[one.parent] = first._replace(environment=environment)
            found[one.process.pid] = one._replace(parent=first.parent)
    jobs: dict[str, list[Found]] = defaultdict(list)
    for pid, one in found.items():
        is_worker = bool(ancestors[pid] - launchers) and not one.has_backend
        if pid not in launchers and not is_worker:
            jobs[_job_name(one)].append(one)
    # A rank that is yet to join has no backend, and is known by its siblings.
    distributed = {
        name: job
        for name, job in jobs.items()
        if any(o.has_backend or _place(o.environment, RANK_VARIABLES) for o in job)
    }
    return {name: _numbered(processes) for name, processes in distributed.items()}


def job_of_pids(pids: list[int]) -> tuple[str, list[RankProcess]]:
    """One pid stands for its whole job, or for the job that it launched."""
    try:
        given = [psutil.Process(pid) for pid in dict.fromkeys(pids)]
        if len(given) == 1:
            family = {pids[0], *(child.pid for child in given[0].children(recursive=True))}
            jobs = [j for j in running_jobs().items() if family & {rank.pid for rank in j[1]}]
            if len(jobs) == 1:
                return jobs[0]
        found = [Found(process, process.environ(), True, process.ppid()) for process in given]
    except psutil.AccessDenied as error:
        raise EvidenceError(f"process {error.pid} is another user's") from None
    except (psutil.Error, ValueError, OverflowError) as error:
        raise EvidenceError(f"there is no process {getattr(error, 'pid', min(pids))}") from None
    return _job_name(found[0]), _numbered(found)


def _examine(process: psutil.Process) -> Found | None:
    with suppress(psutil.Error, OSError):
        if process.pid != os.getpid() and os.getuid() in (0, process.uids().real):
            folder = Path(f"/proc/{process.pid}")
            if b"/libtorch" in (folder / "maps").read_bytes():
                names = (path.read_text(errors="replace") for path in folder.glob("task/*/comm"))
                return Found(
                    process,
                    process.environ(),
                    any(map(BACKEND_THREAD.search, names)),
                    process.ppid(),
                )
    return None


def _ancestors(process: psutil.Process) -> set[int]:
    with suppress(psutil.Error):
        return {parent.pid for parent in process.parents()}
    return set()


def _place(environment: dict[str, str], variables: dict[str, str]) -> tuple[int, int] | None:
    """A number, and out of how many, or 0 if that is not told."""
    for name, size_name in variables.items():
        if (number := environment.get(name, "")).isdecimal():
            size = environment.get(size_name, "")
            return int(number), int(size) if size.isdecimal() else 0
    return None


def _outranks(child: Found, parent: Found) -> bool:
    """A data loader worker inherits its rank's variables, and has no backend of its own."""
    differs = child.environment.get("RANK") != parent.environment.get("RANK")
    return not parent.has_backend and (child.has_backend or differs)


def _is_on_one_node(environment: dict[str, str]) -> bool:
    return LOOPBACK.fullmatch(environment.get("MASTER_ADDR", "")) is not None


def _job_name(one: Found) -> str:
    environment = one.environment
    names = JOB_VARIABLES if "MASTER_PORT" in environment else JOB_VARIABLES_WITHOUT_A_STORE
    if told := [environment[name] for name in names if name in environment]:
        # Jobs on different nodes may all use the default address and port.
        return "/".join([*told, os.uname().nodename] if _is_on_one_node(environment) else told)
    return f"{os.uname().nodename}/{one.parent}"


def _numbered(found: list[Found]) -> list[RankProcess]:
    places = [_place(one.environment, RANK_VARIABLES) for one in found]
    ranks = [place[0] for place in places if place]
    if is_guessed := len(set(ranks)) < len(found):
        # Ranks that set their variables themselves, as under `spawn`, were started in order.
        found = sorted(found, key=lambda one: (one.process.create_time(), one.process.pid))
        told = found[-1].environment  # Lightning's first process has not set them yet
        node, nodes = _place({} if _is_on_one_node(told) else told, NODE_VARIABLES) or (0, 1)
        ranks = list(range(node * len(found), (node + 1) * len(found)))
        size = nodes * len(found)
    else:
        size = max(place[1] for place in places if place)
    size = max(size, max(ranks) + 1)
    return sorted(
        RankProcess(one.process.pid, rank, size, is_guessed, one.process.create_time())
        for one, rank in zip(found, ranks, strict=True)
    )
