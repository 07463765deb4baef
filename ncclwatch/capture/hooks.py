"""Put every hook into torch, and take them out again."""

from contextlib import ExitStack

import torch.distributed as dist

from ncclwatch.capture import joining, state
from ncclwatch.capture.setup_hooks import intercept_setup_calls

installed = ExitStack()


def install() -> None:
    """Only those that tell when the process becomes a rank. Its session adds the rest."""
    if dist.is_available():
        installed.enter_context(intercept_setup_calls())
        joining.on_enable()


def uninstall() -> None:
    if state.session is not None:
        state.session.pause("ncclwatch.disable()")
    installed.close()
    if state.rank_hooks is not None:
        state.rank_hooks.close()
        state.rank_hooks = None
