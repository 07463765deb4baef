"""What the text of an error says about where the fault lies."""

import re

from ncclwatch.model.known_errors import recognize

# Gloo also says "timed out" of a connection that was refused.
TIMEOUT = re.compile(r"(?is)^(?!.*refused).*(timed? ?out|failed to pass monitoredBarrier)")
NETWORK = re.compile(
    r"(?i)connect|closed|socket|broken pipe|reset by|(read|write) error|failed to recv"
    r"|nccl(Remote|System)Error|network error"
)
FROM_BACKEND = re.compile(
    r"(?i:gloo)|NCCL|Dist\w*Error|ProcessGroup|TCPStore|monitoredBarrier"
    r"|Rendezvous|server socket|NET/"
)

# A bug in the script can mention the backend, or a timeout, and no peer can cause it.
SCRIPT_BUG = re.compile(r"(Key|Type|Attribute|Name|Import|ModuleNotFound)Error:")
# Nor can a peer make torch refuse a call or a backend.
REFUSAL = re.compile(
    r"^(Value|Assertion|NotImplemented)Error:|doesn't\s*have\s*NCCL|only\s*supported\s*with\s*GPUs"
    r"|not\s*supported\s*for\s*NCCL|NCCL\s*does\s*not\s*support|Cannot\s*use\s*ReduceOp"
)


def is_about_peers(call_error: str) -> bool:
    """Of an error out of a call. The others are the rank's own fault, such as bad arguments."""
    if SCRIPT_BUG.match(call_error):
        return False
    if known := recognize(call_error):
        return not known.is_own
    if TIMEOUT.search(call_error) or NETWORK.search(call_error):
        return True
    return "NCCL" in call_error and not REFUSAL.search(call_error)


def is_echo(exception: str) -> bool:
    """Of any exception: whether it is only the backend's word that something is wrong elsewhere."""
    known = recognize(exception)
    is_from_backend = FROM_BACKEND.search(exception) or (known and known.kind == "mismatch")
    return bool(is_from_backend) and is_about_peers(exception)
