"""Talk to the RAS service of one process, and to no other.

We connect only to an address on which that process is seen to listen. All processes of a host share the port, also
those of other jobs, and the kernel picks one for each connection. So we ask nothing until the right one has accepted.
"""

from __future__ import annotations

import os
import socket
import time
from collections.abc import Callable

import psutil

from allranks.agent.nccl import answers
from allranks.runtimes.nccl import ras_port
from allranks.trace.entries.nccl import NcclAnswer, NcclProcess, NcclStatus
from allranks.verbose import tolerate

PAUSE_SECONDS = 1.0  # between the two queries
QUERY_SECONDS = 10.0  # NCCL itself gives up 5 s after `_PEER_SECONDS`
_PEER_SECONDS = 2  # for which NCCL waits for a rank
_CONNECTING_SECONDS = 3.0
_GREETING_SECONDS = 0.5  # a process that shares the port may be frozen
_MOST_CONNECTIONS = 200
_MOST_BYTES = 32 << 20

_DEFAULT_PORT = "28028"
_LOOPBACK_OF_ANY = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class RasService:
    """The service in one process. `identity` is how NCCL's answers name that process."""

    def __init__(self, process: psutil.Process, address: tuple[str, int], identity: NcclProcess) -> None:
        self._process, self._address = process, address
        self.identity = identity

    def status(self, pause: Callable[[], object] = lambda: time.sleep(PAUSE_SECONDS)) -> NcclStatus:
        """Query it before and after a pause, since only a count that stays put says anything. Never raises."""
        try:
            first = self._query()
            began = time.monotonic()
            pause()
            second = self._query()
        except TimeoutError:
            return NcclStatus(time.time_ns(), failure="it did not answer in time")
        except ValueError as error:
            return NcclStatus(time.time_ns(), failure=str(error))
        except (OSError, psutil.Error):
            return NcclStatus(time.time_ns(), failure="the connection failed")
        return NcclStatus(time.time_ns(), (first, second), round(time.monotonic() - began, 1))

    def _query(self) -> NcclAnswer:
        deadline = time.monotonic() + QUERY_SECONDS
        with self._connect(min(deadline, time.monotonic() + _CONNECTING_SECONDS)) as connection:
            _exchange(connection, f"TIMEOUT {_PEER_SECONDS}", deadline)
            has_json = _exchange(connection, "SET FORMAT json", deadline).startswith(b"OK")
            data = _exchange(connection, "VERBOSE STATUS", deadline, until_closed=True)
        if has_json:
            return answers.from_json(data, self.identity.pid)
        return answers.from_text(data)

    def _connect(self, deadline: float) -> socket.socket:
        """Return a connection that our process has accepted."""
        for _ in range(_MOST_CONNECTIONS):
            if self._address not in _listening(self._process):
                raise ValueError("it has stopped listening")
            connection = socket.create_connection(_reachable(self._address), timeout=_left(deadline))
            try:
                if self._is_ours(connection, min(deadline, time.monotonic() + _GREETING_SECONDS)):
                    return connection
            except BaseException:
                connection.close()
                raise
            connection.close()
        raise ValueError("only other processes answered on its port")

    def _is_ours(self, connection: socket.socket, deadline: float) -> bool:
        try:
            greeting = _exchange(connection, "CLIENT PROTOCOL 2", deadline)
        except (TimeoutError, ConnectionError):
            return False
        our_end = connection.getsockname()[:2]
        if not any(tuple(each.raddr) == our_end for each in self._process.net_connections("tcp")):
            return False
        if not greeting.startswith(b"SERVER PROTOCOL "):
            raise ValueError("something else listens on its port")
        return True


def find_service(pid: int, own_pid: int | None = None, port: str = "") -> RasService | None:
    """Return a process's service, if it listens where NCCL would.

    `own_pid` is its id within its container. `port` is that of its NCCL_RAS_ADDR, if it has told us: from outside,
    we see only the environment with which it started.
    """
    with tolerate("look for NCCL's RAS service", psutil.Error, OSError):
        process = psutil.Process(pid)
        if os.readlink(f"/proc/{pid}/ns/net") != os.readlink("/proc/self/ns/net"):
            return None  # from here, its address would lead to somebody else
        port = port or ras_port(process.environ()) or _DEFAULT_PORT
        listening = _listening(process)
        hosts = tuple(sorted({host for host, _ in listening} - _LOOPBACK_OF_ANY.keys()))
        for address in listening:
            if str(address[1]) == port:
                return RasService(process, address, NcclProcess(time.time_ns(), own_pid or pid, hosts))
    return None


def _listening(process: psutil.Process) -> list[tuple[str, int]]:
    sockets = process.net_connections("tcp")
    return [(each.laddr[0], each.laddr[1]) for each in sockets if each.laddr and each.status == psutil.CONN_LISTEN]


def _reachable(address: tuple[str, int]) -> tuple[str, int]:
    host, port = address
    return _LOOPBACK_OF_ANY.get(host, host), port


def _exchange(connection: socket.socket, command: str, deadline: float, *, until_closed: bool = False) -> bytes:
    """Send a command, and return the line that answers it or, with `until_closed`, all that follows."""
    connection.settimeout(_left(deadline))
    connection.sendall(f"{command}\n".encode())
    data = bytearray()
    while until_closed or not data.endswith(b"\n"):
        connection.settimeout(_left(deadline))
        part = connection.recv(1 << 16)
        if not part:
            break
        data += part
        if len(data) > _MOST_BYTES:
            raise ValueError("its answer is too long")
    return bytes(data)


def _left(deadline: float) -> float:
    seconds = deadline - time.monotonic()
    if seconds <= 0:
        raise TimeoutError
    return seconds
