"""`python -m ncclwatch.sidecar SPOOL`, as a rank starts it."""

import gc
import os
import sys
from pathlib import Path

from ncclwatch.sidecar.output import say
from ncclwatch.sidecar.stay_awake import resume_if_stopped
from ncclwatch.sidecar.watcher import Watcher
from ncclwatch.trace.spool import Spool

gc.freeze()  # so that collecting after each look does not walk every module
try:
    resume_if_stopped()
    Watcher(Spool(Path(sys.argv[1]))).run()
except Exception as error:
    say(f"ncclwatch: live watching has stopped, and the job runs on: {error!r}")
# A thread that is stuck on a dead file system must not keep us here.
os._exit(0)
