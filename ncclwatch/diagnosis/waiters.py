"""Describe the ranks that wait in a call, and the ranks that are absent."""

from collections import defaultdict
from collections.abc import Collection, Iterable

from ncclwatch.diagnosis.standing import Standing
from ncclwatch.diagnosis.wait import Wait
from ncclwatch.model.calls import Call, SetupCall, describe_call
from ncclwatch.model.frames import own_frames
from ncclwatch.model.groups import WORLD_LABEL
from ncclwatch.model.process import MAIN_THREAD
from ncclwatch.model.verdict import Finding, Part
from ncclwatch.model.wording import agree, duration, ranks_named, sentence

LONGEST_CHAIN_SHOWN = 6


def waiter_findings(waits: Iterable[Wait], culprits: Collection[int] = ()) -> list[Finding]:
    """One finding for each place that ranks wait at; those next to a culprit come first."""
    blamed = frozenset(culprits)
    is_direct: dict[frozenset[int], bool] = {}
    place_of: dict[object, tuple[str, object]] = {}
    oldest: dict[int, Wait] = {}
    for wait in sorted(waits, key=lambda wait: -wait.seconds):
        if wait.rank not in blamed:
            oldest.setdefault(wait.rank, wait)
    alike: dict[tuple[bool, str, object], list[Wait]] = defaultdict(list)
    for wait in oldest.values():
        if wait.holders not in is_direct:
            is_direct[wait.holders] = not blamed.isdisjoint(wait.holders)
        if wait.site not in place_of:
            call = wait.call
            name = call.op if isinstance(call, Call) else call.function
            place_of[wait.site] = name, own_frames(call.stack)[-1:]
        alike[(is_direct[wait.holders], *place_of[wait.site])].append(wait)
    places = sorted(alike.items(), key=lambda place: not place[0][0])
    findings = [waiter_finding(group, "waiter", not direct) for (direct, _, _), group in places]
    return findings + _chain_findings(list(oldest.values()), blamed)


def _chain_findings(waits: list[Wait], culprits: frozenset[int]) -> list[Finding]:
    """The waiters by their distance from the culprits, where some wait only through others."""
    waiters: dict[frozenset[int], list[int]] = defaultdict(list)
    for wait in waits:
        waiters[wait.holders].append(wait.rank)
    holding: dict[int, list[frozenset[int]]] = defaultdict(list)
    for holders in waiters:
        for holder in holders:
            holding[holder].append(holders)
    links = [sorted(culprits)]
    while link := [r for rank in links[-1] for h in holding[rank] for r in waiters.pop(h, ())]:
        links.append(link)
    if len(links) < 3:
        return []
    shown = [ranks_named(link) for link in reversed(links)]
    if len(shown) > LONGEST_CHAIN_SHOWN:
        shown[1 : 2 - LONGEST_CHAIN_SHOWN] = ["..."]
    ranks = sorted(rank for link in links for rank in link)
    return [Finding("chain", f"Who waits for whom: {' -> '.join(shown)}", ranks)]


def waiter_finding(waits: list[Wait], part: Part, name_holders: bool = False) -> Finding:
    longest, ranks = waits[0], sorted(wait.rank for wait in waits)
    call = longest.call
    ongoing = longest.as_stall().ongoing
    verb = f"{agree(ranks, 'has', 'have')} waited" if ongoing else "waited"
    if longest.waiter.rank.has_durations:
        verb += f" {duration(longest.seconds)}"
    elif ongoing:
        verb = agree(ranks, "waits", "wait")
    where = describe_call(call)
    if isinstance(call, Call) and len({(wait.lane, wait.seq) for wait in waits}) > 1:
        where += " or one like it"
    holders = set().union(*{wait.holders for wait in waits}) - set(ranks)
    is_named = isinstance(call, Call) and call.tag is not None and holders == {call.peer}
    behind = f", for {ranks_named(holders)}" if holders and name_holders and not is_named else ""
    text = f"{ranks_named(ranks)} {verb} in {where}{behind}"
    text += f", on thread {longest.thread}" if longest.thread != MAIN_THREAD else ""
    labels = longest.waiter.rank.labels_at(call.issued_at)
    return Finding(part, sentence(text), ranks, call.stack, labels, call)


def call_finding(part: Part, lead: str, ranks: list[int], standing: Standing, row: int) -> Finding:
    call = standing.rank.call(row)
    labels = standing.rank.labels_at(call.issued_at)
    text = f"{lead} {describe_call(call, in_full=True)}"
    return Finding(part, text, ranks, call.stack, labels, call)


def absence(standing: Standing, wait: Wait, ranks: list[int], over: bool) -> str:
    has_not = "never" if over else f"{agree(ranks, 'has', 'have')} not"
    call, lane = wait.call, standing.lanes.get(wait.lane) if wait.lane else None
    if isinstance(call, SetupCall):
        inside = standing.open_setup is not None
        return f"{has_not} {'finished' if inside else 'called'} {call.function}"
    if not call.seq and call.tag is None:
        return f"{has_not} joined the others"
    where = f" of {call.group.label}" if call.group and call.group.label != WORLD_LABEL else ""
    if lane is not None and wait.seq in lane.open_seqs:
        return f"entered #{call.seq}{where} and {has_not} finished it"
    if call.op in ("send", "recv"):
        return f"{has_not} called the matching {'recv' if call.op == 'send' else 'send'}"
    if lane is None or not len(lane.rows) or lane.shift or len(ranks) > 1:
        return f"{has_not} called {call.op} #{call.seq}{where * (len(ranks) == 1)}"
    done = "finished" if lane.has_finished(lane.issued) else "issued"
    return f"{done} #{lane.issued}{where} and {has_not} called #{lane.issued + 1}"
