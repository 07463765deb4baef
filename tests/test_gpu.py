"""Real NCCL."""

import pytest
import torch
import torch.distributed as dist

import ncclwatch
from ncclwatch.model.ops import State
from tests.harness import findings, functions, torchrun

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(
        not (torch.cuda.is_available() and dist.is_nccl_available()), reason="needs a GPU and NCCL"
    ),
]


def test_broadcast_hang_on_nccl():
    log = torchrun("tests.jobs.nccl_broadcast", ranks=3)
    live = log.index("ncclwatch: rank 0 is holding up 2 ranks")
    assert live < log.index("SeqNum=4, OpType=BROADCAST, NumelIn=112")

    verdict = ncclwatch.analyze()
    assert (verdict.kind, verdict.culprits) == ("straggler", [0])
    assert "generate" in functions(findings(verdict, "culprit")[0].stack)
    assert "broadcast #4 (default_pg, root 0, 112 x int64)" in findings(verdict, "waiter")[0].text
    waiter = ncclwatch.load().ranks[1]
    assert [call.state for call in waiter.calls] == [State.FINISHED] * 3 + [State.PENDING] * 2
