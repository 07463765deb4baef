"""No fault in the evidence."""

from ncclwatch.model.job import Job
from ncclwatch.model.verdict import Finding, Verdict
from ncclwatch.model.wording import counted, duration, ranks_named


def describe_healthy(job: Job) -> Verdict:
    ranks = job.ranks.values()
    calls = counted(sum(rank.calls_issued for rank in ranks), "call")
    ended = all(not rank.is_live or rank.recording_ended for rank in ranks)
    summary = f"no hang {'' if ended else 'so far '}in {calls} by {counted(len(ranks), 'rank')}"
    if all(rank.source == "log" for rank in ranks):
        advice = "A hang prints nothing until its timeout. If it hangs now, run `ncclwatch attach`."
        return Verdict("healthy", [], "medium", "the log shows no failure", advice=[advice])
    evidence = []
    if job.past_stalls:
        longest = max(job.past_stalls, key=lambda stall: stall.seconds)
        text = f"{counted(job.past_stall_count, 'stall')} resolved. "
        text += "The longest" if job.past_stall_count > 1 else "It"
        text += f" took {duration(longest.seconds)}"
        text += f", waiting for {ranks_named(longest.waited_for)}" if longest.waited_for else ""
        text += f" at {longest.place}" if longest.place else ""
        evidence.append(Finding("note", text))
    complete = not job.missing_ranks and not any(rank.damaged_records for rank in ranks)
    return Verdict("healthy", [], "high" if complete else "medium", summary, evidence)
