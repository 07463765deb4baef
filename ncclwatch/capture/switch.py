"""`enable()` and `disable()`. Nothing here imports torch."""

import os
import sys
from typing import Any

from ncclwatch.capture import state
from ncclwatch.capture.guard import safely
from ncclwatch.capture.import_watch import ImportWatch
from ncclwatch.capture.warning import warn
from ncclwatch.model.options import read_options


def enable(**keywords: Any) -> None:
    safely(_enable, keywords)


def enable_until_the_script_does() -> None:
    if state.options is None:
        enable()
        state.is_provisional = True


def disable() -> None:
    safely(_disable)


def _enable(keywords: dict[str, Any]) -> None:
    if state.options is not None and not state.is_provisional:
        return
    options, complaints = read_options(**keywords)
    if options != state.options:
        _disable()
    is_installed, state.options = state.options is not None, options
    state.broken, state.is_provisional = state.broken and is_installed, False
    if complaints:
        warn("; ".join(complaints))
    if is_installed:
        return
    if "torch" in sys.modules:
        _install()
    else:
        # Importing torch now would come before the script's own OMP_NUM_THREADS and the like.
        sys.meta_path.insert(0, TORCH_IMPORT)


def _install() -> None:
    from ncclwatch.capture import hooks

    hooks.install()


def _disable() -> None:
    if state.options is None:
        return
    state.options = None
    if TORCH_IMPORT in sys.meta_path:
        sys.meta_path.remove(TORCH_IMPORT)
        return
    from ncclwatch.capture import hooks

    hooks.uninstall()


def _forget_parent() -> None:
    """A forked child records nothing, unless it goes on to join a world of its own."""
    if state.session is not None:
        state.inherited_world = True
        state.session.leave_in_child()
    state.session = state.recorder = None


TORCH_IMPORT = ImportWatch("torch", lambda: safely(_install))
os.register_at_fork(after_in_child=_forget_parent)
