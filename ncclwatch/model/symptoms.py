"""What the text of an error says about where the fault lies."""

import re

# Gloo also says "timed out" of a connection that was refused.
TIMEOUT = re.compile(r"(?is)^(?!.*refused).*(timed? ?out|failed to pass monitoredBarrier)")
NETWORK = re.compile(
    r"(?i)connect|closed|socket|broken pipe|reset by|(read|write) error|failed to recv"
    r"|nccl(Remote|System)Error|network error"
)
FROM_BACKEND = re.compile(r"(?i:gloo)|NCCL|Dist\w*Error|ProcessGroup|TCPStore|monitoredBarrier")
BROKEN_GPU = re.compile(
    r"(?i)uncorrectable (ECC|NVLink)|fallen off the bus|GPU is lost|\bXid\b|ECC error"
)


def is_about_peers(call_error: str) -> bool:
    """Of an error out of a call. The others are complaints about its arguments."""
    return bool(TIMEOUT.search(call_error) or NETWORK.search(call_error) or "NCCL" in call_error)


def is_echo(exception: str) -> bool:
    """Of any exception: whether it is only the backend's word that a peer is gone or late."""
    about_peers = FROM_BACKEND.search(exception) and is_about_peers(exception)
    return bool(about_peers) and not BROKEN_GPU.search(exception)
