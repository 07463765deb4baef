"""`ncclwatch run`: the command cannot tell, and a failed job ends in its verdict."""

import json
import os
import signal
import subprocess
import sys

import psutil
import pytest

import ncclwatch
from tests.harness import PATIENCE_SECONDS, REPOSITORY, torchrun_command, until

RUN = [sys.executable, "-m", "ncclwatch", "run", "--"]
SCRIPT = REPOSITORY / "tests/jobs/unedited.py"
COUNTS_SIGNALS = """
import signal, sys
got = []
for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
    signal.signal(number, lambda n, _: got.append(n) or print(n, flush=True))
print("ready", flush=True)
sys.stdin.read()
sys.exit(len(got))
"""


def run(*command, **options):
    return subprocess.run(
        [*RUN, *command], capture_output=True, text=True, timeout=3 * PATIENCE_SECONDS, **options
    )


def test_arguments_streams_and_descriptors_pass_through():
    reader, writer = os.pipe()
    script = f"import os, sys; os.write({writer}, b'x'); print(sys.argv[1:], input())"
    done = run(sys.executable, "-c", script, "--", "-h", "a b", "", input="hi", pass_fds=[writer])
    assert (done.returncode, done.stdout, done.stderr) == (0, "['--', '-h', 'a b', ''] hi\n", "")
    assert os.read(reader, 1) == b"x"


@pytest.mark.parametrize(
    ("command", "code"),
    [
        (["sh", "-c", "exit 7"], 7),
        (["sh", "-c", "kill -TERM $$"], -signal.SIGTERM),
        (["sh", "-c", "kill -KILL $$"], -signal.SIGKILL),
        (["no-such-program"], 127),
        ([os.devnull], 126),
        ([], 2),
    ],
)
def test_it_ends_as_the_command_does(command, code):
    done = run(*command)
    assert (done.returncode, len(done.stderr.strip().splitlines())) == (code, 1)


def test_each_signal_reaches_the_command_once():
    streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    command = [*RUN, sys.executable, "-c", COUNTS_SIGNALS]
    with subprocess.Popen(command, start_new_session=True, **streams) as process:
        assert process.stdout.readline() == "ready\n"
        sent = [(os.killpg, signal.SIGINT), (os.kill, signal.SIGTERM), (os.kill, signal.SIGUSR1)]
        for send, number in sent:
            send(process.pid, number)
            assert process.stdout.readline() == f"{number.value}\n"
        process.stdin.close()
        assert process.wait() == len(sent)


def test_a_command_in_a_process_group_of_its_own_still_gets_ctrl_c():
    # A suite that runs in a shell's background passes on an ignored SIGINT.
    heeds = "import signal as s; s.signal(s.SIGINT, s.SIG_DFL); print(flush=True); s.pause()"
    command = [*RUN, "setsid", sys.executable, "-c", heeds]
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as process:
        process.stdout.readline()
        os.killpg(process.pid, signal.SIGINT)
        assert process.wait(PATIENCE_SECONDS) == -signal.SIGINT


def test_killing_it_leaves_nothing_running():
    with subprocess.Popen(
        [*RUN, "sh", "-c", "echo; exec sleep 600"], stdout=subprocess.PIPE
    ) as ours:
        ours.stdout.readline()
        children = psutil.Process(ours.pid).children()
        ours.kill()
    until(lambda: not any(c.is_running() and c.status() != "zombie" for c in children))


def test_a_process_without_torch_sees_no_difference_and_keeps_its_sitecustomize(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("MINE = True")
    script = "import sys, sitecustomize; print(sitecustomize.MINE, sys.path, sorted(sys.modules))"
    command, env = [sys.executable, "-c", script], os.environ | {"PYTHONPATH": str(tmp_path)}
    bare = subprocess.check_output(command, env=env, text=True)
    assert run(*command, env=env).stdout.replace("'__future__', ", "") == bare.replace(
        "'__future__', ", ""
    )


def test_a_process_that_imports_torch_and_is_no_rank_is_left_alone(tmp_path):
    script = "import sys, threading, torch; print(threading.active_count(), *sys.modules)"
    threads, *modules = run(sys.executable, "-c", script).stdout.split()
    assert (threads, "ncclwatch.capture.recorder" in modules) == ("1", False)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("launcher", ["torchrun", "spawn"])
def test_a_hang_ends_in_its_own_verdict(launcher, tmp_path, launch):
    from tests.jobs import harmless

    start = torchrun_command(2) if launcher == "torchrun" else [sys.executable]
    with subprocess.Popen(
        [*RUN, *start, SCRIPT, launcher], stderr=subprocess.PIPE, text=True
    ) as job:
        until(lambda: list(tmp_path.glob("traces/*/*.trace")))
        launch(harmless.plain_job).finish()  # a newer run in the same folder
        last = job.communicate()[1].rpartition("ncclwatch: ")[2]
    assert job.returncode == 1
    assert last.startswith("rank 1 held up 1 rank (straggler)"), last
    assert "unedited.py:12 ask_reward_server" in last
    assert last.splitlines()[-1].startswith("  Full report: ncclwatch analyze ")


def test_the_scripts_own_options_still_count(tmp_path):
    done = run(*torchrun_command(2), SCRIPT, "enables", tmp_path / "own")
    assert (done.returncode, "ncclwatch" in done.stderr) == (0, False), done.stderr
    assert ncclwatch.analyze(tmp_path / "own").summary == "no hang in 2 calls by 2 ranks"
    assert not (tmp_path / "traces").exists()


def test_rays_workers_get_the_hook_and_an_absolute_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NCCLWATCH_DIR", "out")
    env = json.loads(json.dumps(ncclwatch.ray_env(env_vars={"A": "1"}, pip=["b"])))
    assert (env["worker_process_setup_hook"], env["pip"]) == ("ncclwatch.enable", ["b"])
    assert (env["env_vars"]["NCCLWATCH_DIR"], env["env_vars"]["A"]) == (f"{tmp_path}/out", "1")
