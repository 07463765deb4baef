"""Put Python's and notebooks' tracebacks together, for each speaker apart."""

import re
from dataclasses import dataclass, field

from ncclwatch.model.frames import Frame, frame_at
from ncclwatch.model.known_errors import recognize
from ncclwatch.model.process import Origin
from ncclwatch.model.symptoms import is_echo
from ncclwatch.sources.logs.facts import LONGEST_ERROR, MOST_SPEAKERS, Error
from ncclwatch.sources.logs.journal import Journal
from ncclwatch.sources.logs.lines import Line
from ncclwatch.sources.logs.prefixes import Speaker

OPENING = re.compile(r"Traceback\s*\(most\s*recent\s*call\s*last\)")
FRAME = re.compile(
    r'File\s*"(?P<file>[^"]{1,500})",\s*line\s*(?P<line>\d{1,9}),\s*in\s*(?P<function>[\w<>.]{1,200})'
    r"|File (?P<file2>\S{1,500}):(?P<line2>\d{1,9}), in (?P<function2>[\w<>.]{1,200})"
    r"|(?P<file3>Cell In ?\[\d{1,9}\]), line (?P<line3>\d{1,9})"
    r"|^(?P<file4>\S{1,500}\.py|<ipython-input\S{1,60}>) in (?P<function4>[\w<>]{1,200})"
)
ARROW = re.compile(r"-*-> {1,5}(\d{1,9}) ")
NAME = r"\s{0,40}(?P<type>(?:[a-z_]\w{0,60}\.){0,12}"
EXCEPTION = re.compile(
    NAME + r"(?:[A-Z]\w{0,60})?(?:Error|Exception|Interrupt))(?:\(\w+\))?(?::|\s*$)"
)
ANY_EXCEPTION = re.compile(NAME + r"[A-Z][a-z]\w{0,60})(?:: |$)")
SPAWNED = re.compile(r"Process\s*(\d{1,7})\s*terminated\s*with\s*the\s*following")
LEADS = {
    re.compile(r"exception\s*calling\s*callback"): Origin.CALLBACK,
    re.compile(r"Exception\s*in\s*thread"): Origin.THREAD,
    re.compile(r"Exception\s*ignored|Logging\s*error|Error\s*in\s*atexit"): Origin.HANDLED,
}
CHAINED = re.compile(r"During\s*handling\s*of\s*the|was\s*the\s*direct\s*cause")
# These only carry another process's error, or say that it had one.
WRAPPER = re.compile(r"RayTaskError|ProcessRaisedException|TrainingFailedError")
AFTERMATH = re.compile(
    r"ChildFailedError|CalledProcessError|SignalException|ProcessExitedException|KeyboardInterrupt"
    r"|ActorDiedError|RayActorError|WorkerCrashedError"
)
LAUNCHER = re.compile(
    r"/bin/(torchrun|deepspeed|accelerate)$|/distributed/(run|launch)\.py|/launcher/|/elastic/agent/"
)
WAITED = re.compile(r"(?:Timed\s*out\s*waiting|timeout\s*after)\s*(\d{1,12})\s*ms")
MOST_FRAMES, LINES_OF_DETAIL = 200, 8


@dataclass
class Draft:
    frames: list[Frame] = field(default_factory=list)
    unclosed: int = 0  # speakers that no prefix tells apart can be in several at once
    origin: Origin = Origin.FATAL
    owner: Speaker | None = None
    last: Error | None = None
    is_chained: bool = False
    detail_until: int = 0


class Tracebacks:
    def __init__(self, journal: Journal) -> None:
        self.journal = journal
        self.drafts: dict[Speaker, Draft] = {}

    def read(self, line: Line) -> None:
        if len(self.drafts) >= MOST_SPEAKERS:
            self.drafts.clear()
        draft, text = self.drafts.setdefault(line.speaker, Draft()), line.text
        draft.origin = next((LEADS[lead] for lead in LEADS if lead.search(text)), draft.origin)
        draft.is_chained |= bool(CHAINED.search(text))
        if OPENING.search(text):
            draft.unclosed, draft.frames, draft.detail_until = draft.unclosed + 1, [], 0
        if draft.unclosed:
            self._read_frames(draft, text)
        if found := self._exception(line, draft):
            self._close(line, draft, found)
        elif draft.last and line.number <= draft.detail_until and "NCCL" in draft.last.text:
            # NCCL gives the cause some lines on. After other errors, those lines are not theirs.
            draft.last.text = f"{draft.last.text}\n{text}"[:LONGEST_ERROR]
        if spawned := SPAWNED.search(text):
            draft.owner = Speaker(None, ("tee", spawned[1]))
        elif re.search(r"traceback\s*:\s*$", text) and self.journal.table_rank is not None:
            draft.owner = Speaker(self.journal.table_rank)

    @staticmethod
    def _read_frames(draft: Draft, text: str) -> None:
        for match in FRAME.finditer(text):
            found = {name.rstrip("234"): v for name, v in match.groupdict().items() if v}
            function = found.get("function", "<cell")  # a notebook's `<cell line: 3>`, cut short
            function = "<cell>" if function == "<cell" else function
            draft.frames.append(frame_at(found["file"], function, int(found.get("line", 0))))
        if (arrow := ARROW.match(text)) and draft.frames and not draft.frames[-1].line:
            draft.frames[-1] = draft.frames[-1]._replace(line=int(arrow[1]))
        del draft.frames[:-MOST_FRAMES]

    @staticmethod
    def _exception(line: Line, draft: Draft) -> re.Match[str] | None:
        for start in (0, *line.seams):
            match = EXCEPTION.match(line.text, start)
            text = line.text[start : start + LONGEST_ERROR]
            if match and (draft.unclosed or (not start and _is_telling_alone(text))):
                return match if draft.unclosed or line.number > draft.detail_until else None
        return ANY_EXCEPTION.match(line.text) if draft.unclosed and draft.frames else None

    def _close(self, line: Line, draft: Draft, match: re.Match[str]) -> None:
        if WRAPPER.search(match["type"]):
            draft.frames, draft.unclosed = [], int("RayTask" in match["type"])
            return
        start, stack = match.start("type"), tuple(draft.frames)
        quote = self.journal.quote(line, start, exactly=True)
        error = Error(quote, line.text[start:][:LONGEST_ERROR], stack, draft.origin)
        if waited := WAITED.search(error.text):
            error.seconds = int(waited[1]) / 1000
        if any(LAUNCHER.search(frame.file) for frame in stack):
            error.origin = Origin.LAUNCHER
        earlier = draft.last if draft.is_chained else None
        if AFTERMATH.search(match["type"]):
            self.journal.ended(quote)
            self.journal.now.is_over = "Ray" not in match["type"] and "Actor" not in match["type"]
        elif earlier and (is_echo(earlier.text) or is_echo(error.text)):
            earlier.before_waiting = is_echo(error.text)
        elif earlier:
            earlier.quote, earlier.text, earlier.stack = quote, error.text, stack
            error = earlier
        elif error.origin is not Origin.HANDLED:
            is_news = draft.owner is None and error.origin is not Origin.LAUNCHER
            self.journal.add_error(draft.owner or line.speaker, error, may_be_new=is_news)
        draft.unclosed, draft.last = max(draft.unclosed - 1, 0), error
        draft.origin, draft.owner, draft.is_chained = Origin.FATAL, None, False
        draft.detail_until = line.number + LINES_OF_DETAIL + len(line.seams)


def _is_telling_alone(exception: str) -> bool:
    """People paste the last line of a traceback without the rest."""
    return bool(recognize(exception) or is_echo(exception) or "NCCL" in exception)
