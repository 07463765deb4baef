"""A stopped sidecar would hold the job's stderr for ever, and so mpirun and pipelines too."""

import ctypes
import signal
import struct
import time

EVERY_SECONDS = 3
SIGEV_SIGNAL = 0


def resume_if_stopped() -> None:
    """The kernel sends the SIGCONT, so it comes while this process stands still."""
    signal.signal(signal.SIGCONT, lambda *_: None)  # a timer whose signal is ignored may be parked
    librt, timer = ctypes.CDLL("librt.so.1"), ctypes.c_void_p()
    event = struct.pack("Pii48x", 0, signal.SIGCONT, SIGEV_SIGNAL)
    if librt.timer_create(time.CLOCK_MONOTONIC, event, ctypes.byref(timer)) == 0:
        librt.timer_settime(timer, 0, struct.pack("4l", EVERY_SECONDS, 0, EVERY_SECONDS, 0), None)
