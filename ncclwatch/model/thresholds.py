"""How long a wait must last to be a stall."""

DEFAULT_STALL_SECONDS = 30.0
# A hang that cannot resolve needs only to be seen standing still.
PROOF_SECONDS = 1.0


def stall_threshold(timeout: float | None, stall_seconds: float) -> float:
    return min(stall_seconds, timeout / 4) if timeout else stall_seconds
