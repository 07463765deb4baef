"""Errors that are known by their text, for logs and live traces alike. The first match wins."""

import re
from functools import lru_cache
from typing import NamedTuple

from ncclwatch.model.verdict import Kind


class KnownError(NamedTuple):
    pattern: str  # a space in it may be missing from the text, as after a wrapped line
    kind: Kind
    cause: str
    remedy: str

    @property
    def is_own(self) -> bool:
        """Whether the rank that reports it is the one at fault."""
        return self.kind in ("crash", "device")

    @property
    def advice(self) -> str:
        return f"{self.cause} {self.remedy}"


SIGKILL_REMEDY = (
    "See `dmesg -T` on {host}, or the job's accounting. Use fewer loader workers, or ask for more"
    " memory."
)
KNOWN_ERRORS = {
    "broken gpu": KnownError(
        r"uncorrectable (ECC|NVLink)|fallen off the bus|GPU is lost|\bXid\b|ECC error",
        "device",
        "The GPU has a hardware fault.",
        "Stop using that host, and check `nvidia-smi -q` and `dmesg` there for Xid errors.",
    ),
    "device busy": KnownError(
        r"busy or unavailable|cudaErrorDevicesUnavailable",
        "crash",
        "The GPU is most likely in exclusive compute mode, and another process holds it.",
        "Give each process a GPU of its own, or allow sharing with `nvidia-smi -c DEFAULT`.",
    ),
    "device ordinal": KnownError(
        r"invalid device ordinal",
        "crash",
        "The process asked for a GPU that it cannot see.",
        "Start no more ranks on a node than it has GPUs. Under Ray, each actor has its own"
        " CUDA_VISIBLE_DEVICES, so use device 0.",
    ),
    "device assert": KnownError(
        r"device-side assert triggered|illegal memory access",
        "crash",
        "An earlier kernel failed, often on an index out of range, so the line shown may be"
        " innocent. The error is sticky.",
        "Restart the process or the notebook's kernel, then run with CUDA_LAUNCH_BLOCKING=1 to find"
        " the real line.",
    ),
    "garbled size": KnownError(
        r"allocate more than 1EB",
        "mismatch",
        "An object collective read garbage as a size, because a peer was in another call.",
        "Make the same calls in the same order on every rank.",
    ),
    "killed": KnownError(
        r"^SIGKILL:",
        "crash",
        "SIGKILL most often means that the host ran out of memory.",
        SIGKILL_REMEDY.format(host="that host"),
    ),
    "node": KnownError(
        r"^Node failure:",
        "crash",
        "The scheduler lost a node.",
        "Run again without that node, and report it to the cluster's operators.",
    ),
    "cuda memory": KnownError(
        r"(CUDA|HIP) (error: |failure \d* ')?out of memory|torch\.(cuda\.)?OutOfMemoryError"
        r"|CUBLAS_STATUS_ALLOC_FAILED",
        "crash",
        "The GPU ran out of memory.",
        "Lower the batch size or the sequence length, or use activation checkpointing.",
    ),
    "shared memory": KnownError(
        r"insufficient shared memory|out of shared memory|(shared memory|/dev/shm|</torch_).{0,120}"
        r"No space left|creating shared memory segment|extend /dev/shm|signal: Bus error",
        "crash",
        "/dev/shm is full or too small.",
        "Enlarge it (Docker: --shm-size=16g; Kubernetes: an emptyDir with medium Memory), or use"
        " fewer loader workers.",
    ),
    "host memory": KnownError(
        r"oom[-_]kill|Out Of Memory|\bMemoryError|OutOfMemoryError|std::bad_alloc|signal: Killed"
        r"|(can't|Cannot) allocate memory",
        "crash",
        "The host ran out of memory.",
        "Use fewer loader workers, lower the batch size or the sequence length, or ask the"
        " scheduler for more memory.",
    ),
    "cuda toolkit": KnownError(
        r"CUDA_HOME (does not exist|environment variable is not set)|No such file.{0,80}nvcc",
        "crash",
        "There is no CUDA toolkit to compile with.",
        "Install the CUDA toolkit that matches torch's CUDA version, and point CUDA_HOME at it.",
    ),
    "local rank": KnownError(
        r"(unrecognized arguments|not used by|No such option).{0,200}--local[-_]rank",
        "crash",
        "The launcher passes --local_rank, and the script rejects it.",
        "Accept both --local_rank and --local-rank, or launch with torchrun and read LOCAL_RANK"
        " from the environment.",
    ),
    "duplicate gpu": KnownError(
        r"Duplicate GPU detected",
        "crash",
        "Two ranks were given the same GPU.",
        "Call torch.cuda.set_device(local_rank) before the first collective, and start no more"
        " ranks on a node than it has GPUs.",
    ),
    "port": KnownError(
        r"address already in use|EADDRINUSE",
        "startup",
        "Another process holds the rendezvous port.",
        "End it, or set another MASTER_PORT.",
    ),
    "rendezvous": KnownError(
        r"waiting for clients|client socket has (timed out|failed to connect to any)"
        r"|RendezvousTimeoutError|Timed out initializing process group",
        "startup",
        "Not every process reached the rendezvous.",
        "Check that every node started, with the same MASTER_ADDR, MASTER_PORT and world size, and"
        " can reach that address.",
    ),
    "sizes": KnownError(
        r"op\.preamble\.length|Received data size doesn't match|message truncated",
        "mismatch",
        "A rank received more data than it expected, and need not be the one at fault.",
        "Check the tensors' sizes on every rank. With ncclwatch.enable(), the odd one is named.",
    ),
    "different calls": KnownError(
        r"Detected mismatch between collectives",
        "mismatch",
        "The ranks made different calls.",
        "Make the same calls in the same order on every rank.",
    ),
    "different models": KnownError(
        r"DDP expects same model|appears not to match (sizes|strides) of the same param",
        "mismatch",
        "The ranks built different models.",
        "Build the same model on every rank before wrapping it.",
    ),
    "infiniband": KnownError(
        r"NET/IB ?: Got completion|ibv_\w+ failed|IBV_WC_\w+_ERR",
        "transport",
        "The InfiniBand network reported an error. Status 12 means that the peer went silent.",
        "Check the links with `ibstat`, and that no rank died first. Raise NCCL_IB_TIMEOUT, or try"
        " NCCL_IB_DISABLE=1 to confirm.",
    ),
    "socket": KnownError(
        r"No route to host|Network is unreachable|no socket interface found|connectFullMesh failed"
        r"|socket\w*Connect\w*: .{0,80}(failed|returned|exceeded)|Unable to find (address|interf)",
        "transport",
        "The ranks cannot reach each other over TCP.",
        "Set NCCL_SOCKET_IFNAME or GLOO_SOCKET_IFNAME to an interface that all nodes share, and"
        " check the firewall.",
    ),
}


@lru_cache(maxsize=256)
def recognize(text: str | None) -> KnownError | None:
    """The patterns are compiled on first use, since every rank imports this module."""
    for error in KNOWN_ERRORS.values():
        loose = error.pattern.replace(" ?", " ").replace(" ", r"\s*")
        if re.search(loose, text or "", re.I | re.S):
            return error
    return None
