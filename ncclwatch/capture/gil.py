"""DDP's backward pass needs the GIL only for our hooks. Beside a busy Python thread, each of them
would wait a whole switch interval for it, so the interval is shortened until the pass is over.
"""

import math
import sys

from torch.autograd import Variable

SHORT_INTERVAL = 5e-5
# While the interval is short, nothing shows whether the other thread is still busy.
MEMORY_NS = 30_000_000_000


class GilHurry:
    def __init__(self) -> None:
        self.contended_until_ns = 0
        self.usual: float | None = None  # set while the interval is ours

    def after_launch(self, issued_ns: int, now_ns: int) -> None:
        """For a call that torch's C++ has made in a backward pass."""
        if self.usual is not None:
            return
        interval = sys.getswitchinterval()
        if interval > SHORT_INTERVAL and 0.9 * interval < (now_ns - issued_ns) / 1e9:
            self.contended_until_ns = now_ns + MEMORY_NS
        if now_ns < self.contended_until_ns:
            Variable._execution_engine.queue_callback(self.restore)
            self.usual = interval
            sys.setswitchinterval(SHORT_INTERVAL)

    def restore(self) -> None:
        usual, self.usual = self.usual, None
        if usual and math.isclose(sys.getswitchinterval(), SHORT_INTERVAL, rel_tol=0.1):
            sys.setswitchinterval(usual + 5e-7)  # it is cut down to whole microseconds
