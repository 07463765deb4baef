"""A hang under each real launcher and framework. `scripts/test-stacks` runs these."""

import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

import ncclwatch
from ncclwatch.model.frames import own_frames
from tests.harness import REPOSITORY, findings, free_port, functions, sidecars_under, until

pytestmark = pytest.mark.stacks
TOOLS, SCRIPTS = Path(sys.executable).parent, REPOSITORY / "tests/stacks"
RUN = "ncclwatch run --"
MPIRUN = "mpirun --allow-run-as-root --oversubscribe --bind-to none -n 2"
ACCELERATE = "accelerate launch --num_processes 2 --main_process_port {port}"
# The command, and the user's function that the hang is planted in.
STACKS = {
    "torchrun": (
        f"{RUN} torchrun --nproc-per-node=2 --master-port={{port}} {{}}/plain.py",
        "train",
    ),
    "spawn": (f"{RUN} python {{}}/plain.py spawn", "train"),
    "mpirun": (
        f"{RUN} {MPIRUN} python {{}}/plain.py",
        "train",
    ),
    "grpo": (f"{RUN} {ACCELERATE} --multi_gpu {{}}/grpo.py", "reward"),
    "grpo-zero3": (f"{RUN} {ACCELERATE} --use_deepspeed --zero_stage 3 {{}}/grpo.py", "reward"),
    "deepspeed": (
        f"{RUN} deepspeed --num_accelerators 2 --master_port {{port}} {{}}/zero.py",
        "<module>",
    ),
    "lightning": (f"{RUN} python {{}}/fit.py", "training_step"),
    "lightning-notebook": ("python {}/notebook.py", "training_step"),
    "ray": ("python {}/ray_train.py", "train"),
}
SETTINGS = {
    "DS_ACCELERATOR": "cpu",
    "HF_HUB_OFFLINE": "1",
    "WANDB_MODE": "disabled",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "MASTER_ADDR": "127.0.0.1",
    "NCCLWATCH_STALL_SECONDS": "8",
    "OMPI_MCA_btl": "self,vader",
    "TORCH_EXTENSIONS_DIR": str(TOOLS.parent / "extensions"),
}


def patiently(condition, log):
    deadline = time.monotonic() + 600
    while not condition():
        assert time.monotonic() < deadline, log.read_text()
        time.sleep(0.1)


@pytest.fixture
def start(tmp_path):
    started = []

    def start(command):
        port, log = free_port(), tmp_path / "job.log"
        words = [word.format(SCRIPTS, port=port) for word in command.split()]
        env = {"PATH": f"{TOOLS}:{os.environ['PATH']}", "MASTER_PORT": str(port)}
        env |= SETTINGS | {"STUCK_FILE": f"{tmp_path}/stuck"}
        # Through a pipe, which stays open for as long as anything of the job or of ours holds it.
        with log.open("w") as file:
            reader = subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=file)
        streams = {"stdout": reader.stdin, "stderr": subprocess.STDOUT}
        job = psutil.Popen(words, cwd=tmp_path, env=os.environ | env, **streams)
        reader.stdin.close()
        started.extend([job, reader])
        patiently(lambda: (tmp_path / "stuck").exists() or job.poll() is not None, log)
        assert job.poll() is None, log.read_text()
        started.extend(job.children(recursive=True))
        return job, reader, log

    yield start
    for process in started:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def check(verdict, planted_in):
    assert (verdict.kind, verdict.culprits) == ("straggler", [1]), verdict
    stack = own_frames(findings(verdict, "culprit")[0].stack)
    assert functions(stack)[-3:] == [planted_in, "hang_in_rank_1", "ask_reward_server"]


def fail_the_waiter(after):
    """As its watchdog would, so that the launcher cleans up."""
    until(lambda: findings(ncclwatch.analyze(), "culprit") and after())
    psutil.Process(ncclwatch.load().ranks[0].pid).send_signal(6)


@pytest.mark.parametrize("stack", STACKS)
def test_the_right_rank_and_the_users_own_line(stack, start, tmp_path):
    command, planted_in = STACKS[stack]
    job, reader, log = start(command)
    until(lambda: ncclwatch.analyze().kind != "healthy", log.read_text)
    check(ncclwatch.analyze(), planted_in)
    fail_the_waiter(lambda: "rank 1 is holding up 1 rank" in log.read_text())
    if stack == "lightning":  # rank 0 is the launcher, so nobody ends rank 1
        psutil.Process(ncclwatch.load().ranks[1].pid).kill()

    until(lambda: all(rank.ending for rank in ncclwatch.load().ranks.values()), log.read_text)
    ended_at = time.monotonic()
    until(lambda: not sidecars_under(tmp_path))
    patiently(lambda: job.poll() is not None and reader.poll() is not None, log)
    print(f"{stack}: the launcher left {time.monotonic() - ended_at:.1f} s after the ranks")
    assert job.returncode != 0
    check(ncclwatch.analyze(), planted_in)
    if command.startswith(RUN):
        assert log.read_text().rpartition("ncclwatch: ")[2].startswith("rank 1 held up 1 rank")
    runs = [ncclwatch.analyze(run).kind for run in sorted((tmp_path / "traces").iterdir())]
    assert runs == ["healthy"] * (stack == "lightning-notebook") + ["straggler"]


def test_each_attempt_of_an_elastic_job_is_a_run_with_its_own_verdict(start, tmp_path):
    rendezvous = "--rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1"
    job, _, log = start(
        f"{RUN} torchrun --nproc-per-node=2 --max-restarts=1 {rendezvous} {{}}/plain.py"
    )
    for attempt in (1, 2):
        patiently(lambda n=attempt: log.read_text().count("rank 1 is holding up") == n, log)
        fail_the_waiter(lambda: True)
    assert job.wait(120) != 0
    runs = list((tmp_path / "traces").iterdir())
    assert len(runs) == 2
    for run in runs:
        check(ncclwatch.analyze(run), "train")
