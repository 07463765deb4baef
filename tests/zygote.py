"""Import torch once, and fork a job's ranks for each request: it saves seconds in every test.

A request is a line of JSON. Each rank is an ordinary process that ends through Python's normal
shutdown. Its pid and its exit code appear as files in the job's folder.
"""

import importlib
import json
import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed.fsdp


def publish(path, value):
    path.with_suffix(".draft").write_text(str(value))
    path.with_suffix(".draft").rename(path)


def launch(request):
    """Return only in the ranks."""
    folder, ranks = Path(request["folder"]), {}
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.chdir(folder)
    log = os.open("log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for rank in range(request["ranks"]):
        pid = os.fork()
        if pid == 0:
            os.setsid()
            os.environ.update(request["env"], RANK=str(rank), WORLD_SIZE=str(request["ranks"]))
            return
        ranks[pid] = rank
        publish(folder / f"pid-{rank}", pid)
    while ranks:
        pid, status = os.wait()
        publish(folder / f"exit-{ranks.pop(pid)}", os.waitstatus_to_exitcode(status))
    os._exit(0)


signal.signal(signal.SIGCHLD, signal.SIG_IGN)
print("ready", torch.__version__, flush=True)
for line in sys.stdin:
    if os.fork() == 0:
        request = json.loads(line)
        launch(request)
        module = importlib.import_module(request["module"])
        getattr(module, request["function"])(*request["args"])
        importlib.import_module("tests.jobs.common").let_gloo_settle()
        break
