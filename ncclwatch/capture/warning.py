"""Say something on the job's stderr, once for each node however many ranks have it to say."""

import errno
import os
import zlib
from contextlib import suppress

tokens: list[object] = []


def warn(text: str, detail: str = "") -> None:
    """`detail` may differ between the ranks."""
    # Not `warnings.warn`, which the user may have turned into errors.
    if _is_first_to_say(text):
        with suppress(OSError):
            os.write(2, f"ncclwatch: {text}{detail}\n".encode(errors="replace"))


def _is_first_to_say(text: str) -> bool:
    """An abstract socket name needs no disk, which may be what failed. Nobody can connect."""
    import socket

    from ncclwatch.capture.identity import launch_hint

    try:
        token = socket.socket(socket.AF_UNIX)
        tokens.append(token)
        token.bind(f"\0ncclwatch-{launch_hint()}-{zlib.crc32(text.encode(errors='replace'))}")
    except OSError as error:
        return error.errno != errno.EADDRINUSE
    return True
