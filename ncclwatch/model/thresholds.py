"""How long a wait must last to be a stall, and how long evidence stays current."""

DEFAULT_STALL_SECONDS = 30.0
# A hang that cannot resolve needs only to be seen standing still.
PROOF_SECONDS = 1.0
# Older evidence of a running rank no longer tells where it is now.
LIVE_SECONDS = 10


def stall_threshold(timeout: float | None, stall_seconds: float) -> float:
    return min(stall_seconds, timeout / 4) if timeout else stall_seconds
