"""We ask only the job's own process, and whatever that does costs no more than a note."""

import contextlib
import json
import os
import select
import socket
import subprocess
import sys

import pytest

from allranks.agent.nccl import client
from allranks.protocol.channel import LOOPBACK, free_port
from allranks.trace.entries.nccl import NcclMember
from tests.nccl import service


@pytest.fixture
def start():
    """Starts processes that are all told the same port. Closing the input of one ends it."""
    port = free_port(LOOPBACK)
    env = {**os.environ, "NCCL_RAS_ADDR": f"{LOOPBACK}:{port}"}
    with contextlib.ExitStack() as stack:

        def start(version, launched=((0, 41), (7, 40)), command=None):
            command = [sys.executable, "-S", *(command or [service.__file__, version, json.dumps(launched)])]
            process = subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            stack.enter_context(process).stdout.readline()
            return process

        start.port = port
        yield start


def status_of(process):
    return client.find_service(process.pid).status(pause=lambda: None)


@pytest.mark.parametrize(
    ("version", "operation"), [("2.30", "AllReduce"), ("2.27", "AllReduce"), ("2.24", "collective")]
)
def test_every_form_of_the_answer_gives_the_counts_and_the_silent_ranks(start, version, operation):
    process = start(version, [(0, 41), (7, 40), (8, None)])
    first, second = status_of(process).answers
    assert first == second
    assert first.silent == (NcclMember(LOOPBACK, 8),)
    assert [(count.operation, count.launched, count.members) for count in first.counts[:2]] == [
        (operation, 40, (NcclMember(LOOPBACK, 7, 1),)),
        (operation, 41, (NcclMember(LOOPBACK, process.pid, 0),)),
    ]


def test_a_port_on_which_only_somebody_else_listens_is_left_alone(start):
    with socket.create_server((LOOPBACK, start.port)) as other:
        rank = start("", command=["-c", "print(flush=True); import sys; sys.stdin.read()"])
        assert client.find_service(rank.pid) is None
        assert select.select([other], [], [], 0)[0] == []


def test_a_process_that_listens_elsewhere_than_its_variable_says_is_not_asked(start):
    code = f"import socket, sys; own = socket.create_server(('{LOOPBACK}', 0)); print(flush=True); sys.stdin.read()"
    assert client.find_service(start("", command=["-c", code]).pid) is None


@pytest.mark.parametrize("version", ["2.30", "2.27"])
def test_another_job_that_shares_the_port_is_asked_nothing(start, version):
    others = [start(version, [(0, 5), (9, 3)]) for _ in range(3)]
    ours = start(version)
    for _ in range(3):
        assert [count.launched for count in status_of(ours).answers[0].counts[:2]] == [40, 41]
    for other in others:
        assert set(other.communicate()[0].splitlines()) <= {"client protocol 2"}


def test_an_answer_without_the_process_that_was_asked_is_not_believed(start):
    status = status_of(start("2.30", [(6, 41), (7, 40)]))
    assert (status.answers, status.failure) == ((), "its answer does not list the process that was asked")


@pytest.mark.parametrize(
    ("behaviour", "seconds", "failure"),
    [
        ("frozen", 0.2, "it did not answer in time"),
        ("slow", 0.2, "it did not answer in time"),
        ("endless", 60, "its answer is too long"),
        ("cut", 60, "its answer cannot be read"),
        ("http", 60, "something else listens on its port"),
    ],
)
def test_a_service_that_misbehaves_gives_a_reason_and_no_counts(start, monkeypatch, behaviour, seconds, failure):
    monkeypatch.setattr(client, "QUERY_SECONDS", seconds)
    status = status_of(start(behaviour))
    assert (status.answers, status.failure) == ((), failure)
