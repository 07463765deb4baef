"""How long a wait must last to be a stall."""

DEFAULT_STALL_SECONDS = 30.0


def stall_threshold(timeout: float | None, stall_seconds: float) -> float:
    return min(stall_seconds, timeout / 4) if timeout else stall_seconds
