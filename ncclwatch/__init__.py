"""A hang debugger for distributed PyTorch.

Importing it loads nothing heavy: each function imports what it needs.
"""

from __future__ import annotations

import importlib
import os
from typing import TYPE_CHECKING, Any, Literal

from ncclwatch.model.errors import EvidenceError

if TYPE_CHECKING:
    from collections.abc import Callable
    from contextlib import AbstractContextManager
    from types import ModuleType

    from ncclwatch.model.job import Job
    from ncclwatch.views.report import LoadedJob, Report

__all__ = ["EvidenceError", "analyze", "disable", "enable", "label", "load", "ray_env"]


def enable(
    *,
    dir: str | os.PathLike[str] | None = None,
    stall_seconds: float | None = None,
    ring_calls: int | None = None,
    spool_dir: str | os.PathLike[str] | None = None,
    py_spy: str | os.PathLike[str] | None = None,
    on_hang: Literal["report", "abort"] | None = None,
    on_verdict: str | Callable[[Any], object] | None = None,
) -> None:
    """Record this process's collectives and watch for hangs. Call it in every rank.

    It works before or after `init_process_group`, does nothing while already enabled, and never
    raises. A keyword that is left out is read from `NCCLWATCH_<KEYWORD>`.

    Args:
        dir: The output folder. Default: `./ncclwatch-traces`.
        stall_seconds: Report a wait after this long, or after a quarter of its group's timeout
            if that is sooner. Default: 30.
        ring_calls: How many calls each rank remembers. Default: 16,384.
        spool_dir: Node-local storage for the live rings. Default: `/dev/shm`, or `/tmp`.
        py_spy: The py-spy executable. Default: the one installed with ncclwatch.
        on_hang: `"abort"` ends the ranks once a hang is proven, after saving the evidence.
            Default: `"report"`.
        on_verdict: A shell command, which gets each live verdict as JSON on its standard input,
            or a function, which is called with it in one rank of each node.
    """
    from ncclwatch.capture import switch

    switch.enable(
        dir=dir,
        stall_seconds=stall_seconds,
        ring_calls=ring_calls,
        spool_dir=spool_dir,
        py_spy=py_spy,
        on_hang=on_hang,
        on_verdict=on_verdict,
    )


def disable() -> None:
    """Stop recording and remove the hooks. What was recorded is kept."""
    from ncclwatch.capture import switch

    switch.disable()


def label(**labels: object) -> AbstractContextManager[None]:
    """Say where the job is, as in `label(step=12)`, for the verdict to repeat.

    A label stays until it is set again, or to None. Under `with`, it lasts for the block.
    """
    from ncclwatch.capture.labels import LabelScope

    return LabelScope(labels)


def ray_env(**runtime_env: Any) -> dict[str, Any]:
    """For `ray.init(runtime_env=...)`: it enables every worker, with this process's options.

    Args:
        runtime_env: Further fields of Ray's, such as `env_vars`.
    """
    from ncclwatch.model.options import read_options

    ours = {name: value for name, value in os.environ.items() if name.startswith("NCCLWATCH_")}
    ours["NCCLWATCH_DIR"] = str(read_options()[0].dir)  # workers run in a folder of Ray's
    if "worker_process_setup_hook" in runtime_env:
        raise ValueError("Ray takes one set-up hook; call ncclwatch.enable() in yours instead")
    hook = {"worker_process_setup_hook": "ncclwatch.enable"}
    return runtime_env | hook | {"env_vars": ours | runtime_env.get("env_vars", {})}


def load(*paths: str | os.PathLike[str]) -> LoadedJob:
    """Read the evidence of one run: traces, Flight Recorder dumps and logs, as files or folders.

    Raises:
        EvidenceError: The paths hold no usable evidence.
    """
    from ncclwatch.sources.loading import load_job
    from ncclwatch.views.progress import progress_bar
    from ncclwatch.views.report import LoadedJob

    with progress_bar() as advance:
        return LoadedJob(**vars(load_job(paths, advance)))


def analyze(*paths: str | os.PathLike[str] | Job) -> Report:
    """Diagnose a job, or what `load` would read. The result prints as the report."""
    from ncclwatch.diagnosis.engine import diagnose
    from ncclwatch.model.job import Job
    from ncclwatch.views.report import Report

    files = [path for path in paths if not isinstance(path, Job)]
    if len(files) < len(paths) > 1:
        raise TypeError("give one job, or paths")
    job = paths[0] if paths and isinstance(paths[0], Job) else load(*files)
    return Report(**vars(diagnose(job)), job=job)


def __getattr__(name: str) -> ModuleType:
    if name != "plots":
        raise AttributeError(f"module 'ncclwatch' has no attribute {name!r}")
    return importlib.import_module("ncclwatch.plots")
