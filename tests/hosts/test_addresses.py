"""Where a user asks for all interfaces, or has a controller that listens there, our servers still take one address."""

import shutil

import pytest

from tests.hosts.host import Host, connect
from tests.hosts.notebook import FAULTY, FIXED, SETUP, until

pytestmark = pytest.mark.hosts

ADDRESSES = {"alder": "192.0.2.1", "birch": "192.0.2.2"}
FOLDER = ".ipython/profile_default/security"
# ipyparallel's own servers are the user's affair, so these are only the notebook's and its hub's.
OURS = """
import psutil
family = [psutil.Process(), *psutil.Process().children()]
print("ours", {c.laddr.ip for p in family for c in p.net_connections() if c.status == psutil.CONN_LISTEN})
"""


@pytest.fixture
def hosts():
    """To alder its own name means loopback, and it has a second address."""
    with Host("alder") as alder, Host("birch") as birch:
        connect({host: ADDRESSES[host.name] for host in (alder, birch)})
        alder.run("ip", "addr", "add", "198.51.100.1/32", "dev", "lo")
        with birch.path("/run/hosts").open("a") as names:
            print(ADDRESSES["alder"], "alder", file=names)
        yield alder, birch


def test_attached_engines_on_another_host_reach_us_where_they_reach_their_controller(hosts):
    alder, birch = hosts
    alder.serve("sh", "-c", "ipcontroller --ip=0.0.0.0 --ping=200 --usethreads 2> controller.log")
    until(alder.path(f"{FOLDER}/ipcontroller-engine.json").exists)
    until(lambda: "Heartmonitor beating" in alder.path("controller.log").read_text())
    shutil.copy(alder.path(f"{FOLDER}/ipcontroller-engine.json"), birch.path("engine.json"))
    for _ in range(2):
        birch.serve("python", "-m", "ipyparallel.engine", "--file=engine.json", "--log-level=ERROR")
    until(lambda: alder.path("controller.log").read_text().count("Engine Connected") == 2)
    with alder.notebook() as notebook:
        notebook.run("%ranks attach")
        notebook.run(SETUP)
        assert notebook.attempt(FAULTY).verdict == ("absent", [1], 3)
        assert "ours {'192.0.2.1'}" in notebook.run(OURS).output
        assert birch.listening() == {ADDRESSES["birch"]}


def test_all_interfaces_mean_that_of_the_default_route_and_without_one_the_user_must_choose(hosts):
    alder, _ = hosts
    start = "%ranks start 2 --launcher mpi --set Cluster.controller_ip=0.0.0.0"
    with alder.notebook() as notebook:
        error = notebook.attempt(start).error
        assert "198.51.100.1 or 192.0.2.1. Choose one with --set Cluster.controller_ip=ADDRESS." in error
        alder.run("ip", "route", "add", "default", "dev", "eth0")
        notebook.run(start)
        notebook.run(SETUP)
        assert "total 3.0" in notebook.run(FIXED).output
        assert alder.listening() == {ADDRESSES["alder"]}
