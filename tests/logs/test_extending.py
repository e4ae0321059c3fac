"""A new cause and a new log format each take one module and one entry in a list, as those lists say."""

import types

from allranks.diagnosis import precedence
from allranks.diagnosis.faults import Explanation, Fault
from allranks.diagnosis.rule import Needs, Rule
from allranks.diagnosis.verdict import diagnose
from allranks.readers.logs import reader
from allranks.readers.logs.lines import ranks_of
from allranks.report import Report, as_json
from allranks.runtimes.messages import Role
from allranks.trace.cause import Cause
from allranks.trace.logged import LoggedFailure
from tests.logs.conftest import outcome
from tests.made_up import Job


def slow_starts(evidence):
    yield Fault(culprits=(1,))


def explain(evidence, fault):
    return Explanation("rank 1 started late", advice="Start it earlier.")


def test_a_rule_with_a_new_cause_reaches_every_view_and_only_the_evidence_that_it_needs(read):
    precedence.PRECEDENCE.append(Rule("late", Needs.TRACE, slow_starts, explain))
    try:
        cell = Job(2).mpi([0, 1]).cell()
        report = Report(cell, diagnose(cell))
        assert "late" in precedence.causes_of_one_run()
        assert outcome(read(["r0 | MPI_Barrier", "r1 | MPI_Barrier"])) == ("none", [])
    finally:
        precedence.PRECEDENCE.pop()
    assert str(report).startswith("rank 1 started late  (late)")
    assert (as_json(report)["cause"], report.culprits) == ("late", [1])
    assert "rank 1 started late" in report._repr_html_()


def read_evictions(piece, contents):
    for line in piece.lines_with(["evicted"]):
        contents.add(LoggedFailure(Role.ORIGIN, Cause.CRASH, "{ranks} was evicted", [line], ranks_of(line.rank)))


def test_the_failure_of_a_new_format_is_weighed_against_those_of_the_others(read, monkeypatch):
    new_format = types.SimpleNamespace(SOURCE="My scheduler", read=read_evictions)
    monkeypatch.setattr(reader, "FORMATS", (*reader.FORMATS, new_format))
    cell = read(["srun: error: n1: task 0: Killed", "2: the pod was evicted"])
    assert outcome(cell) == ("crash", [2])
    assert diagnose(cell).findings[0].summary == "rank 2 was evicted"
