"""The launch or the rendezvous failed, with no rank of its own at fault."""

from ncclwatch.diagnosis.by_error import known_advice
from ncclwatch.diagnosis.failure_findings import echo_findings
from ncclwatch.diagnosis.failures import Failure
from ncclwatch.diagnosis.graph import WaitGraph
from ncclwatch.diagnosis.waiters import waiter_findings
from ncclwatch.model.calls import INIT, SetupCall
from ncclwatch.model.known_errors import KNOWN_ERRORS
from ncclwatch.model.verdict import Verdict
from ncclwatch.model.wording import ranks_named


def find_startup(graph: WaitGraph, failures: list[Failure]) -> Verdict | None:
    joining = [
        wait
        for wait in graph.unexplained
        if isinstance(wait.entry, SetupCall) and wait.entry.function == INIT
    ]
    failed = [failure for failure in failures[:1] if failure.call == INIT]
    # While ranks without a trace may yet come, they may as well be stragglers on another node.
    if not failed and not (joining and not graph.job.missing_ranks):
        return None
    advice = known_advice("startup", graph.job, failures) or [KNOWN_ERRORS["rendezvous"].remedy]
    if missing := graph.job.missing_ranks:
        advice.append(f"There is no sign that {ranks_named(missing)} started.")
    return Verdict(
        kind="startup",
        culprits=[],
        confidence="high" if failed else "medium",
        summary=f"the ranks {'could not' if failed else 'cannot'} meet in {INIT}",
        evidence=echo_findings(failures) + waiter_findings(joining),
        advice=advice,
        stall=graph.stall,
    )
