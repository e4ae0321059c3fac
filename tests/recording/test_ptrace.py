"""The agent's permission to read its rank, and MPI's to copy between ranks, under Yama."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from allranks.agent import ptrace

# Yama does not restrict a process that has CAP_SYS_PTRACE.
IS_RESTRICTED = ptrace._SCOPE.exists() and ptrace._SCOPE.read_text().strip() == "1" and os.getuid() != 0

ORDERS = """
import ctypes, os, subprocess, sys
from allranks.agent.ptrace import allow_reading_by
READ = "read _; exec 2>/dev/null </proc/$PPID/mem; echo yes"
agent, peer = (subprocess.Popen(["sh", "-c", READ], stdin=subprocess.PIPE, stdout=subprocess.PIPE) for _ in range(2))
for step in sys.argv[1:]:
    if step == "agent":
        allow_reading_by(agent.pid)
    else:  # as Open MPI and UCX do
        ctypes.CDLL(None).prctl(0x59616D61, ctypes.c_ulong(-1), 0, 0, 0)
print(bool(agent.communicate(b"\\n")[0]), bool(peer.communicate(b"\\n")[0]))
"""


@pytest.mark.skipif(not IS_RESTRICTED, reason="needs kernel.yama.ptrace_scope=1, and a user other than root")
@pytest.mark.parametrize(
    ("order", "may_read"),
    [("", "False False"), ("agent", "True False"), ("mpi agent", "True True"), ("agent mpi", "True True")],
)
def test_the_agent_and_mpis_peers_may_read_in_any_order(order, may_read):
    result = subprocess.run([sys.executable, "-c", ORDERS, *order.split()], capture_output=True, text=True)
    assert result.stdout.strip() == may_read, result.stderr


@pytest.mark.skipif(ptrace._SCOPE.exists(), reason="with Yama, the test above runs in its place")
def test_a_process_that_others_may_read_keeps_its_ptracer(tmp_path, monkeypatch):
    """Without Yama a process can be read, as it can under Yama once MPI has started."""
    calls = []
    (tmp_path / "scope").write_text("1\n")
    monkeypatch.setattr(ptrace, "_SCOPE", tmp_path / "scope")
    monkeypatch.setattr(ptrace.ctypes, "CDLL", lambda _: SimpleNamespace(prctl=lambda *words: calls.append(words)))
    ptrace.allow_reading_by(4711)
    assert calls == []
    monkeypatch.setattr(ptrace, "_others_may_read", lambda: False)
    ptrace.allow_reading_by(4711)
    assert [ptracer.value for _, ptracer, *_ in calls] == [4711]
