"""Hosts on one machine: a network namespace each, joined by a switch that has no way out."""

import json
import os
import shutil
import subprocess
from contextlib import ExitStack

import pytest


def ip(arguments):
    return subprocess.run(["ip", *arguments.split()], check=True, stdout=subprocess.PIPE).stdout


class Network(ExitStack):
    """A host's name is its address. This process gets a port on the switch too, as the client."""

    def __init__(self, hosts):
        super().__init__()
        if os.geteuid() or not shutil.which("ip"):
            pytest.skip("network namespaces need root and iproute2")
        self.prefix = f"sf{os.getpid()}-"
        subnet = f"198.18.{os.getpid() % 256}"  # a range that is set aside for tests
        self.hosts = [f"{subnet}.{number}" for number in range(1, hosts + 1)]
        with ExitStack() as undo:
            for name in ("switch", *self.hosts):
                ip(f"netns add {self.prefix}{name}")
                undo.callback(ip, f"netns delete {self.prefix}{name}")
            self._switch("link add switch up type bridge")
            for host in self.hosts:
                self._wire(f"-n {self.prefix}{host}", "eth0", host)
                ip(f"-n {self.prefix}{host} link set lo up")
            self._wire("", f"{self.prefix}up", f"{subnet}.254")
            undo.callback(ip, f"link delete {self.prefix}up")
            self.push(undo.pop_all())

    def on(self, host, command, names):
        """The command, on that host, with the file `names` as its /etc/hosts."""
        script = 'mount --bind "$0" /etc/hosts && exec "$@"'  # `ip netns exec` gives it mounts of its own
        return ["ip", "netns", "exec", self.prefix + host, "sh", "-c", script, str(names), *command]

    def cut(self, host):
        """Packets vanish, and neither end is told."""
        self._switch(f"link set {self._port(host)} nomaster")

    def mend(self, host):
        self._switch(f"link set {self._port(host)} master switch")

    def received_bytes(self, host):
        return json.loads(ip(f"-n {self.prefix}{host} -json -statistics link show eth0"))[0]["stats64"]["rx"]["bytes"]

    def _wire(self, where, device, address):
        ip(f"{where} link add {device} type veth peer name {self._port(address)} netns {self.prefix}switch")
        ip(f"{where} address add {address}/24 dev {device}")
        ip(f"{where} link set {device} up")
        self._switch(f"link set {self._port(address)} master switch up")

    def _switch(self, arguments):
        ip(f"-n {self.prefix}switch {arguments}")

    @staticmethod
    def _port(address):
        return f"port{address.rpartition('.')[2]}"
