"""The hooks that only a rank needs. A launcher or a data loader worker never pays for them."""

from contextlib import ExitStack

from ncclwatch.capture import state
from ncclwatch.capture.exceptions import intercept_swallowed_errors
from ncclwatch.capture.kernels import intercept_collectives
from ncclwatch.capture.method_hooks import intercept_methods
from ncclwatch.capture.work_hooks import intercept_waits


def install_rank_hooks() -> None:
    """None of them has a `finally` block, which Python would run as it shuts down."""
    if state.rank_hooks is None:
        hooks = state.rank_hooks = ExitStack()
        hooks.enter_context(intercept_collectives())
        hooks.enter_context(intercept_methods())
        hooks.enter_context(intercept_waits())
        hooks.enter_context(intercept_swallowed_errors())
