"""Short logs in the formats that the sample logs lack. They are model-written."""

import pytest

import ncclwatch
from ncclwatch.sources.logs.keywords import KEYWORDS, possible_keywords
from tests.test_logs import timeout, timeouts

GONE = (
    "RuntimeError: [../third_party/gloo/gloo/transport/tcp/pair.cc:534] Connection closed by peer"
)
STORE_GONE = (
    "[rank{0}]:[W104 10:00:00.1 ProcessGroupNCCL.cpp:1659] [PG ID 0 PG GUID 0(default_pg) Rank {0}]"
    ' Failed to check the "should dump" flag on TCPStore, with error: Broken pipe\n'
)


def traceback(error, prefix="", place='"/job/train.py", line 9, in step'):
    lines = ["Traceback (most recent call last):", f"  File {place}", "    run()", error]
    return "".join(f"{prefix}{line}\n" for line in lines)


def torchrun(first, code, killed=(), base=0, prefix="", others=()):
    """`first` and `others` have failed, and the launcher ends the ranks in `killed`."""
    lines = [
        f"W0104 10:00:01.0 7 api.py:897] Sending process {100 + r} closing signal SIGTERM"
        for r in killed
    ]
    lines.append(
        f"E0104 10:00:02.0 7 api.py:869] failed (exitcode: {code})"
        f" local_rank: {first - base} (pid: {100 + first})"
    )
    for rank in (*others, first):
        lines += ["Root Cause (first observed failure):"] * (rank == first)
        lines += [f"  host      : node{base}", f"  rank      : {rank} (local_rank: {rank - base})"]
        lines.append(f"  exitcode  : {code} (pid: {100 + rank})")
    return "".join(f"{prefix}{line}\n" for line in lines)


def labelled(text, label):
    return "".join(label + line for line in text.splitlines(keepends=True))


def dump_signal(rank, enqueued, completed):
    return (
        f"[rank{rank}]:[E104 10:00:01.0 ProcessGroupNCCL.cpp:1870] [PG ID 0 PG GUID 0(default_pg)"
        f" Rank {rank}] Received a dump signal due to a collective timeout from  rank 0 and we will"
        f" try our best to dump the debug info. Last enqueued NCCL work: {enqueued}, last completed"
        f" NCCL work: {completed}.This is most likely\n"
    )


SHAPES = {
    "no launcher and no world size": ("".join(map(timeout, range(1, 7))), "straggler", [0]),
    "the last rank may not exist": ("".join(map(timeout, range(3))), "unknown", []),
    "one of two": (timeout(1) + torchrun(1, -6, [0]), "straggler", [0]),
    "one node of two": (timeouts(range(4), 8) + torchrun(1, -6, [0, 2, 3]), "unknown", []),
    "two nodes under srun": (
        labelled(timeouts([0, 1], 4) + torchrun(1, -6, [0]), "0: ")
        + labelled(timeout(2) + torchrun(2, -6, [3], base=2), "1: ")
        + "srun: error: node1: task 1: Exited with exit code 1\n",
        "straggler",
        [3],
    ),
    "counters place half of the ranks": (
        timeouts([0, 1], 4) + dump_signal(2, 6, 6) + dump_signal(3, 6, 6),
        "straggler",
        [2, 3],
    ),
    "counters show a waiter that has not timed out": (
        timeouts([0, 1], 4) + dump_signal(2, 7, 6) + dump_signal(3, 6, 6),
        "straggler",
        [3],
    ),
    "one GPU is a call behind": (
        timeouts([0, 1, 3], 4, seq=8) + timeout(2, seq=7),
        "device",
        [2],
    ),
    "a strided subgroup": (
        "".join(timeout(r, 5, "ALLGATHER", (4, 16), r // 2, "9(mesh_dp)") for r in (1, 3, 7)),
        "straggler",
        [5],
    ),
    "a batch of sends and receives": (
        timeouts([0, 1, 2], 4, op="COALESCED", sizes=(18446744073709551615,) * 2),
        "straggler",
        [3],
    ),
    "stages of a pipeline": (
        "world_size=3\n" + timeout(0, 9, "SEND") + timeout(1, 18, "RECV") + timeout(2, 9, "RECV"),
        "unknown",
        [],
    ),
    "out of memory, with no word": (torchrun(2, -9, [0, 1, 3]), "crash", [2]),
    "a segfault": (traceback(GONE, "[rank0]: ") + torchrun(1, -11, [0]), "crash", [1]),
    "a traceback with no prefix": (traceback("KeyError: 'x'") + torchrun(1, 1, [0]), "crash", [1]),
    "two such, and one only lost its peer": (
        traceback("KeyError: 'x'") + traceback(GONE) + torchrun(0, 1, others=[1]),
        "crash",
        [],
    ),
    "the store's host raised": (
        traceback("my.errors.BadShard: 7", "[rank0]: ")
        + STORE_GONE.format(1)
        + torchrun(0, 1, [1]),
        "crash",
        [0],
    ),
    "an own error that names the backend": (
        traceback("KeyError: 'NCCL_SOCKET_IFNAME'", "[rank1]: ") + torchrun(1, 1, [0]),
        "crash",
        [1],
    ),
    "the last line of such an error": (
        "ValueError: ProcessGroupNCCL is only supported with GPUs, no GPUs found!",
        "crash",
        [],
    ),
    "an error after the timeouts": (
        timeouts([0, 2, 3], 4) + traceback("OSError: late", "[rank1]: "),
        "straggler",
        [1],
    ),
    "the watchdog found a bad kernel": (
        "[rank3]:[E104 10:00:00.0 ProcessGroupNCCL.cpp:1595] [PG ID 0 PG GUID 0(default_pg) Rank 3]"
        " Process group watchdog thread terminated with exception: CUDA error: an illegal memory"
        " access was encountered\n" + torchrun(3, -6, [0, 1, 2]),
        "crash",
        [3],
    ),
    "spawn": (
        traceback("torch.multiprocessing.spawn.ProcessRaisedException: ")
        + "\n-- Process 1 terminated with the following error:\n"
        + traceback("ValueError: bad"),
        "crash",
        [1],
    ),
    "mpirun": (
        "mpirun noticed that process rank 5 with PID 0 on node n1 exited on signal 11",
        "crash",
        [5],
    ),
    "accelerate alone": (
        traceback("torch.OutOfMemoryError: CUDA out of memory.")
        + traceback(
            "subprocess.CalledProcessError: Command '['python']'",
            place='"/e/bin/accelerate", line 8, in main',
        ),
        "crash",
        [],
    ),
    "a time limit": (
        "NCCL version 2.21.5\n"
        "slurmstepd: error: *** STEP 1.0 ON n1 CANCELLED AT 2027-01-04T10:00:00"
        " DUE TO TIME LIMIT ***\nsrun: error: n1: tasks 0-3: Terminated\n"
        "srun: error: n2: task 4: Killed\n",
        "unknown",
        [],
    ),
    "the desync report": (
        timeouts([0], 4) + "[1, 2] finished collective #6, but didn't join collective #7\n",
        "straggler",
        [1, 2],
    ),
    "a crash before the others' rendezvous timed out": (
        traceback("FileNotFoundError: a.yaml")
        + "[E socket.cpp:1030] [c10d] The client socket has timed out after 10000ms\n",
        "crash",
        [],
    ),
    "a kill that is reported before the timeouts": (
        "srun: error: n0: task 3: Out Of Memory\n" + timeouts([0, 1, 2], 4),
        "crash",
        [3],
    ),
    "the other node's report comes first": (
        torchrun(5, -9, [4, 6, 7], base=4) + timeouts([0, 1, 3], 8) + torchrun(0, -6, [1, 2, 3]),
        "crash",
        [5],
    ),
    "an error of a cancelled job": (
        "slurmstepd: error: *** JOB 1 ON n1 CANCELLED AT 2027-01-04T10:00:00 ***\n"
        + traceback("OSError: interrupted", "[rank1]: ")
        + torchrun(1, 1, [0]),
        "unknown",
        [],
    ),
    "spawn on the second node": (
        "n1:50:60 [0] NCCL INFO comm 0x5 rank 8 nranks 16 cudaDev 0 - Init COMPLETE\n"
        "-- Process 1 terminated with the following error:\n" + traceback("ValueError: bad"),
        "crash",
        [9],
    ),
    "Lightning": ("[rank: 2] Child process with PID 5 terminated with code -9. F", "crash", [2]),
    "only the store is gone": (STORE_GONE.format(8) + STORE_GONE.format(9), "unknown", []),
    "a garbled size": (
        traceback("torch.OutOfMemoryError: Tried to allocate more than 1EB memory.", "[rank1]: "),
        "mismatch",
        [],
    ),
    "a restart that ended well": (
        traceback("OSError: x", "[rank1]: ")
        + torchrun(1, 1, [0])
        + "I0104 11:00:00.0 7 api.py:879] [default] worker group successfully finished.\n",
        "healthy",
        [],
    ),
    "an exception that Python ignored": (
        "NCCL version 2.21.5\nException ignored in: <function f>\n" + traceback("TypeError: x"),
        "healthy",
        [],
    ),
}


@pytest.mark.parametrize("name", SHAPES)
def test_shape(tmp_path, name):
    text, *expected = SHAPES[name]
    (tmp_path / "job.log").write_text(text)
    verdict = ncclwatch.analyze(tmp_path / "job.log")
    assert [verdict.kind, verdict.culprits] == expected, verdict


@pytest.mark.parametrize(
    ("text", "place"),
    [
        (
            timeouts([0, 2], 3)
            + "#0 all_reduce from /e/site-packages/torch/distributed/distributed_c10d.py:2806\n"
            + "#1 reduce_loss from /job/train.py:41\n#2 <module> from /job/train.py:90\n",
            "train.py:41 reduce_loss",
        ),
        (
            "ValueError                  Traceback (most recent call last)\nCell In[3], line 2\n"
            "----> 2 fit()\n\nFile ~/job/model.py:17, in fit()\n---> 17 1 / 0\n\nValueError: bad\n",
            "model.py:17 fit",
        ),
    ],
)
def test_the_users_line_is_shown(tmp_path, text, place):
    (tmp_path / "job.log").write_text(text)
    assert place in str(ncclwatch.analyze(tmp_path / "job.log"))


@pytest.mark.parametrize("offset", range(4))
def test_the_sieve_lets_every_keyword_through(offset):
    assert [k for k in KEYWORDS if k not in possible_keywords(" " * offset + k)] == []
