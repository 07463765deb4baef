"""What launchers and schedulers print."""

import re
import signal
from re import Match

from ncclwatch.sources.logs.facts import MOST_SPEAKERS, Error, Exit
from ncclwatch.sources.logs.formats import message
from ncclwatch.sources.logs.journal import Journal
from ncclwatch.sources.logs.lines import Line
from ncclwatch.sources.logs.prefixes import Speaker

SIGNALS = {name: -int(number) for name, number in signal.Signals.__members__.items()}
SIGNALS |= {"Killed": -9, "Out Of Memory": -9, "Segmentation fault": -11, "Aborted": -6}
SIGNALS |= {"Bus error": -7, "Terminated": -15, "Illegal instruction": -4}
SIGNAL = "(?P<signal>" + "|".join(sorted(SIGNALS, key=len, reverse=True)) + ")"
CODES = {name.replace(" ", ""): code for name, code in SIGNALS.items()}


def _code(match: Match[str]) -> int:
    found = match.groupdict()
    return CODES["".join(found["signal"].split())] if found.get("signal") else int(found["code"])


def _local(rank: str) -> Speaker:
    return Speaker(None, ("tee", rank))


@message(r"worker group successfully finished")
def recovered(journal: Journal, line: Line, match: Match[str]) -> None:
    journal.started()
    journal.now.is_recognized = True


@message(r"Node failure on (?P<host>[\w.-]{1,80})")
def node_failure(journal: Journal, line: Line, match: Match[str]) -> None:
    journal.now.warnings[:] = [Error(journal.quote(line), f"Node failure: on {match['host']}")]
    journal.ended(journal.quote(line))


@message(r"Setting OMP_NUM_THREADS environment|WORLD INFO DICT|Starting elastic_operator")
def launch(journal: Journal, line: Line, match: Match[str]) -> None:
    journal.started(by_launcher=True)
    journal.now.is_recognized = journal.now.has_node_launcher = True


@message(r"(?i:world[_\s]size)['\x22]? [=:] (?P<size>#)")
def world_size(journal: Journal, line: Line, match: Match[str]) -> None:
    journal.now.world_size = max(journal.now.world_size, int(match["size"]))


@message(r"num_local_procs=(?P<count>#), node_rank=(?P<node>#)")
def deepspeed_node(journal: Journal, line: Line, match: Match[str]) -> None:
    journal.now.node_bases.add(int(match["count"]) * int(match["node"]))


@message(
    r"Sending process (?P<pid>#) closing signal|Killing subprocess (?P<child>#)"
    r"|failed \(exitcode: (?P<code>-?#)\) local_rank: (?P<local>#) \(pid: (?P<failed>#)\)"
    r"|Terminating process (?P<spawned>#) via"
)
def cleaned_up(journal: Journal, line: Line, match: Match[str]) -> None:
    journal.ended(journal.quote(line, match.start()))
    journal.now.has_node_launcher = True
    if len(journal.now.killed_pids) < MOST_SPEAKERS:
        pid = int(match[match.lastgroup or 0])
        journal.now.killed_pids.add(((journal.name, line.speaker.stream), pid))
    if match["failed"] and _code(match) < 0:  # in case the log stops before the table
        journal.add_exit(_local(match["local"]), Exit(journal.quote(line), _code(match), True))


@message(
    r"(?P<root>Root Cause \(first)|(?<!\w)host\s{2,}: (?P<host>[\w.-]{1,80})"
    r"|rank : (?P<rank>#) \(local_rank: (?P<local>#)\)"
    r"|(?<!\()exitcode : (?P<code>-?#) \(pid: (?P<pid>#)\)"
)
def torchrun_table(journal: Journal, line: Line, match: Match[str]) -> None:
    attempt = journal.now
    if match["root"]:
        journal.root_cause_follows = True
    elif match["host"]:
        journal.table_host = match["host"]
    elif match["rank"]:
        journal.table_rank = int(match["rank"])
        attempt.node_bases.add(max(journal.table_rank - int(match["local"]), 0))
    elif journal.table_rank is not None:
        speaker, is_first = Speaker(journal.table_rank), journal.root_cause_follows
        journal.add_exit(speaker, Exit(journal.quote(line), int(match["code"]), is_first))
        said = attempt.of(speaker)
        said.host, said.pid = journal.table_host, int(match["pid"])
        attempt.killed_pids.add(((journal.name, line.speaker.stream), said.pid))
        attempt.has_node_launcher, journal.root_cause_follows = True, False
        if is_first:
            attempt.blame(journal.table_rank)


@message(
    rf"srun: error: \S{{1,80}}: tasks? (?P<tasks>[\d,-]{{1,900}}): "
    rf"(?:Exited with exit code (?P<code>#)|{SIGNAL})"
)
def srun(journal: Journal, line: Line, match: Match[str]) -> None:
    quote = journal.quote(line, match.start())
    for low, high in re.findall(r"(\d{1,6})(?:-(\d{1,6}))?", match["tasks"])[:64]:
        for task in range(int(low), int(high or low) + 1)[:256]:
            speaker = Speaker(None, ("task", str(task)))
            journal.add_exit(speaker, Exit(quote, _code(match), "Memory" in match[0]))


@message(r"Detected # oom[-_]kill|killed due to (?:the node running low on memory|memory pressure)")
def out_of_memory(journal: Journal, line: Line, match: Match[str]) -> None:
    """Whichever task's label this line has, it speaks for the whole node."""
    journal.now.warnings[:] = [Error(journal.quote(line, match.start()), f"oom-kill: {match[0]}")]
    journal.ended(journal.quote(line, match.start()))


@message(r"process rank (?P<rank>#) with PID # on node \S{1,80} exited on\s*signal (?P<code>#)")
def mpirun_signal(journal: Journal, line: Line, match: Match[str]) -> None:
    _first_exit(journal, line, int(match["rank"]), -int(match["code"]))


@message(r"Process name: \[(?:\[#,#\]|[\w.-]{1,90}@#),(?P<rank>#)\]")
def mpirun_exit(journal: Journal, line: Line, match: Match[str]) -> None:
    _first_exit(journal, line, int(match["rank"]), 1)


@message(r"\[rank: (?P<rank>#)\] Child process with PID # terminated with code (?P<code>-?#)")
@message(rf"process (?P<rank>#) terminated with (?:signal {SIGNAL}|exit code (?P<code>#))")
def child_exit(journal: Journal, line: Line, match: Match[str]) -> None:
    """Lightning and `mp.spawn` count their own children."""
    journal.add_exit(_local(match["rank"]), Exit(journal.quote(line), _code(match), True))
    if not any(journal.now.bases):
        journal.now.blame(int(match["rank"]))


def _first_exit(journal: Journal, line: Line, rank: int, code: int) -> None:
    journal.add_exit(Speaker(rank), Exit(journal.quote(line), code, is_first=True))
    journal.now.blame(rank)


@message(r"exits with return code = (?P<code>-?#)")
def deepspeed_exit(journal: Journal, line: Line, match: Match[str]) -> None:
    """The command that it prints is only the last one that it started."""
    journal.add_exit(Speaker(), Exit(journal.quote(line, match.start()), _code(match), True))


@message(rf"Fatal Python error: {SIGNAL}")
def fatal_signal(journal: Journal, line: Line, match: Match[str]) -> None:
    if _code(match) != -signal.SIGABRT:
        journal.now.of(line.speaker).exit = Exit(journal.quote(line), _code(match), True)
        journal.ended(journal.quote(line), more_follows=True)


@message(
    r"CANCELLED AT|Received (?:#|Signals\.\w{1,9}) death signal|A worker died or was killed"
    r"|mpirun (?:detected|noticed) that"
)
def job_ended(journal: Journal, line: Line, match: Match[str]) -> None:
    # Ray goes on relaying its other workers' output after one has died.
    journal.ended(journal.quote(line, match.start()), more_follows="worker" in match[0])
    journal.now.was_cancelled |= match[0].startswith(("CANCELLED", "Received"))


@message(r"\[repeated #x across cluster\]")
def folded(journal: Journal, line: Line, match: Match[str]) -> None:
    journal.now.is_folded |= bool(journal.now.failed_at)


@message(r"error: unrecognized arguments:.{0,200}?--local[-_]rank[=\s](?P<local>\d{1,2})")
def rejected_argument(journal: Journal, line: Line, match: Match[str]) -> None:
    # The number may have run into the next line.
    seams = (seam for seam in line.seams if seam > match.start("local"))
    local = line.text[match.start("local") : min(match.end(), next(seams, match.end()))]
    error = Error(journal.quote(line), f"SystemExit: {match[0]}")
    journal.add_error(_local(local), error)
