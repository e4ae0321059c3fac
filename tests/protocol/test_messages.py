"""Messages arrive as they were sent, and one from another allranks says what to do."""

import os
import socket

import pytest

from allranks import AllranksError
from allranks.protocol import agent
from allranks.protocol.channel import Channel
from allranks.protocol.message import WireMessage
from allranks.protocol.rank import StartRecording
from allranks.trace.changes import Change

UNDECODABLE = os.fsdecode(b"caf\xe9")


class Question(agent.RankOrder, frozen=True):
    names: dict[str, tuple[int, ...]]


@pytest.fixture
def link():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        yield Channel(ours), Channel(theirs)


@pytest.mark.parametrize(
    "message",
    [
        StartRecording(f"/data/{UNDECODABLE}", 1.5, True, "\ud800\n", "launch", None, None, 3),
        agent.Update(b"\xff\n", b"", False, 3),
        agent.ReleaseMpi(2**64 - 1, id=7),
        Question({UNDECODABLE: (1, 2)}, id=1),
    ],
)
def test_a_message_arrives_equal_with_its_bytes_and_lone_surrogates(link, message):
    link[0].send(message)
    assert link[1].receive(WireMessage) == message


@pytest.mark.parametrize(
    "frame", [b'{"message":"Teleport"}', b'{"message":"CutCell","cell":"one"}', b'[{"do":"sync"},[]]', b"sync"]
)
def test_a_message_that_cannot_be_read_says_to_install_the_same_version(link, frame):
    link[0].send_bytes(frame)
    with pytest.raises(AllranksError, match="Install the same allranks on both sides"):
        link[1].receive(agent.Order)


def test_the_changes_of_an_update_follow_it(link):
    update, changes = agent.Update(b"", b"", False, 0), [Change("jax.ring", 64, bytes(range(256)))]
    link[0].send(update, agent.pack_changes(changes))
    assert link[1].receive(agent.Update) == update
    assert agent.unpack_changes(link[1].recv_bytes()) == changes


def test_a_message_of_another_link_is_refused(link):
    link[0].send(agent.AgentHello(0))
    with pytest.raises(AllranksError, match="AgentHello arrived in place of Order"):
        link[1].receive(agent.Order)


def test_two_modules_cannot_give_messages_the_same_name():
    with pytest.raises(TypeError, match="already has a message named Sync"):

        class Sync(WireMessage, frozen=True):
            pass
