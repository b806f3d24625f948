"""Ray nodes in network namespaces of their own, each with a private /tmp and no route to anywhere else."""

import os
import secrets
import shlex
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

RAY = Path(sys.executable).with_name("ray")
HEAD = "10.213.0.1:6379"


def ip(*arguments):
    return subprocess.run(["ip", *arguments], check=True, capture_output=True, text=True).stdout


class Node:
    def __init__(self, folder, number, token):
        self.name, self.address = f"rlme{os.getpid()}-{number}", f"10.213.0.{number}"
        self.tmp = folder / f"node{number}"  # its /tmp
        (self.tmp / "home").mkdir(parents=True)
        (self.tmp / "home/ray_bootstrap_config.yaml").write_text("{}")
        self.environment = os.environ | {
            "HOME": "/tmp/home",
            "TMPDIR": "/tmp",
            "PYTHONPATH": os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), "/tmp/site"])),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": token,
        }

    def start(self, *flags):
        command = [RAY, "start", "--block", f"--node-ip-address={self.address}", "--num-cpus=1", *flags]
        command += ["--object-store-memory=300000000", "--disable-usage-stats"]
        script = f"mount --bind {shlex.quote(str(self.tmp))} /tmp && mount -t tmpfs none /dev/shm && cd /tmp && "
        script += f"exec {shlex.join(map(str, command))} > ray.log 2>&1"
        inside = ["ip", "netns", "exec", self.name, "unshare", "--mount", "sh", "-c", script]
        self.process, log = subprocess.Popen(inside, env=self.environment), self.tmp / "ray.log"
        deadline = time.monotonic() + 120
        while not (log.exists() and "Ray runtime started" in log.read_text()):
            assert self.process.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.2)

    def launch(self, *command):
        inside = ["nsenter", f"--target={self.process.pid}", "--net", "--mount", "--wd", *map(str, command)]
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.Popen(inside, env=self.environment, **output)

    def take_away(self):
        """As in a power cut: the link goes silent first. Every process in the namespace was started here."""
        with suppress(subprocess.CalledProcessError):
            ip("-n", self.name, "link", "set", "wire", "down")
        while pids := ip("netns", "pids", self.name).split():
            for pid in pids:
                with suppress(psutil.Error):
                    psutil.Process(int(pid)).kill()
            time.sleep(0.1)


@contextmanager
def two_nodes(folder):
    token = secrets.token_hex(16)
    nodes = [Node(folder, number, token) for number in (1, 2)]
    with ExitStack() as stack:
        for node in nodes:
            ip("netns", "add", node.name)
            stack.callback(ip, "netns", "delete", node.name)
            stack.callback(node.take_away)
        ip("-n", nodes[0].name, "link", "add", "wire", "type", "veth", "peer", "name", "wire", "netns", nodes[1].name)
        for node in nodes:
            ip("-n", node.name, "address", "add", f"{node.address}/24", "dev", "wire")
            for link in ("lo", "wire"):
                ip("-n", node.name, "link", "set", link, "up")
        yield nodes
