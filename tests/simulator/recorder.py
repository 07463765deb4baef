"""What NCCL's Flight Recorder would have dumped of a run."""

from collections import Counter
from math import inf as NEVER

NAMES = {"all_gather": "_all_gather_base", "reduce_scatter": "_reduce_scatter_base"}
NAMES["barrier"] = "all_reduce_barrier"
DTYPES = {"float32": "Float", "int32": "Int", None: "Float"}


def dump_of(machine, rank, *, size=2000, only_active=False, batched=False):
    """With `batched`, overlapping sends and receives share one `batch_isend_irecv`."""
    groups, works = machine.program.groups, machine.hosts[rank].works
    own = [group for group, members in enumerate(groups) if rank in members]
    entries, statuses, counts, batch = [], {}, Counter(), []
    for work, following in zip(works, [*works[1:], None], strict=True):
        call, group = work.call, work.call.group
        counts[group, call.is_transfer] += not batch
        entry = {
            "pg_id": own.index(group),
            "process_group": (str(group), "undefined" if group else "default_pg"),
            "collective_seq_id": counts[group, False],
            "p2p_seq_id": counts[group, True],
            "profiling_name": _name(call, groups[group], rank),
            "time_created_ns": int((1.7e9 + work.issued) * 1e9),
            "input_sizes": [[call.numel]],
            "output_sizes": [[call.numel_out]],
            "input_dtypes": [DTYPES[call.dtype]],
            "timeout_ms": 600_000,
            "frames": [{"name": "step", "filename": "/job/train.py", "line": call.line}],
        }
        if batched and call.is_transfer and call.overlaps:
            batch.append(work)
            entries.append(entry | {"state": "scheduled", "retired": False})
            if len(batch) < 2 and following:
                continue
            entry = entry | {"profiling_name": "nccl:coalesced", "input_sizes": []}
        is_over = all(one.ended < NEVER for one in batch or [work])
        entries.append(
            entry | {"state": "completed" if is_over else "scheduled", "retired": is_over}
        )
        status = statuses.setdefault(str(own.index(group)), {"last_completed_collective": -1})
        status["last_enqueued_collective"] = counts[group, call.is_transfer]
        if is_over:
            status["last_completed_collective"] = counts[group, call.is_transfer]
        batch = []
    kept = [entry | {"record_id": number} for number, entry in enumerate(entries)][-size:]
    used = [group for group in own if str(own.index(group)) in statuses]
    return {
        "version": "2.10",
        "pg_config": {str(g): {"name": str(g), "ranks": str(list(groups[g]))} for g in used},
        "pg_status": statuses,
        "entries": [entry for entry in kept if not (only_active and entry["retired"])],
    }


def _name(call, members, rank):
    if not call.is_transfer:
        return f"nccl:{NAMES.get(call.op, call.op)}"
    arrow = "->" if call.op == "send" else "<-"
    return f"nccl:{call.op} {members.index(rank)}{arrow}{members.index(call.peer)}"
