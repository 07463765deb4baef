"""Hand a verdict that the sidecar has posted to the user's callback, in one rank of the node."""

import json
import threading
from types import SimpleNamespace

from ncclwatch.capture import state


def deliver_verdict() -> None:
    callback = state.options.on_verdict if state.options else None
    if callable(callback) and state.session and (text := state.session.spool.take("verdict")):
        verdict = SimpleNamespace(**json.loads(text))
        # On a thread of its own, since it may block or raise.
        threading.Thread(target=callback, args=(verdict,), name="on_verdict", daemon=True).start()
