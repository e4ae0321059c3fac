"""`--launcher ssh` on two hosts that share neither files nor a clock. The notebook and rank 0 are on the first."""

import re
import shutil
import subprocess
import time
from pathlib import Path

import pytest

from allranks.verbose import FAULTS_VARIABLE
from tests.hosts.host import ENVIRONMENT, TEMP, Host, connect, require
from tests.hosts.notebook import FAULTY, FIXED, SETUP, until

pytestmark = pytest.mark.hosts

ADDRESSES = {"alder": "192.0.2.1", "birch": "192.0.2.2"}
HOURS_AHEAD = 3
SSHD_CONFIG = """
HostKey /run/ssh/key
AuthorizedKeysFile /run/ssh/key.pub
PidFile none
LogLevel ERROR
StrictModes no
PasswordAuthentication no
KbdInteractiveAuthentication no
SetEnv TMPDIR={temp} {faults} {clock}
"""
SSH_CONFIG = """
IdentityFile /run/ssh/key
UserKnownHostsFile /run/ssh/known_hosts
"""


def start(hosts="{'alder': 1, 'birch': 1}"):
    return (
        f'%ranks start 2 --launcher ssh --set "SSHEngineSetLauncher.engines={hosts}" '
        """--set "SSHEngineSetLauncher.ssh_args=['-F', '/run/ssh/config']" """
    )


def real_sleep():
    """Build a library that keeps sleeping from libfaketime, under which Python's `time.sleep` fails with EINVAL."""
    library = Path("/var/cache/allranks-tests/real_sleep.so")
    library.parent.mkdir(parents=True, exist_ok=True)
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, Path(__file__).with_name("real_sleep.c")], check=True)
    return library


@pytest.fixture(scope="module")
def hosts():
    require("sshd", "ssh", "ssh-keygen", "faketime")
    [faketime] = Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1")
    ahead = f"LD_PRELOAD={real_sleep()}:{faketime} FAKETIME=+{HOURS_AHEAD}h FAKETIME_DONT_FAKE_MONOTONIC=1"
    clocks = {"alder": "", "birch": ahead}
    faults = f"{FAULTS_VARIABLE}={ENVIRONMENT[FAULTS_VARIABLE]}"
    with Host("alder") as alder, Host("birch") as birch:
        connect({host: ADDRESSES[host.name] for host in (alder, birch)})
        for host in (alder, birch):
            host.run("mkdir", "/run/ssh", "/run/sshd")
        # One throwaway key serves the user and both hosts. birch does not know alder's name.
        alder.run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", "/run/ssh/key")
        for name in ("/run/ssh/key", "/run/ssh/key.pub"):
            shutil.copy(alder.path(name), birch.path(name))
        alder.path("/run/ssh/known_hosts").write_text("* " + alder.path("/run/ssh/key.pub").read_text())
        alder.path("/run/ssh/config").write_text(SSH_CONFIG)
        with alder.path("/run/hosts").open("a") as names:
            print(ADDRESSES["birch"], "birch", file=names)
        for host in (alder, birch):
            config = SSHD_CONFIG.format(temp=TEMP, faults=faults, clock=clocks[host.name])
            host.path("/run/ssh/sshd_config").write_text(config)
            host.serve("/usr/sbin/sshd", "-D", "-e", "-f", "/run/ssh/sshd_config")
            host.await_port(22)
        yield alder, birch


def assert_nothing_is_left(*hosts):
    for host in hosts:
        until(lambda host=host: not host.pythons())
        assert [name for name in host.litter() if "faketime" not in name] == []


def test_guard_stacks_and_interrupt_work_across_hosts_and_a_lost_host_is_named(hosts):
    alder, birch = hosts
    with alder.notebook() as notebook:
        notebook.run(start())
        said = notebook.run(SETUP + "import socket, time; print(socket.gethostname(), time.time())").output
        places = re.findall(r"\[rank (\d)\] (\w+) ([\d.]+)", said)
        ahead = {(rank, host): round((float(clock) - time.time()) / 3600) for rank, host, clock in places}
        assert ahead == {("0", "alder"): 0, ("1", "birch"): HOURS_AHEAD}
        assert [host.listening() for host in hosts] == [{address} for address in ADDRESSES.values()]

        faulty = notebook.attempt(FAULTY)
        assert faulty.verdict == ("absent", [1], 3)
        assert "[rank 1] 'birch'" in notebook.run('%ranks debug -c "p socket.gethostname()"').output
        assert "stopped before launch" in faulty.output
        assert "total 3.0" in notebook.run(FIXED).output

        notebook.submit("%%allranks --out report\nimport queue\nif rank == 1:\n    queue.Queue().get()\ntotal(x)")
        until(lambda: "Still waiting" in notebook.output)
        notebook.interrupt()
        interrupted = notebook.result()
        assert interrupted.verdict == ("blocked", [1], 4)  # only the stack knows this line
        assert "total 3.0" in notebook.run(FIXED).output

        notebook.submit("%%allranks --timeout 6 --out report\nprint('looping')\nwhile True:\n    float(total(x))")
        until(lambda: "looping" in notebook.output)
        birch.run("ip", "link", "set", "eth0", "down")
        try:
            lost = notebook.result()
            notebook.run("%ranks stop")
        finally:
            birch.run("ip", "link", "set", "eth0", "up")
        assert lost.verdict == ("runtime", [1], 4)
        assert lost.report["summary"] == "rank 1 cannot be reached on host birch"
    assert_nothing_is_left(alder, birch)


def test_a_notebook_that_is_killed_takes_its_ranks_on_other_hosts_with_it(hosts):
    alder, birch = hosts
    with alder.notebook() as notebook:
        notebook.run(start("{'birch': 2}"))
        assert sum("allranks.agent" in command for command in birch.pythons()) == 2
        notebook.kill()
    assert_nothing_is_left(alder, birch)


def test_a_host_that_refuses_the_login_is_named_and_the_other_is_cleared(hosts):
    alder, birch = hosts
    with alder.notebook() as notebook:
        error = notebook.attempt(start("{'birch': 1, 'alder:2222': 1}")).error
    assert error.startswith("AllranksError: No engine could be started on alder.")
    assert "port 2222: Connection refused" in error
    assert_nothing_is_left(alder, birch)
