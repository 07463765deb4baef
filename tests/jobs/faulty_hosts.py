"""One training run, on a host where something is wrong."""

import ctypes
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import ncclwatch
from tests.jobs.common import hold_until, init, my_rank, ones, report
from tests.jobs.harmless import digest
from tests.jobs.recorded import network, train

CLONE_NEWNS, MS_REC, MS_PRIVATE = 0x20000, 0x4000, 0x40000


def trains(fault="none", watched=True):
    before, during = FAULTS[fault]
    before()
    if watched:
        ncclwatch.enable()
    init()
    model = DistributedDataParallel(network())
    train(model)
    during()
    train(model)
    report(digest(model))
    dist.barrier()
    time.sleep(0.2)  # without ncclwatch too, Gloo's teardown can race with its threads
    dist.destroy_process_group()


def nothing():
    pass


def pause():
    """For the test to do something to the host."""
    Path(f"paused-{my_rank()}").touch()
    hold_until()


def with_shared_memory_of(size):
    """In a mount namespace that both ranks and the sidecar share."""

    def mount():
        libc = ctypes.CDLL(None)
        if my_rank() == 0:
            assert (
                libc.unshare(CLONE_NEWNS)
                == libc.mount(None, b"/", None, MS_REC | MS_PRIVATE, None)
                == 0
            )
            subprocess.run(
                ["mount", "-t", "tmpfs", "-o", f"size={size}", "none", "/dev/shm"], check=True
            )
            Path("mounted").touch()
        else:
            hold_until("mounted")
            here = os.getcwd()
            with open(f"/proc/{Path('pid-0').read_text()}/ns/mnt") as file:
                assert libc.setns(file.fileno(), CLONE_NEWNS) == 0
            os.chdir(here)
        from ncclwatch.trace import spool

        spool.LOCAL_DISK = Path(os.environ.pop("NCCLWATCH_SPOOL_DIR"))

    return mount


def fill_shared_memory():
    if my_rank() == 0:
        room = os.statvfs("/dev/shm")
        with open("/dev/shm/filler", "wb") as file:
            os.posix_fallocate(file.fileno(), 0, room.f_bavail * room.f_frsize)
    dist.barrier()
    time.sleep(1.5)


def use_shared_memory_of(size):
    def mount():
        with_shared_memory_of(size)()
        os.environ["NCCLWATCH_SPOOL_DIR"] = "/dev/shm"

    return mount


def sidecar_whose_output_blocks():
    Path(f"site-{my_rank()}").mkdir()
    Path(f"site-{my_rank()}/sitecustomize.py").write_text(
        "import pathlib, time\n"
        "mkdir = pathlib.Path.mkdir\n"
        "pathlib.Path.mkdir = lambda path, *a, **k: (\n"
        "    time.sleep(3600) if 'traces' in path.parts else mkdir(path, *a, **k))\n"
    )
    sys.path.insert(1, os.path.abspath(f"site-{my_rank()}"))


def break_our_hook():
    from ncclwatch.capture.journal import Journal

    Journal.add = lambda *_: 1 / 0


def hide_an_interface():
    del torch._C._dispatch_keyset_full_after


def reduce_in_a_signal_handler():
    """It interrupts our own hooks, too."""
    own, handled = [dist.new_group([rank]) for rank in (0, 1)][my_rank()], []

    def handle(*_):
        dist.all_reduce(ones(), group=own)
        handled.append(True)
        signal.setitimer(signal.ITIMER_REAL, 0.0003 * (len(handled) < 300))

    signal.signal(signal.SIGALRM, handle)
    signal.setitimer(signal.ITIMER_REAL, 0.001)
    going = ones(1)
    while going.item():
        going.fill_(len(handled) < 300)
        dist.all_reduce(going)


def churn_groups():
    process, open_files = psutil.Process(), []
    for _ in range(1000):
        group = dist.new_group()
        dist.all_reduce(ones(), group=group)
        dist.barrier()
        dist.destroy_process_group(group)
        open_files.append(process.num_fds())
    assert max(open_files[500:]) <= max(open_files[:500]) + 8


FAULTS = {
    "none": (nothing, nothing),
    "pause": (nothing, pause),
    "tiny shm": (with_shared_memory_of("1m"), nothing),
    "no room for the rings": (use_shared_memory_of("1m"), nothing),
    "shm fills up": (use_shared_memory_of("16m"), fill_shared_memory),
    "output blocks": (sidecar_whose_output_blocks, nothing),
    "error in our hook": (nothing, break_our_hook),
    "missing interface": (hide_an_interface, nothing),
    "signal handler": (nothing, reduce_in_a_signal_handler),
    "group churn": (nothing, churn_groups),
}

if __name__ == "__main__":
    trains()
