"""What torch, NCCL and Gloo print."""

import math
import re
from re import Match

from ncclwatch.model.frames import frame_at
from ncclwatch.model.known_errors import recognize
from ncclwatch.sources.logs.facts import (
    CHECKED_GROUP,
    LONGEST_ERROR,
    MOST_OF_A_SPEAKER,
    MOST_SPEAKERS,
    STUCK_WATCHDOG,
    WORLD,
    Counters,
    Error,
    GroupName,
    Work,
)
from ncclwatch.sources.logs.formats import message, rank_list
from ncclwatch.sources.logs.journal import Journal
from ncclwatch.sources.logs.lines import Line
from ncclwatch.sources.logs.prefixes import Speaker

GROUP = (
    r"\[(?:PG (?:ID # PG )?(?:GUID )?(?P<name>[0-9a-f]{1,40}) (?:\((?P<desc>[^)]{0,80})\))? )?"
    r"Rank (?P<rank>#)\]"
)
WORK = (
    r"WorkNCCL\((?:SeqNum=(?P<seq>#), )?OpType=(?P<op>\w{1,60}), "
    r"(?:NumelIn=(?P<in>#), NumelOut=(?P<out>#), )?(?:TensorShape=[^T]{0,200})?"
    r"(?:Timeout\(ms\)=(?P<timeout>#)\))?"
)
FINGERPRINT = re.compile(
    r"Rank\s*(\d{1,7})\s*is\s*running\s*(?:inconsistent\s*)?collective:\s*CollectiveFingerPrint\("
    r"(?:SequenceNumber=(\d{1,18}),?\s*)?OpType=(\w+)"
    r"(?:,\s*TensorShape=\[([\d,\s]{0,200})\],\s*TensorDtypes=(\w+))?"
)
# torch prints a count that it never set as a huge unsigned number.
UNSET = 1 << 62


def _group(match: Match[str]) -> GroupName | None:
    return GroupName(match["name"], match["desc"]) if match["name"] else None


def _count(text: str | None) -> int:
    return int(text) if text and int(text) < UNSET else 0


@message(
    GROUP
    + r" (?:Watchdog caught collective operation timeout:|Work|Timed out:|Collective) "
    + WORK
    + r"(?: ran for (?P<ran>#) milli)?"
)
def timed_out(journal: Journal, line: Line, match: Match[str]) -> None:
    if re.match(r"\s*raised", line.text[match.end() :]):
        return  # the error that follows says more
    timeout, ran = (_count(match[name]) / 1000 or None for name in ("timeout", "ran"))
    seq = _count(match["seq"]) or None
    sizes = _count(match["in"]), _count(match["out"])
    quote = journal.quote(line, match.start())
    work = Work(quote, int(match["rank"]), _group(match), seq, match["op"], *sizes)
    work.timeout, work.seconds = timeout, ran or timeout
    journal.add_work(line.speaker, work)


@message(
    GROUP + r"(?:[^\[]{0,80}?work(?: sequence id)?: (?P<failed>#))?[^\[]{0,200}?"
    r"[Ll]ast enqueued (?:NCCL )?work: (?P<enqueued>-?#), "
    r"last completed (?:NCCL )?work: (?P<completed>-?#)"
)
def counters(journal: Journal, line: Line, match: Match[str]) -> None:
    group, kept = _group(match) or WORLD, journal.now.of(line.speaker).counters
    enqueued, completed = (max(_count(match[name]), 0) for name in ("enqueued", "completed"))
    failed = _count(match["failed"]) or None
    if len(kept) < MOST_OF_A_SPEAKER:
        quote = journal.quote(line, match.start())
        kept.append(Counters(quote, group, int(match["rank"]), failed, enqueued, completed))


@message(r"(?<!\w)\x23(?P<depth>#) (?P<function>[\w<>.]{1,200}) from (?P<file>\S{1,400}):(?P<at>#)")
def frame_of_failed_call(journal: Journal, line: Line, match: Match[str]) -> None:
    """These lines have no prefix, and follow their rank's own, innermost first."""
    works = (said.works[-1] for said in list(journal.now.said.values())[-64:] if said.works)
    work = max(works, key=lambda work: work.quote.line, default=None)
    if work and len(work.stack) == int(match["depth"]):
        work.stack = (frame_at(match["file"], match["function"], int(match["at"])), *work.stack)


@message(r"Detected mismatch between collectives")
def fingerprints(journal: Journal, line: Line, match: Match[str]) -> None:
    prints = list(FINGERPRINT.finditer(line.text, match.end(), match.end() + LONGEST_ERROR))[:2]
    # The numbers are the group's own, and are global only where the speaker's shows so.
    if prints and line.speaker.rank in (None, int(prints[0][1])):
        for rank, seq, op, shape, dtype in (found.groups() for found in prints):
            numel = min(math.prod(map(int, re.findall(r"\d+", shape or "0"))), UNSET)
            quote, number = journal.quote(line), int(seq or 0) or 1
            work = Work(quote, int(rank), CHECKED_GROUP, number, op, numel, numel, dtype)
            journal.add_work(Speaker(int(rank)), work)


@message(
    r"\[Rank 0\]: Ranks? (?P<ranks>[\d,\s]{1,9000}?)failed to pass monitoredBarrier in (?P<ms>#)"
)
def monitored_barrier(journal: Journal, line: Line, match: Match[str]) -> None:
    _names_absent(journal, line, match, 0, rank_list(match["ranks"]), _count(match["ms"]))


@message(
    r"\[(?P<rank>#)\] is setting up NCCL communicator and retrieving ncclUniqueId from \[0\]"
    r".{0,80}?by key '(?P<key>#)'.{0,80}?(?:[Tt]imeout|timed out)(?: after (?P<ms>#))?"
)
def unique_id(journal: Journal, line: Line, match: Match[str]) -> None:
    _names_absent(journal, line, match, int(match["rank"]), [0], _count(match["ms"]))


def _names_absent(
    journal: Journal, line: Line, match: Match[str], waiter: int, absent: list[int], ms: int
) -> None:
    """Both ranks count within their group, which is the world unless a prefix says otherwise."""
    quote = journal.quote(line, match.start(), exactly=True)
    speaker = Speaker(waiter) if line.speaker.rank is None else line.speaker
    journal.add_error(
        speaker, Error(quote, f"ProcessGroup timeout: {quote.text}", seconds=ms / 1000)
    )
    if speaker.rank == waiter:
        journal.now.named_absent |= dict.fromkeys(absent, quote)


@message(r"\[(?P<ranks>[\d,\s]{1,9000})\] finished collective \x23#, but didn't join")
def desync_report(journal: Journal, line: Line, match: Match[str]) -> None:
    journal.now.named_absent |= dict.fromkeys(rank_list(match["ranks"]), journal.quote(line))


@message(r"\[rank=(?P<rank>#)\]\[name=\w{1,60}\] Operation timed out after (?P<ms>#)")
def nccl2_timeout(journal: Journal, line: Line, match: Match[str]) -> None:
    work = Work(journal.quote(line), int(match["rank"]), None, None, "")
    work.timeout = work.seconds = _count(match["ms"]) / 1000
    journal.add_work(line.speaker, work)


@message(r"Rank (?P<rank>#) successfully reached monitoredBarrier")
def reached_barrier(journal: Journal, line: Line, match: Match[str]) -> None:
    speaker = Speaker(int(match["rank"])) if line.speaker.rank is None else line.speaker
    journal.add_error(speaker, Error(journal.quote(line), "ProcessGroup: lost the connection"))


@message(
    r"(?:watchdog thread terminated with exception:|what\(\):|following async exception:)"
    r" (?P<text>.{1,2000})|(?P<stuck>watchdog got stuck for|Heartbeat monitor timed out)"
)
def aborted(journal: Journal, line: Line, match: Match[str]) -> None:
    if match["stuck"]:
        journal.add_error(line.speaker, Error(journal.quote(line), STUCK_WATCHDOG))
        journal.now.is_fatal = True
    elif (
        not re.search(r"WorkNCCL|what\(\)|terminated\s*with", match["text"])
        and match["text"].strip()
    ):
        journal.add_error(line.speaker, Error(journal.quote(line), match["text"]), may_be_new=False)


@message(
    r"Failed to check the .should dump. flag|TCPStore check for dump key|Failed to recv, got 0"
)
def store_lost(journal: Journal, line: Line, match: Match[str]) -> None:
    """Also printed by ranks that outlive the store's host at the end of a good run."""
    journal.now.lost_store_at = journal.now.lost_store_at or journal.quote(line)
    journal.now.is_recognized = True


@message(r"NCCL WARN (?P<text>.{1,2000})")
def nccl_warning(journal: Journal, line: Line, match: Match[str]) -> None:
    """Most are harmless, and none ends a rank. One may explain an error that does."""
    journal.now.is_recognized = True
    if recognize(match["text"]) and len(journal.now.warnings) < MOST_OF_A_SPEAKER:
        journal.now.warnings.append(Error(journal.quote(line, match.start()), match[0]))


@message(
    r"rank (?P<rank>#) nranks (?P<size>#) cudaDev[^-]{0,200}(?P<init>- Init)?"
    r"|MEMBER: #/(?P<members>#)|store_based_barrier_key:1 with (?P<nodes>#) nodes"
    r"|\[Gloo\] Rank # is connected to (?P<peers>#) peer"
)
def joined(journal: Journal, line: Line, match: Match[str]) -> None:
    if match["init"] or not match["size"]:
        journal.started()
    size = int(match["size"] or match["members"] or match["nodes"] or int(match["peers"]) + 1)
    journal.now.world_size = max(journal.now.world_size, size)
    if match["rank"] and len(first := journal.now.first_ranks) < MOST_SPEAKERS:
        key = size, line.text.partition(":")[0][-80:]
        first[key] = min(first.get(key, size), int(match["rank"]))
    journal.now.is_recognized = True


@message(r"NCCL (?:INFO|version)|ProcessGroup(?:NCCL|Gloo)|\[c10d\]|torch[./]distributed")
def distributed(journal: Journal, line: Line, match: Match[str]) -> None:
    journal.now.is_recognized = True
