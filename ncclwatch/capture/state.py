"""What the hooks of this process share."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from contextlib import ExitStack

    from ncclwatch.capture.recorder import Recorder
    from ncclwatch.capture.session import Session
    from ncclwatch.model.options import Options

options: Options | None = None  # set while enabled
session: Session | None = None  # set once this process is a rank; it outlives disable()
recorder: Recorder | None = None  # set while calls are being recorded
rank_hooks: ExitStack | None = None
is_provisional = False  # enabled by `ncclwatch run`, so the script's own options still count
labels: dict[str, str] = {}
inherited_world = False  # forked from a rank, whose groups are not ours
broken = False  # an error of ours has ended the recording
