"""The keywords of `enable()`, each with its `NCCLWATCH_*` variable."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ncclwatch.model.thresholds import DEFAULT_STALL_SECONDS

FEWEST_CALLS, MOST_CALLS = 64, 1 << 21
# `ncclwatch run` sets it, to know its own job's traces by their names.
LAUNCH_VARIABLE = "NCCLWATCH_LAUNCH"


def _folder(value: Any) -> Path:
    # Absolute now, because frameworks change directory later.
    return Path(os.path.abspath(os.path.expanduser(value)))


def _program(value: Any) -> str:
    return str(_folder(value) if os.sep in os.fspath(value) else value)


def _seconds(value: Any) -> float:
    if not 0 < float(value) < float("inf"):
        raise ValueError("it must be a positive number of seconds")
    return float(value)


def _call_count(value: Any) -> int:
    if not FEWEST_CALLS <= int(value) <= MOST_CALLS:
        raise ValueError(f"it must be between {FEWEST_CALLS} and {MOST_CALLS:,}")
    return int(value)


def _reaction(value: Any) -> str:
    if value not in ("report", "abort"):
        raise ValueError("it must be 'report' or 'abort'")
    return str(value)


def _receiver(value: Any) -> Any:
    if not (callable(value) or isinstance(value, str)):
        raise ValueError("it must be a shell command or a function")
    return value


PARSERS: dict[str, Callable[[Any], Any]] = {
    "dir": _folder,
    "stall_seconds": _seconds,
    "ring_calls": _call_count,
    "spool_dir": _folder,
    "py_spy": _program,
    "on_hang": _reaction,
    "on_verdict": _receiver,
}


@dataclass(frozen=True)
class Options:
    dir: Path = field(default_factory=lambda: _folder("ncclwatch-traces"))
    stall_seconds: float = DEFAULT_STALL_SECONDS
    ring_calls: int = 16384
    spool_dir: Path | None = None
    py_spy: str | None = None
    on_hang: str = "report"
    on_verdict: str | Callable[[Any], object] | None = field(default=None, compare=False)


def read_options(**keywords: Any) -> tuple[Options, list[str]]:
    """The options, and a complaint about each bad value, for which the default then stands."""
    values, complaints = {}, []
    for name, parse in PARSERS.items():
        source, value = name, keywords.get(name)
        if value is None:
            source = f"NCCLWATCH_{name.upper()}"
            value = os.environ.get(source) or None
        try:
            if value is not None:
                values[name] = parse(value)
        except (TypeError, ValueError) as error:
            complaints.append(f"ignoring {source}={value!r}: {error}")
    return Options(**values), complaints
