"""One hang of a tensor times data parallel job, at any size, as traces and as dumps.

The ranks take turns in the two groups, from 20 call sites that are 40 frames deep. Each has its own
times, and each host its own clock. Rank 5 never makes the last two calls.
"""

import pickle
import zlib

import numpy as np

from ncclwatch.model.ops import DTYPES, OP_CODES, Awaited, State
from ncclwatch.trace.header import SLOT_SIZE, Pulse
from ncclwatch.trace.notes import Note, content_id, encode
from ncclwatch.trace.slots import OUTCOME_OFFSET, SLOT
from ncclwatch.trace.snapshot import Snapshot

WIDTH, SITES, DEPTH, CULPRIT = 8, 20, 40, 5
VERDICT = f"rank {CULPRIT} "
BEGAN_NS, CALL_NS, HANG_NS = 1_800_000_000 * 10**9, 10**7, 500 * 10**9
STACKS = [
    [
        (f"/job/model/layer{n}.py", f"forward_{n}", 10 * n + (site if n > 30 else 0))
        for n in range(DEPTH)
    ]
    for site in range(SITES)
]


def groups_of(rank, size):
    """The world's, then its tensor group's and its data group's name, label and members."""
    first = rank - rank % WIDTH
    return [
        ("0", "default_pg", range(size)),
        (str(1 + WIDTH + rank // WIDTH), "mesh_tp", range(first, first + WIDTH)),
        (str(1 + rank % WIDTH), "mesh_dp", range(rank % WIDTH, size, WIDTH)),
    ]


def history(rank, calls):
    """When it issued each of its calls, and how many of them finished."""
    count = calls - (rank < WIDTH) - (rank == CULPRIT)
    jitter = np.random.default_rng(rank).integers(0, CALL_NS // 4, count)
    return BEGAN_NS + CALL_NS * np.arange(count) + jitter, count - (rank != CULPRIT)


def write_traces(folder, size, calls):
    folder.mkdir()
    payloads = list(map(encode, STACKS))
    stacks = {(Note.STACK, content_id(payload)): payload for payload in payloads}
    for rank in range(size):
        skew_ns = rank // WIDTH * 7 % 100 * 10**8
        slots = _slots(*history(rank, calls), skew_ns, [key[1] for key in stacks])
        now_ns = BEGAN_NS + calls * CALL_NS + HANG_NS + skew_ns
        notes = {key: encode(note) for key, note in _notes(rank, size, now_ns / 1e9).items()}
        snapshot = Snapshot(BEGAN_NS + skew_ns, Pulse(now_ns, now_ns), slots, notes | stacks)
        (folder / f"rank{rank}.trace").write_bytes(snapshot.pack())


def _slots(issued_ns, finished, skew_ns, stack_ids):
    slots, place = np.zeros(len(issued_ns), SLOT), np.arange(len(issued_ns))
    is_over = place < finished
    slots["index"] = slots["outcome_index"] = place + 1
    slots["seq"] = slots["provisional_seq"] = place // 2 + 1
    slots["issued_ns"] = slots["blocked_ns"] = issued_ns + skew_ns
    slots["finished_ns"] = is_over * (issued_ns + skew_ns + CALL_NS // 2)
    slots["numel_in"] = slots["numel_out"] = 1024 * (1 + place % SITES)
    slots["stack"] = np.array(stack_ids, np.uint64)[place % SITES]
    slots["group"], slots["state"] = 2 + place % 2, np.where(is_over, State.FINISHED, State.PENDING)
    slots["op"], slots["dtype"] = OP_CODES["allreduce_"], DTYPES.index("float32")
    slots["thread"], slots["peer"], slots["reduce_op"], slots["awaited"] = 1, -1, 1, Awaited.AT_ONCE
    halves = slots.view(np.uint8).reshape(-1, SLOT_SIZE)
    slots["issue_crc"] = list(map(zlib.crc32, halves[:, : OUTCOME_OFFSET - 4]))
    slots["outcome_crc"] = list(map(zlib.crc32, halves[:, OUTCOME_OFFSET:-4]))
    return slots.tobytes()


def _notes(rank, size, now):
    process = {"rank": rank, "world_size": size, "run": "run", "host": f"node{rank // WIDTH}"}
    thread = {"ident": 1, "name": "MainThread", "stack": STACKS[rank == CULPRIT]}
    notes = {
        (Note.PROCESS, 0): process | {"pid": 1000 + rank, "script": None, "stall_seconds": 30},
        (Note.THREAD, 1): "MainThread",
        (Note.OBSERVATION, 0): {"at": now, "state": "S"},
        (Note.SAMPLE, 0): {"at": now - 1, "cpu": 0.0, "threads": [thread]},
    }
    for number, (name, label, members) in enumerate(groups_of(rank, size), 1):
        notes[Note.GROUP, number] = {
            "name": name,
            "description": label,
            "backend": "gloo",
            "progress": "host",
            "members": [[members.start, members.stop, members.step]],
            "timeout": 600,
            "first_seq": 0,
            "exact_collectives": True,
            "exact_sends": True,
            "generation": 0,
            "incarnation": 0,
            "destroyed_at": None,
        }
    return notes


def write_dumps(folder, size, calls):
    """As NCCL's Flight Recorder pickles them, with one object for each distinct frame."""
    folder.mkdir()
    frames = {f: {"name": f[1], "filename": f[0], "line": f[2]} for stack in STACKS for f in stack}
    for rank in range(size):
        groups, (issued_ns, finished) = groups_of(rank, size), history(rank, calls)
        entries = [
            _entry(place, at, groups[1 + place % 2][:2], place < finished)
            | {"frames": [frames[frame] for frame in reversed(STACKS[place % SITES])]}
            for place, at in enumerate(issued_ns.tolist())
        ]
        dump = {"version": "2.10", "entries": entries, "pg_status": {}, "pg_config": {}}
        for number, (name, label, members) in enumerate(groups):
            dump["pg_config"][name] = {"name": name, "desc": label, "ranks": str(list(members))}
            if own := entries[number - 1 :: 2] * bool(number):
                done = len(own) - (own[-1]["state"] != "completed")
                counts = {"enqueued": len(own), "started": -1, "completed": done}
                dump["pg_status"][str(number)] = {
                    f"last_{k}_collective": n for k, n in counts.items()
                }
        (folder / f"dump-{rank}").write_bytes(pickle.dumps(dump, protocol=2))


def _entry(place, created_ns, group, is_over):
    numel, seq = 1024 * (1 + place % SITES), place // 2 + 1
    return {
        "record_id": place,
        "pg_id": 1 + place % 2,
        "process_group": group,
        "thread_name": "python",
        "thread_id": "1",
        "collective_seq_id": seq,
        "p2p_seq_id": 0,
        "op_id": seq,
        "profiling_name": "nccl:all_reduce",
        "time_created_ns": created_ns,
        "input_sizes": [[numel]],
        "input_dtypes": ["Float"],
        "output_sizes": [[numel]],
        "output_dtypes": ["Float"],
        "state": "completed" if is_over else "scheduled",
        "time_discovered_started_ns": None,
        "time_discovered_completed_ns": created_ns + CALL_NS // 2 if is_over else None,
        "retired": is_over,
        "timeout_ms": 600000,
        "is_p2p": False,
    }
