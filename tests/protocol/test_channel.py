"""A server on loopback, and clients of its own."""

import contextlib
import errno
import os
import queue
import resource
import socket

import psutil
import pytest

from allranks.protocol import channel
from allranks.protocol.agent import AgentHello
from allranks.protocol.channel import LOOPBACK, Server, connect, listen
from tests.ranks import eventually


@pytest.fixture
def arrivals():
    return queue.SimpleQueue()


@pytest.fixture
def server(arrivals):
    with contextlib.closing(Server(LOOPBACK, "key", arrivals.put)) as server:
        yield server


def test_each_end_of_a_link_holds_one_descriptor(server, arrivals):
    before = psutil.Process().num_fds()
    ends = [connect((LOOPBACK, server.port), "key") for _ in range(50)]
    ends += [arrivals.get(timeout=30) for _ in range(50)]
    assert psutil.Process().num_fds() - before <= len(ends)
    for end in ends:
        end.close()


def test_the_server_goes_on_after_it_has_run_out_of_descriptors(server, arrivals):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    with socket.socket() as first, socket.socket() as second:
        lowest_free = os.dup(0)
        os.close(lowest_free)
        resource.setrlimit(resource.RLIMIT_NOFILE, (lowest_free, limits[1]))
        try:
            # An accept that is already waiting has its descriptor, so it is the next one that fails.
            first.connect((LOOPBACK, server.port))
            second.connect((LOOPBACK, server.port))
            assert eventually(lambda: server.error).errno == errno.EMFILE
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    with contextlib.closing(connect((LOOPBACK, server.port), "key")) as client:
        client.send(AgentHello(3))
        with contextlib.closing(arrivals.get(timeout=30)) as accepted:
            assert accepted.receive(AgentHello).rank == 3


def test_a_silent_peer_is_given_up_on_by_either_side(server, monkeypatch):
    monkeypatch.setattr(channel, "HANDSHAKE_SECONDS", 0.1)
    with socket.create_connection((LOOPBACK, server.port), timeout=30) as silent:
        while silent.recv(1000):  # the challenge, and then the end
            pass
    with listen(LOOPBACK) as silent, pytest.raises(TimeoutError):
        connect(silent.getsockname(), "key")


def test_after_the_handshake_a_link_waits_for_ever(server, arrivals):
    ends = connect((LOOPBACK, server.port), "key"), arrivals.get(timeout=30)
    for end in ends:
        assert end.socket.gettimeout() is None
        end.close()
