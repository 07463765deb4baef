"""From the paths that a user gives to one `Job`."""

import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

from ncclwatch.model.collector import no_garbage_collection
from ncclwatch.model.errors import EvidenceError
from ncclwatch.model.job import Job
from ncclwatch.model.wording import counted
from ncclwatch.sources.dumps.reading import job_of_dumps
from ncclwatch.sources.inputs import Inputs, sort_inputs
from ncclwatch.sources.log_files import NO_EVIDENCE, job_of_logs
from ncclwatch.sources.merging import are_one_run, merged
from ncclwatch.sources.meter import Meter, Show
from ncclwatch.sources.traces import jobs_of_runs


def load_job(paths: Sequence[str | os.PathLike[str]], show: Show = lambda *_: None) -> Job:
    inputs, problems = sort_inputs(paths), list[str]()
    meter = Meter(inputs.files, show)
    # It would walk millions of new objects again and again, and find no cycle among them.
    with no_garbage_collection():
        traced = list(jobs_of_runs(inputs.runs, problems, meter))
        dumped = job_of_dumps(inputs.dumps, problems, meter)
    logged = job_of_logs(inputs.logs, inputs.named, problems, meter)
    given = [*traced, *filter(None, (dumped, logged))]
    if not (jobs := [*given, *_nearby(inputs, traced, problems, meter)]):
        raise EvidenceError(problems[0] if problems else f"{inputs.logs[0]} {NO_EVIDENCE}")
    job, notices = merged(jobs), inputs.notices
    if problems:
        more = f", and {counted(len(problems) - 1, 'more file')}" if len(problems) > 1 else ""
        notices.append(f"Left out: {problems[0]}{more}.")
    job.path = inputs.runs[0].path if len(inputs.runs) == len(given) == 1 else None
    for live in filter(None, (run.live_verdict() for run in inputs.runs[:1] if job.missing_ranks)):
        headline = " ".join(live.partition("\n\n")[0].removeprefix("ncclwatch:").split())
        notices.insert(0, f"The live verdict for all nodes was: {headline}")
    job.notices += notices
    return job


def _nearby(inputs: Inputs, traced: list[Job], problems: list[str], meter: Meter) -> Iterator[Job]:
    """Nobody asked for these files, so they must not get in the way of the traces."""
    readers: list[tuple[list[Path], Callable[[list[str], Meter], Job | None]]] = [
        (inputs.nearby_dumps, partial(job_of_dumps, inputs.nearby_dumps)),
        (inputs.nearby_logs, partial(job_of_logs, inputs.nearby_logs, ())),
    ]
    folders = {folder for run in inputs.runs for folder in run.folders}
    for files, read in readers:
        try:
            job = read(problems, meter)
        except EvidenceError as error:
            problems.append(str(error))
            continue
        is_inside = all(file.parent.resolve() in folders for file in files)
        if job is not None and all(are_one_run(one, job, is_inside) for one in traced):
            yield job
        elif job is not None:
            problems += [f"{file} may be another run's; name it to analyze it" for file in files]
