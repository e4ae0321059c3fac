"""What a job's agents ask of each other and write to the log, without any process."""

import os
import shlex
import socket
from types import SimpleNamespace

import pytest

from allranks.agent.to_storage import inquiries
from allranks.agent.to_storage.inquiries import Inquiries
from allranks.agent.to_storage.judge import Judge
from allranks.agent.to_storage.meeting.folder import FolderMeeting
from allranks.agent.to_storage.milestones import Milestones
from allranks.agent.to_storage.placement import RankPlace
from allranks.diagnosis.timing.timeouts import Policy
from allranks.diagnosis.verdict import diagnose
from allranks.protocol.agent import ReadVariables
from allranks.protocol.channel import Channel
from allranks.protocol.posts import Inquiry
from allranks.protocol.rank import OrderDone
from allranks.trace.entries.process import Identity
from allranks.trace.entries.variables import Question, Reading, Variables
from allranks.trace.records import State
from allranks.trace.storage import locate
from allranks.views.text import verdict_text
from tests.made_up import EPOCH, MILLISECOND, Job
from tests.on_disk import write_cell


class Agent:
    """The inquiries of an agent whose rank never answers by itself."""

    def __init__(self):
        self.progress, self.entries = 1, []
        self.rank, ours = map(Channel, socket.socketpair())
        self.milestones = milestones = Milestones()
        milestones.identity = Identity(0, 2, 0)
        tail, status = SimpleNamespace(progress=lambda: self.progress), SimpleNamespace(add=self.entries.append)
        watch = SimpleNamespace(dead=False, stopped=False, tail=tail, status=status)
        self.inquiries = Inquiries(ours, watch, milestones, os.memfd_create("history"))

    def orders(self):
        orders = []
        while self.rank.has_data():
            orders.append(self.rank.receive(ReadVariables))
        return orders


def test_the_command_under_a_verdict_quotes_the_folder(tmp_path, capfd):
    cell = Job(2).launch([0]).end([1]).cell()
    place = RankPlace(locate(write_cell(tmp_path / "Ada's runs; $HOME", cell)), rank=0, size=2)
    copy = SimpleNamespace(place=place, error="")
    judge = Judge(copy, Agent().inquiries, abort=False)
    judge.look_for_hang(FolderMeeting(copy.place), Policy.for_recorded_job(timeout=1, lag=0), is_waiting=True)
    command = capfd.readouterr().err.partition("For the timeline: ")[2]
    assert shlex.split(command) == ["allranks", "report", str(copy.place.folder), "--html", "report.html"]


def test_each_rank_is_asked_once_however_many_agents_judge(tmp_path, monkeypatch):
    monkeypatch.setattr(inquiries.time, "sleep", lambda seconds: None)
    inquiry = Inquiry((Question("job.py", "main", 3, "step > 2"),), ())
    agents = [Agent(), Agent()]
    meetings = [FolderMeeting(RankPlace(locate(tmp_path), rank, 2)) for rank in range(2)]
    for _ in range(2):
        for agent, meeting in zip(agents, meetings):
            agent.inquiries.ask(meeting, inquiry)
        for agent, meeting in zip(agents, meetings):
            for _, post in meeting.posts.read_new():
                agent.inquiries.answer_once(post, meeting.rank)
    assert sorted(os.listdir(tmp_path)) == [".post-1", ".post-2"]  # they asked at the same moment, and never again
    assert [agent.orders() for agent in agents] == [[ReadVariables(1, inquiry.questions)]] * 2


def test_the_answers_of_a_pause_are_withdrawn_when_the_rank_goes_on():
    agent = Agent()
    agent.inquiries.at_pause()
    agent.inquiries.at_pause()
    [order] = agent.orders()
    agent.inquiries.hear(OrderDone(order.id))
    agent.inquiries.withdraw_outdated()
    assert agent.entries == []
    agent.progress += 1
    agent.inquiries.withdraw_outdated()
    assert agent.entries == [Variables(1, (), unasked=True)]


def test_a_rank_whose_script_ends_after_a_pause_answers_anew():
    agent = Agent()
    agent.inquiries.at_pause()
    agent.milestones.is_exiting = True
    agent.inquiries.at_pause()
    assert len(agent.orders()) == 2


@pytest.mark.parametrize(
    ("rank", "moment", "is_shown"),
    [
        (0, {"call": 3}, True),
        (0, {"call": 2}, False),
        (0, {"read_at": 4}, True),
        (0, {"read_at": 2}, False),
        (1, {"read_at": 4}, True),
        (1, {"read_at": 1}, False),
        (1, {"call": 4}, False),
    ],
)
def test_values_from_before_the_divergence_give_no_reason(rank, moment, is_shown):
    job = Job(2, recorded=True).mpi([0, 1]).mpi([0, 1]).mpi([0], state=State.ENTERED).end([1])
    for each in job.all:
        readings = (Reading(Question("train.py", "<module>"), values={"step": str(40 + each)}),)
        times = {name: EPOCH + when * MILLISECOND for name, when in moment.items() if each == rank}
        job.set([each], variables=Variables(1, readings, **times))
    cell = job.cell()
    assert ("40 on rank 0, 41 on rank 1" in verdict_text(cell, diagnose(cell))) == is_shown
