"""Start the hub, and hear from it. This is the notebook's end of `allranks.protocol.hub`."""

from __future__ import annotations

import contextlib
import os
import re
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

from allranks.cache import cache_folder
from allranks.cluster.start.options import Options
from allranks.errors import AllranksError
from allranks.protocol.channel import CLOSED, Channel
from allranks.protocol.hub import HubFailed, HubReady, HubReply, RanksJoined, StartHub, StartProcesses
from allranks.protocol.message import WireMessage
from allranks.protocol.version import VERSION
from allranks.verbose import tolerate

_LOG = "hub.log"
_END_SECONDS = 15
_CHATTER = re.compile(r"I\d{4} |WARNING: All log messages")  # of JAX's coordinator


class HubHandle:
    """Owns the hub's process, the cluster's key and its scratch folder. `start_hub` makes one."""

    def __init__(self, options: Options, bind: str = "") -> None:
        self.options = options
        self.key = secrets.token_hex(32)
        self.scratch = _scratch_folder(_may_be_a_batch_job(options))
        ours, theirs = socket.socketpair()
        with theirs, open(self.scratch / _LOG, "wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "allranks.cluster.start.hub"],
                stdin=theirs.fileno(),
                env=os.environ,  # without what an MPI in this process has set from C, on which Open MPI's mpiexec fails
                stdout=log,
                stderr=log,
                start_new_session=True,  # Jupyter interrupts and kills the kernel's whole process group
            )
        self._channel = Channel(ours)
        self._ready: HubReady | None = None
        self._failure = ""
        self._heard = threading.Event()
        self._listener = threading.Thread(target=self._listen, name="allranks hub", daemon=True)
        self._listener.start()
        self._send(StartHub(VERSION, self.key, str(self.scratch), bind))
        self._send(options)

    def wait_until_ready(self) -> HubReady:
        self._heard.wait()
        self.check()
        assert self._ready
        return self._ready

    def check(self) -> None:
        """Raises the hub's error, if it has failed or ended."""
        if self._failure:
            raise AllranksError(self._failure)

    def start_processes(self, port: int) -> None:
        self._send(StartProcesses(port))

    def ranks_joined(self) -> None:
        self._send(RanksJoined())

    def stop(self) -> None:
        with tolerate("wait for the hub to end", OSError, subprocess.TimeoutExpired):
            self._channel.socket.shutdown(socket.SHUT_WR)  # its last log lines may still come
            self._listener.join(_END_SECONDS)  # it hears of the end at once, where a wait with a limit polls
            self._process.wait(timeout=_END_SECONDS)
        self._channel.hang_up()
        self._listener.join()
        self._channel.close()
        shutil.rmtree(self.scratch, ignore_errors=True)

    def _send(self, message: WireMessage) -> None:
        with tolerate("reach the hub", *CLOSED):
            self._channel.send(message)

    def _listen(self) -> None:
        try:
            while True:
                reply = self._channel.receive(HubReply)
                if isinstance(reply, HubReady):
                    self._ready = reply
                elif isinstance(reply, HubFailed):
                    self._failure = reply.text
                self._heard.set()
        except AllranksError as error:
            self._failure = str(error)
        except CLOSED:
            if not self._failure:
                self._failure = f"The cluster's hub ended. Run `%ranks restart`.\n{last_words(self.scratch)}".strip()
        self._heard.set()


_started_ahead: list[HubHandle] = []


def start_hub(options: Options, bind: str = "") -> HubHandle:
    """Return a hub that has begun to start a cluster with these options."""
    if _started_ahead and _started_ahead[-1].options == options:
        return _started_ahead.pop()
    return HubHandle(options, bind)


@contextlib.contextmanager
def hub_started_ahead(options: Options) -> Iterator[None]:
    """Start the hub of a cluster that is to follow, so that it gets ready while the caller imports the rest."""
    _started_ahead.append(HubHandle(options))
    try:
        yield
    finally:
        while _started_ahead:
            _started_ahead.pop().stop()


def last_words(scratch: Path) -> str:
    """The end of what the hub and its commands wrote. Hosts that fail alike say the same, so each line comes once."""
    with contextlib.suppress(OSError):  # the hub removes the folder when it ends
        lines = dict.fromkeys((scratch / _LOG).read_text(errors="replace").splitlines())
        return "\n".join(line for line in lines if not _CHATTER.match(line))[-1500:]
    return ""


def _scratch_folder(may_be_a_batch_job: bool) -> Path:
    """Create the cluster's folder. A batch job writes its log there, so then it must be on a shared file system."""
    parent, variable = None, "TMPDIR"
    if may_be_a_batch_job:
        parent, variable = cache_folder(), "XDG_CACHE_HOME"  # home is usually shared
    try:
        return Path(tempfile.mkdtemp(prefix="allranks-", dir=parent))
    except OSError as error:
        raise AllranksError(f"Cannot create the cluster's folder: {error}. Set {variable} to a writable one.") from None


def _may_be_a_batch_job(options: Options) -> bool:
    if options.launcher is not None:
        return options.launcher == "slurm"
    return bool(options.profile) or "Cluster.engine_launcher_class" in options.settings
