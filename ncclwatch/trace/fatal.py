"""Read what `faulthandler` appended to a ring as its process died."""

import re
import signal
from typing import Any

LONGEST_DUMP = 1 << 17
SIGNALS = {
    "Aborted": signal.SIGABRT,
    "Bus error": signal.SIGBUS,
    "Floating": signal.SIGFPE,
    "Illegal instruction": signal.SIGILL,
    "Segmentation fault": signal.SIGSEGV,
}
HEADLINE = re.compile(f"Fatal Python error: ({'|'.join(SIGNALS)})")
FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)


def fatal_signal_note(dump: bytes) -> dict[str, Any] | None:
    text = dump.decode(errors="replace")
    if not (headline := HEADLINE.search(text)):
        return None
    stack = [(file, function, int(line)) for file, line, function in FRAME.findall(text)]
    return {"signal": SIGNALS[headline[1]], "stack": stack[::-1]}
