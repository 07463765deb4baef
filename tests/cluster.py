"""Hosts on one machine: a network namespace, a name, a clock and folders for each."""

import os
import subprocess
from contextlib import suppress

import psutil

from tests.harness import RunningJob, sidecars_under

RANKS_PER_NODE = 2
SKEWS = (0, 400, -250)


def ip(*words):
    subprocess.run(["ip", *words], check=True, capture_output=True)


def can_make_hosts():
    try:
        ip("netns", "add", name := f"nw-probe-{os.getpid()}")
    except (OSError, subprocess.CalledProcessError):
        return False
    ip("netns", "delete", name)
    return True


class Cluster:
    """Its switch has a namespace too, so nothing of it touches the machine's own network."""

    def __init__(self, zygote, folder):
        self.zygote, self.folder = zygote, folder
        self.switch, self.spaces, self.nodes = f"nw-{os.urandom(4).hex()}", [], []
        self._add_space(self.switch)
        ip("-n", self.switch, "link", "add", "switch", "up", "type", "bridge")

    def start(self, program, *args, nodes=2, shared=False, **environment):
        (clock := self.folder / "clock").mkdir()
        (clock / "sitecustomize.py").write_text("from tests.jobs.hosts import skew\nskew()\n")
        for node in range(nodes):
            self._add_space(space := f"{self.switch}-{node}")
            peer = ["peer", "name", "wire", "netns", space]
            ip("-n", self.switch, "link", "add", f"port{node}", "type", "veth", *peer)
            ip("-n", self.switch, "link", "set", f"port{node}", "up", "master", "switch")
            ip("-n", space, "address", "add", f"10.9.0.{node + 1}/24", "dev", "wire")
            for device in ("wire", "lo"):
                ip("-n", space, "link", "set", device, "up")
        for node, home in enumerate(self.folder / f"node{node}" for node in range(nodes)):
            home.mkdir()
            env = {
                "NCCLWATCH_DIR": f"{self.folder if shared else home}/traces",
                "NCCLWATCH_SPOOL_DIR": f"{home}/spool",
                "GLOO_SOCKET_IFNAME": "wire",
                "MASTER_ADDR": "10.9.0.1",
                "MASTER_PORT": "29500",
                "SKEW": str(SKEWS[node]),
            }
            place = [f"{self.switch}-{node}", node, nodes * RANKS_PER_NODE, str(clock)]
            job = RunningJob(
                self.zygote,
                home / "job",
                program,
                [place, *args],
                RANKS_PER_NODE,
                env | environment,
            )
            self.nodes.append(job)
        for rank in range(nodes * RANKS_PER_NODE):
            self.nodes[rank // RANKS_PER_NODE].result(rank)
        return self.nodes

    def release(self, name="release"):
        for job in self.nodes:
            job.release(name)

    def unplug(self, node):
        ip("-n", self.switch, "link", "set", f"port{node}", "nomaster")

    def lose(self, node):
        self.unplug(node)
        self._kill_sidecars(self.folder / f"node{node}")
        self.nodes[node].kill()

    def close(self):
        for job in self.nodes:
            job.kill()
        self._kill_sidecars(self.folder)
        for space in self.spaces:
            ip("netns", "delete", space)

    def _add_space(self, name):
        ip("netns", "add", name)
        self.spaces.append(name)

    @staticmethod
    def _kill_sidecars(folder):
        for sidecar in sidecars_under(folder):
            with suppress(psutil.NoSuchProcess):
                for process in [*sidecar.children(), sidecar]:
                    process.kill()
