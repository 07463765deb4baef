"""`python -m ... HOST PORT PREFIX`: make the calls that the sidecar sends on the job's store."""

import os
import pickle
import signal
import sys
from datetime import timedelta

PATIENCE_SECONDS = 5


def serve(host: str, port: str, prefix: str) -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # importing torch may print
    import torch.distributed as dist

    # The alarm ends this process where a dead host leaves the client waiting past its timeout.
    signal.alarm(PATIENCE_SECONDS + 1)
    timeout = timedelta(seconds=PATIENCE_SECONDS)
    client = dist.TCPStore(host, int(port), timeout=timeout, wait_for_workers=False)
    store = dist.PrefixStore(prefix, client)
    while True:
        signal.alarm(0)
        method, arguments = pickle.load(sys.stdin.buffer)
        signal.alarm(PATIENCE_SECONDS + 1)
        pickle.dump(getattr(store, method)(*arguments), replies)
        replies.flush()


if __name__ == "__main__":
    try:
        serve(*sys.argv[1:])
    finally:
        os._exit(0)
