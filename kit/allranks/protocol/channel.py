"""Links between our own processes: authenticated TCP between hosts, and socket pairs between parent and child.

They carry the typed messages of `allranks.protocol` as JSON, never as pickles.
"""

from __future__ import annotations

import contextlib
import logging
import math
import os
import select
import socket
import struct
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

from allranks.errors import AllranksError
from allranks.protocol.message import SAME_VERSION, LogLine, WireMessage, decode, encode
from allranks.protocol.rank import Address
from allranks.verbose import logger, tolerate

LOOPBACK = "127.0.0.1"
CLOSED = (EOFError, OSError)
HANDSHAKE_SECONDS = 60.0

_LENGTH = struct.Struct("!I")
_NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)  # the user's program may have made that signal fatal
_UNREACHABLE_MILLISECONDS = 600_000
_RETRY_SECONDS = 0.1

M = TypeVar("M", bound=WireMessage)


class Channel:
    """One end of a link. Any thread may send, and one thread receives. Both raise one of CLOSED at its end."""

    def __init__(self, sock: socket.socket) -> None:
        sock.settimeout(None)
        self.socket = sock
        self._sending = threading.Lock()

    @classmethod
    def inherited(cls, fd: int) -> Channel:
        return cls(socket.socket(fileno=fd))

    def send(self, message: WireMessage, *attachments: bytes) -> None:
        """Send a message. The receiver must take each attachment next, with `recv_bytes`."""
        self.send_bytes(encode(message), *attachments)

    def receive(self, expected: type[M]) -> M:
        """Wait for the next message. Log lines that come before it go to this process's log."""
        message = decode(self.recv_bytes())
        while isinstance(message, LogLine):
            logger.debug("%s", message.text, extra={"forwarded": True})
            message = decode(self.recv_bytes())
        if not isinstance(message, expected):
            raise AllranksError(f"{type(message).__name__} arrived in place of {expected.__name__}. {SAME_VERSION}")
        return message

    def has_data(self, seconds: float = 0) -> bool:
        """Whether something arrives in time, if only the end of the link."""
        poller = select.poll()
        try:
            poller.register(self.socket, select.POLLIN)
        except ValueError:  # this end is closed
            return False
        if seconds == math.inf:
            return bool(poller.poll())
        return bool(poller.poll(min(seconds * 1000, 2**31 - 1)))

    def hang_up(self) -> None:
        """Wake whichever thread reads from this channel, on both ends."""
        with contextlib.suppress(OSError):  # the link has ended already
            self.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.socket.close()

    # These two have the names that multiprocessing's handshake calls.

    def send_bytes(self, *blocks: bytes) -> None:
        parts = []
        for data in blocks:
            parts += [_LENGTH.pack(len(data)), data]
        with self._sending:
            self.socket.sendall(b"".join(parts), _NO_SIGPIPE)

    def recv_bytes(self, limit: int | None = None) -> bytes:
        [length] = _LENGTH.unpack(self._read(_LENGTH.size))
        if limit is not None and length > limit:
            raise OSError("the message is too long")
        return self._read(length)

    def _read(self, length: int) -> bytes:
        parts = []
        while length:
            part = self.socket.recv(min(length, 1 << 20))
            if not part:
                raise EOFError
            parts.append(part)
            length -= len(part)
        return b"".join(parts)


class LogForwarder(logging.Handler):
    """Sends this process's log through a channel, since its own stderr does not lead to the user."""

    def __init__(self, channel: Channel, sender: str) -> None:
        super().__init__()
        self._channel, self._sender = channel, sender

    def emit(self, record: logging.LogRecord) -> None:
        text = self.format(record)
        if not getattr(record, "forwarded", False):
            text = f"{self._sender}, in {record.module}: {text}"
        with contextlib.suppress(*CLOSED):  # there is nobody left to tell
            self._channel.send(LogLine(text))


def _authenticate(sock: socket.socket, key: str, *, accepted: bool) -> Channel:
    """Have each side prove that it knows the key. The socket is closed if either fails to."""
    from multiprocessing.connection import answer_challenge, deliver_challenge  # a recorded job opens no port

    steps = [deliver_challenge, answer_challenge]
    if not accepted:
        steps.reverse()
    channel: Any = Channel(sock)  # multiprocessing is typed for its own connections only
    try:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        if hasattr(socket, "TCP_USER_TIMEOUT"):
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _UNREACHABLE_MILLISECONDS)
        sock.settimeout(HANDSHAKE_SECONDS)
        for step in steps:
            step(channel, key.encode())
    except BaseException:
        sock.close()
        raise
    return Channel(sock)


def connect(address: Address, key: str) -> Channel:
    """Connect to a `Server` that has this key."""
    return _authenticate(socket.create_connection(address, timeout=30), key, accepted=False)


def require_ipv4(host: str, remedy: str = "Give a name or an address that has IPv4.") -> None:
    """Raise if a host has only IPv6. A name that is unknown here passes, since other hosts or ssh may know it."""
    try:
        families = {found[0] for found in socket.getaddrinfo(host.strip("[]"), None)}
    except (OSError, UnicodeError):
        return
    if socket.AF_INET not in families:
        raise AllranksError(f"{host} has only IPv6, and allranks connects its ranks over IPv4. {remedy}")


def listen(host: str, port: int = 0) -> socket.socket:
    require_ipv4(host)
    try:
        return socket.create_server((host, port), backlog=4096)
    except OSError as error:
        remedy = "Check the address."
        if port:
            remedy = "Choose another port, or leave it unset to get a free one."
        raise AllranksError(f"Cannot listen on {host}:{port}: {os.strerror(error.errno or 0)}. {remedy}") from None


def free_port(host: str, wanted: int = 0) -> int:
    with listen(host, wanted) as sock:
        return int(sock.getsockname()[1])


def route_to(address: str) -> str:
    """Return the address of this host by which it reaches `address`. Nothing is sent."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((address, 9))
        return str(probe.getsockname()[0])


class Server:
    """Hands each connection that knows the key to `handle`, in a thread of its own."""

    def __init__(self, host: str, key: str, handle: Callable[[Channel], None]) -> None:
        self._socket, self._key, self._handle = listen(host), key, handle
        self._socket.settimeout(None)
        self._closed = False
        self.port: int = self._socket.getsockname()[1]
        self.error: OSError | None = None  # the latest reason why a connection could not be accepted
        threading.Thread(target=self._accept, name="allranks server", daemon=True).start()

    def _accept(self) -> None:
        with self._socket:
            while not self._closed:
                try:
                    sock, _ = self._socket.accept()
                except OSError as error:
                    self._pause_after(error)
                    continue
                threading.Thread(target=self._greet, args=(sock,), name="allranks channel", daemon=True).start()

    def _pause_after(self, error: OSError) -> None:
        """Note an error, and wait a moment. Most pass: a client gave up, or the process ran out of descriptors."""
        if self._closed:
            return
        if self.error is None or self.error.errno != error.errno:
            logger.debug("could not accept a connection", exc_info=error)
        self.error = error
        time.sleep(_RETRY_SECONDS)

    def _greet(self, sock: socket.socket) -> None:
        from multiprocessing import AuthenticationError

        channel = None
        with tolerate("authenticate a connection", *CLOSED, AuthenticationError, AssertionError):
            channel = _authenticate(sock, self._key, accepted=True)
        if channel:
            self._handle(channel)

    def close(self) -> None:
        self._closed = True
        with tolerate("stop listening", OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
