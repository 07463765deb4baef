"""From the paths that a user gives to one `Job`."""

import os
from collections.abc import Sequence
from pathlib import Path

from ncclwatch.model.collector import no_garbage_collection
from ncclwatch.model.errors import DamagedTraceError, EvidenceError, NotATraceError
from ncclwatch.model.job import Job
from ncclwatch.model.options import read_options
from ncclwatch.model.wording import counted, ranks_named
from ncclwatch.sources.dumps import job as from_dumps
from ncclwatch.sources.dumps.entries import Dump
from ncclwatch.sources.dumps.reading import read_dumps
from ncclwatch.sources.inputs import STANDARD_INPUT, as_text, opened, sort_inputs
from ncclwatch.sources.logs import job as from_logs
from ncclwatch.sources.logs.facts import Attempt
from ncclwatch.sources.logs.reader import read_log
from ncclwatch.sources.merging import merged
from ncclwatch.sources.meter import Meter, Show
from ncclwatch.sources.traces import jobs_of_runs


def load_job(paths: Sequence[str | os.PathLike[str]], show: Show = lambda *_: None) -> Job:
    options, _ = read_options()
    inputs, problems = sort_inputs(paths or [options.dir], options.spool_dir), list[str]()
    notices, traces = inputs.notices, [file for run in inputs.runs for file in run.files]
    meter = Meter([*traces, *inputs.dumps, *inputs.logs], show)
    # It would walk millions of new objects again and again, and find no cycle among them.
    with no_garbage_collection():
        found = [
            *jobs_of_runs(inputs.runs, problems, meter),
            _of_dumps(inputs.dumps, problems, meter),
        ]
    found.append(_of_logs(inputs.logs, problems, notices, meter))
    if not (jobs := [job for job in found if job is not None]):
        raise EvidenceError(problems[0])
    job = merged(jobs)
    if problems:
        more = f", and {counted(len(problems) - 1, 'more file')}" if len(problems) > 1 else ""
        notices.append(f"Left out: {problems[0]}{more}.")
    job.path = inputs.runs[0].path if len(inputs.runs) == len(jobs) == 1 else None
    for live in filter(None, (run.live_verdict() for run in inputs.runs[:1] if job.missing_ranks)):
        headline = " ".join(live.partition("\n\n")[0].removeprefix("ncclwatch:").split())
        notices.insert(0, f"The live verdict for all nodes was: {headline}")
    job.notices += notices
    return job


def _of_dumps(paths: list[Path], problems: list[str], meter: Meter) -> Job | None:
    dumps: dict[int, Dump] = {}
    files: dict[int, Path] = {}
    for path, found in zip(paths, read_dumps(paths), strict=True):
        meter.add(meter.sizes.get(path, 0))
        if isinstance(found, (DamagedTraceError, NotATraceError)):
            problems.append(f"{path} {found}")
            continue
        if isinstance(found, EvidenceError):
            raise EvidenceError(f"{path} {found}")
        rank, dump = found
        # The same dump may stand both as a pickle and as JSON, which has no stacks.
        if rank in dumps and dumps[rank].times != dump.times:
            raise EvidenceError(f"{files[rank]} and {path} are different dumps of rank {rank}")
        if rank not in dumps or any(dump.stacks):
            dumps[rank], files[rank] = dump, path
    if not any(len(dump.entries) or dump.statuses for dump in dumps.values()):
        problems += [f"{path} holds no call; set TORCH_FR_BUFFER_SIZE" for path in files.values()]
        return None
    job = from_dumps.job_of(dumps)
    if job.missing_ranks:
        job.notices.append(f"There is no dump of {ranks_named(job.missing_ranks)}.")
    return job


def _of_logs(
    paths: list[Path], problems: list[str], notices: list[str], meter: Meter
) -> Job | None:
    whole, unusable = Attempt(), []
    for path in paths:
        name = "stdin" if path == STANDARD_INPUT else str(path)
        try:
            with opened(path, meter.add) as file:
                attempt = read_log(as_text(file), name, len(paths) == 1, notices)
        except DamagedTraceError as error:
            problems.append(f"{name} {error}")
            continue
        except OSError as error:
            problems.append(f"{name} cannot be read: {error.strerror}")
            continue
        if other := whole.contradiction_with(attempt):
            raise EvidenceError(
                f"{other.file} and {name} are from different runs; give one of them"
            )
        whole.absorb(attempt)
        unusable.append(
            f"{name} is not an ncclwatch trace or a Flight Recorder dump, and has no line that"
            " a distributed job or its errors would print"
        )
    if not whole.is_recognized:
        problems += unusable
        return None
    return from_logs.job_of(whole)
