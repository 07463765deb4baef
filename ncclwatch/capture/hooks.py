"""Put every hook into torch, and take them out again."""

from contextlib import ExitStack

import torch.distributed as dist

from ncclwatch.capture import joining, state
from ncclwatch.capture.exceptions import intercept_swallowed_errors
from ncclwatch.capture.kernels import intercept_collectives
from ncclwatch.capture.nccl_status import turn_on_flight_recorder
from ncclwatch.capture.setup_hooks import intercept_setup_calls
from ncclwatch.capture.work_hooks import intercept_waits

installed = ExitStack()


def install() -> None:
    if not dist.is_available():
        return
    if not dist.is_initialized():
        turn_on_flight_recorder()
    installed.enter_context(intercept_collectives())
    installed.enter_context(intercept_waits())
    installed.enter_context(intercept_setup_calls())
    installed.enter_context(intercept_swallowed_errors())
    joining.on_enable()


def uninstall() -> None:
    if state.session is not None:
        state.session.pause("ncclwatch.disable()")
    installed.close()
