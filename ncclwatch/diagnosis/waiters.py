"""Describe the ranks that wait."""

from collections import defaultdict
from collections.abc import Collection, Iterable

from ncclwatch.diagnosis.wait import Wait
from ncclwatch.model.calls import Call, SetupCall
from ncclwatch.model.frames import own_frames
from ncclwatch.model.verdict import Finding
from ncclwatch.model.wording import agree, duration, ranks_named, sentence


def waiter_findings(waits: Iterable[Wait], culprits: Collection[int] = ()) -> list[Finding]:
    """One finding for each place that ranks wait at; those next to a culprit come first."""
    blamed = frozenset(culprits)
    is_direct: dict[frozenset[int], bool] = {}
    oldest: dict[int, Wait] = {}
    for wait in sorted(waits, key=lambda wait: -wait.seconds):
        if wait.rank not in blamed:
            oldest.setdefault(wait.rank, wait)
    alike: dict[tuple[bool, str, object], list[Wait]] = defaultdict(list)
    for wait in oldest.values():
        if wait.holders not in is_direct:
            is_direct[wait.holders] = not blamed.isdisjoint(wait.holders)
        call = wait.call
        name = call.op if isinstance(call, Call) else call.function
        alike[is_direct[wait.holders], name, own_frames(call.stack)[-1:]].append(wait)
    places = sorted(alike.items(), key=lambda place: not place[0][0])
    return [_finding(group, direct) for (direct, _, _), group in places]


def _finding(waits: list[Wait], direct: bool) -> Finding:
    longest, ranks = waits[0], sorted(wait.rank for wait in waits)
    call = longest.call
    ongoing = longest.waiter.rank.ending is None
    verb = f"{agree(ranks, 'has', 'have')} waited" if ongoing else "waited"
    where = describe_call(call)
    if isinstance(call, Call) and len({(wait.lane, wait.seq) for wait in waits}) > 1:
        where += " or one like it"
    holders = set().union(*{wait.holders for wait in waits}) - set(ranks)
    behind = f", for {ranks_named(holders)}" if holders and not direct else ""
    text = f"{ranks_named(ranks)} {verb} {duration(longest.seconds)} in {where}{behind}"
    return Finding("waiter", sentence(text), ranks, call.stack)


def describe_call(call: Call | SetupCall) -> str:
    if isinstance(call, SetupCall):
        members = f" ({ranks_named(call.members)})" if call.members else ""
        return call.function + members
    details = [call.group.label if call.group else "an unknown group"]
    if call.op in ("send", "recv"):
        peer = "any rank" if call.peer is None else f"rank {call.peer}"
        details.append(f"{'to' if call.op == 'send' else 'from'} {peer}")
    elif call.peer is not None:
        details.append(f"root {call.peer}")
    if call.tag:
        details.append(f"tag {call.tag}")
    if call.dtype:
        details.append(f"{call.numel_in or call.numel_out:,} x {call.dtype}")
    return f"{call.op} #{call.seq} ({', '.join(details)})"
