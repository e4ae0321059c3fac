"""A made-up host: namespaces with their own network, name, processes and home. None is linked to the real network."""

import contextlib
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import Any

import psutil

from allranks.verbose import FAULTS_VARIABLE
from tests.hosts.notebook import Notebook, until

HOME, TEMP = "/run/home", "/run/tmp"
ENVIRONMENT = {
    "PATH": f"{sysconfig.get_path('scripts')}:/usr/sbin:/usr/bin:/sbin:/bin",
    "HOME": HOME,
    "TMPDIR": TEMP,
    "JAX_PLATFORMS": "cpu",
    "LANG": "C.UTF-8",
} | {name: os.environ[name] for name in ["PYTHONPATH", FAULTS_VARIABLE] if name in os.environ}

# The first process reaps orphans, and takes all others with it when its stdin closes, even if pytest is killed.
_BOOT = f"""
set -e
hostname "$0"
ip link set lo up
mount -t tmpfs tmpfs /run
mount -t tmpfs tmpfs /dev/shm
mkdir -m 755 {HOME}
test -z "$2" || mount --bind "$2" {HOME}
mkdir -m 1777 {TEMP}
printf '127.0.0.1 localhost\\n%s %s\\n' "$1" "$0" > /run/hosts
sed 's|:/root:|:{HOME}:|' /etc/passwd > /run/passwd
echo 'root:*:::::::' > /run/shadow
for file in hosts passwd shadow; do mount --bind /run/$file /etc/$file; done
echo up
exec env --ignore-signal=CHLD cat
"""


def require(*programs: str) -> None:
    """Fail, and never skip, unless we are root and have these programs."""
    assert os.geteuid() == 0, "These tests create namespaces, so they need root."
    missing = [name for name in programs if not shutil.which(name, path=ENVIRONMENT["PATH"])]
    assert not missing, f"{missing} must be installed: .ci/run lists the packages."


class Host(contextlib.AbstractContextManager):
    def __init__(self, name: str, resolves_to: str = "127.0.1.1", home: Path | None = None) -> None:
        """By default its own name means loopback to it, as on Debian and Ubuntu. Hosts may share a `home`."""
        require("unshare", "nsenter", "ip")
        self.name = name
        self._daemons: list[subprocess.Popen] = []
        unshare = ["unshare", "--net", "--uts", "--ipc", "--pid", "--mount-proc", "--kill-child"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        boot = ["sh", "-c", _BOOT, name, resolves_to, home or ""]
        self._holder = subprocess.Popen([*unshare, *boot], env=ENVIRONMENT, **pipes)
        assert self._holder.stdout.readline() == b"up\n"
        self.pid = psutil.Process(self._holder.pid).children()[0].pid

    def path(self, name: str) -> Path:
        """A file of the host, by default in its home, as the tests reach it."""
        return Path(f"/proc/{self.pid}/root{Path(HOME, name)}")

    def enter(self, *command: str) -> list[str]:
        """The command line that runs a command on the host."""
        namespaces = ["--net", "--uts", "--ipc", "--pid", "--mount"]
        return ["nsenter", "--target", str(self.pid), *namespaces, "env", f"--chdir={HOME}", *command]

    def run(self, *command: str, status: int = 0) -> str:
        """Run a command on the host, check its exit status, and return its stdout."""
        options: dict[str, Any] = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "timeout": 100}
        result = subprocess.run(self.enter(*command), env=ENVIRONMENT, **options)
        assert result.returncode == status, result.stdout + result.stderr
        return result.stdout

    def serve(self, *command: str) -> None:
        """Start a daemon that stays in the foreground, and lives as long as the host."""
        self._daemons.append(subprocess.Popen(self.enter(*command), env=ENVIRONMENT, stdin=subprocess.DEVNULL))

    def await_port(self, port: int) -> None:
        until(lambda: self.run("ss", "-Hltn", f"sport = {port}"))

    def listening(self) -> set[str]:
        """The addresses on which Python processes listen, but for loopback, which ipyparallel uses within a host."""
        listing = self.run("ss", "-Hltnp").splitlines()
        lines = [line for line in listing if '"python' in line and '"mpiexec"' not in line]  # ranks inherit its socket
        found = {line.split()[3].rpartition(":")[0].strip("[]").removeprefix("::ffff:") for line in lines}
        return found - {"127.0.0.1"}

    def notebook(self, *python: str) -> Notebook:
        return Notebook(self.enter(*(python or [sys.executable])), env=ENVIRONMENT)

    def pythons(self) -> list[str]:
        """The command lines of all that could be a notebook, hub, controller, rank or agent."""
        return [
            " ".join(process.info["cmdline"])[:200]
            for process in psutil.process_iter(["cmdline"])
            if _pid_namespace(process.pid) == _pid_namespace(self.pid)
            if any("python" in word for word in process.info["cmdline"] or [])
        ]

    def litter(self) -> list[str]:
        """What a cluster has left in the host's temporary and cache folders. The compiled shim is meant to stay."""
        folders = [self.path(TEMP), self.path("/dev/shm"), self.path(".cache/allranks")]
        return [path.name for folder in folders for path in folder.glob("*") if path.suffix != ".so"]

    def __exit__(self, *exception: object) -> None:
        self._holder.communicate()
        for daemon in self._daemons:
            daemon.wait()


def connect(addresses: dict[Host, str]) -> None:
    """Lay a cable between two hosts."""
    first, second = addresses
    cable = f"ip link add name eth0 netns {first.pid} type veth peer name eth0 netns {second.pid}"
    subprocess.run(["unshare", "--net", *cable.split()], env=ENVIRONMENT, check=True)
    for host, address in addresses.items():
        host.run("sh", "-ec", f"ip addr add {address}/24 dev eth0; ip link set eth0 up")


def _pid_namespace(pid: int) -> str | None:
    with contextlib.suppress(OSError):
        return os.readlink(f"/proc/{pid}/ns/pid")
    return None
