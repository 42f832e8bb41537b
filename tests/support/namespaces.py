"""Hosts in network namespaces, each with its own address, on a bridge in a further namespace. No route leads out."""

import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest

from flows.cluster.connect import EMBEDDED
from flows.process.environment import LOOPBACK, TELEMETRY_OFF, home_for_ray
from tests.support.processes import BIN, Command

RAY_PORT = 6379


def sh(*words, text=None):
    subprocess.run(list(map(str, words)), input=text, text=True, check=True, capture_output=True, timeout=60)


class Hosts:
    def __init__(self, count):
        if os.geteuid() or not all(map(shutil.which, ("ip", "nft", "unshare"))):
            pytest.skip("network namespaces need root, iproute2 and nftables")
        prefix = f"rota-{secrets.token_hex(3)}"
        self.switch, self.names = f"{prefix}-switch", [f"{prefix}-{index}" for index in range(count)]
        self.addresses = [f"192.0.2.{index + 1}" for index in range(count)]  # reserved for documentation
        self.address = f"{self.addresses[0]}:{RAY_PORT}"
        self._stack = ExitStack()

    def __enter__(self):
        with ExitStack() as stack:
            self._folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))  # short, for sockets
            for name in (self.switch, *self.names):
                try:
                    sh("ip", "netns", "add", name)
                except subprocess.CalledProcessError as error:
                    pytest.skip(f"network namespaces cannot be made here: {error.stderr}")
                stack.callback(sh, "ip", "netns", "delete", name)
            self._wire()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def start_ray(self, cpus, hidden=None):
        """`hidden` maps a host to a folder that it sees empty, as if it were not shared."""
        for host, address in enumerate(self.addresses):
            head = ["--head", f"--port={RAY_PORT}", "--include-dashboard=false"]
            command = [BIN / "ray", "start", "--block", f"--node-ip-address={address}", f"--num-cpus={cpus}"]
            command += ["--object-store-memory=100000000", *([f"--address={self.address}"] if host else head)]
            if folder := (hidden or {}).get(host):  # `ip netns exec` has made a mount namespace too
                command = ["sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', folder, *command]
            node = self._stack.enter_context(self._command(host, command, self._folder / f"ray-{host}.log"))
            node.until_it_says("Ray runtime started")

    def start_prefect(self):
        """On the first host's own loopback, where runs look for a server before they start one."""
        command = [sys.executable, "-m", "flows.serve"]
        self._stack.enter_context(self._command(0, command, self._folder / "serve.log")).until_it_says("Rota is ready")

    def rota(self, module, *arguments, log):
        """A command on the first host, joined to the cluster."""
        command = [sys.executable, "-m", f"flows.{module}", f"cluster.address={self.address}", *arguments]
        return self._command(0, command, log)

    def shell(self, host, script, log):
        """A user's shell, in which nothing is set up for Ray. What it starts lasts until the hosts end."""
        unset = dict.fromkeys(name for name in (*os.environ, *EMBEDDED, *TELEMETRY_OFF) if name.startswith("RAY_"))
        env = {**unset, "RAY_TMPDIR": str(self._folder), "PATH": f"{BIN}:{os.environ['PATH']}"}
        shell = self._command(host, ["bash", "-ec", f"{script}\necho 'All done'; exec sleep infinity"], log, env)
        self._stack.enter_context(shell).until_it_says("All done")
        return shell.output

    def lose(self, host, percent):
        """The switch drops this share of the packets to and from the host. 0 fixes it."""
        sides = ("iifname", "oifname") if percent else ()
        self.filter(*(f'{side} "port{host}" numgen random mod 100 < {percent}' for side in sides))

    def filter(self, *matches):
        """The switch drops what one of these nftables expressions matches, and nothing else."""
        rules = "".join(f"{match} drop; " for match in matches)
        table = f"table bridge faults {{ chain forward {{ type filter hook forward priority 0; {rules}}}; }}"
        sh("ip", "netns", "exec", self.switch, "nft", "-f", "-", text=f"flush ruleset\n{table}\n")

    def _wire(self):
        sh("ip", "-n", self.switch, "link", "add", "name", "switch", "up", "type", "bridge")
        for host, name in enumerate(self.names):
            # One segment a packet, as on a wire. Otherwise a drop would take 64 KiB at once.
            peer = ["peer", "name", "eth0", "netns", name, "gso_max_segs", 1]
            sh("ip", "-n", self.switch, "link", "add", "name", f"port{host}", "type", "veth", *peer)
            sh("ip", "-n", self.switch, "link", "set", "dev", f"port{host}", "master", "switch", "up")
            sh("ip", "-n", name, "address", "add", f"{self.addresses[host]}/24", "dev", "eth0")
            for device in ("lo", "eth0"):
                sh("ip", "-n", name, "link", "set", "dev", device, "up")

    def _command(self, host, command, log, more=None):
        env = {
            **dict.fromkeys(LOOPBACK),
            **EMBEDDED,
            **TELEMETRY_OFF,
            **home_for_ray(self._folder / "home"),
            "RAY_AUTH_MODE": None,
            "RAY_TMPDIR": str(self._folder),
            "HF_HOME": os.environ.get("HF_HOME", str(Path.home() / ".cache" / "huggingface")),
            **(more or {}),
        }
        named = ["unshare", "--uts", "sh", "-c", f'hostname host{host} && exec "$@"', "sh"]
        return Command(["ip", "netns", "exec", self.names[host], *named, *command], log, env, log.parent)
