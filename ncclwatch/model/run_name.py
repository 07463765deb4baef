"""The name of a run, which is also that of its folder."""

import os
import re
import time

RUN_NAME = re.compile(r"\d{4}-\d\d-\d\dT\d\d-\d\d-\d\d-[0-9a-f]{6}")


def new_run_name() -> str:
    # Not the `random` module: its state is the user's.
    return f"{time.strftime('%Y-%m-%dT%H-%M-%S')}-{os.urandom(3).hex()}"
