"""What a call's own arguments, and the fate of its result, say about a program."""

import msgspec
import pytest

from allranks.diagnosis.divergence.why import questions
from allranks.diagnosis.faults import Fault
from allranks.diagnosis.verdict import diagnose
from allranks.trace.entries.base import Frame
from allranks.trace.records import NOBODY, Flag, State
from tests.made_up import Job


def cell_of(job, source):
    job.tables.sources["train.py"] = source
    return job.cell()


def notes_on(source, name, *, root=NOBODY, line=1, flags=0):
    job = Job(3).mpi(range(3), name, peer=root, line=line, flags=flags).end()
    return list(diagnose(cell_of(job, source)).notes)


@pytest.mark.parametrize(
    ("source", "name", "options", "who"),
    [
        ("comm.allreduce(x)\nprint(x)", "allreduce", {}, "ranks 0-2"),
        ("comm.bcast(self.x, root=1)\nuse(self.x[0])", "bcast", {"root": 1}, "ranks 0,2"),
        ("if on:\n  comm.gather(x)\nx = f(x)", "gather", {"root": 0, "line": 2}, "rank 0"),
        ("mpi4jax.reduce(x, MPI.SUM, 2)\nsave(x)", "Reduce", {"root": 2, "flags": Flag.IN_PROGRAM}, "rank 2"),
    ],
)
def test_a_result_that_is_dropped_as_if_the_call_worked_in_place_gets_a_note(source, name, options, who):
    [note] = notes_on(source, name, **options)
    assert f"is discarded on {who}, and later lines read" in note


@pytest.mark.parametrize(
    "source",
    [
        "x = comm.allreduce(x)\nprint(x)",
        "comm.allreduce(x)",
        "comm.allreduce(0)\nprint(0)",
        "comm.allreduce(x)\ntotal = comm.allreduce(x)\nprint(x.nbytes)",
        "comm.allreduce(x)\nx = fresh()\nprint(x)",
        "comm.allreduce(x)\ndef f(x): return x",
        "comm.allreduce(comm.rank)\nprint(comm.rank)",
        "synchronise(x)\nprint(x)",
    ],
)
def test_a_call_that_is_used_shown_timed_or_only_synchronises_gets_none(source):
    assert notes_on(source, "allreduce") == []


def test_a_call_on_buffers_works_in_place():
    assert notes_on("comm.Bcast(x)\nprint(x)", "Bcast", root=0) == []


@pytest.mark.parametrize(("name", "root"), [("bcast", 0), ("gather", 1), ("allreduce", NOBODY)])
def test_a_rank_that_only_takes_part_may_drop_its_result(name, root):
    source = f"if rank == 0:\n  comm.{name}(x)\n  print(x)\nelse:\n  y = comm.{name}(x)"
    job = Job(2).mpi([0], name, peer=root, line=2).mpi([1], name, peer=root, line=5).end()
    assert not diagnose(cell_of(job, source)).notes


def test_a_receive_of_mpi4jax_does_not_fill_its_argument():
    job = Job(2).send(0, 1, line=3).receive(1, 0, flags=Flag.IN_PROGRAM).end()
    [note] = diagnose(cell_of(job, "mpi4jax.recv(halo, 0)\nuse(halo)")).notes
    assert "recv at train.py:1 is discarded on rank 1, and later lines read halo" in note


def test_a_librarys_function_of_the_same_name_may_work_in_place():
    job = Job(2).mpi([0, 1], "allreduce").end()
    [(key, site)] = job.tables.sites.items()
    library = Frame("grids/parallel.py", 8, "allreduce", user=False)
    job.tables.sites[key] = msgspec.structs.replace(site, whole=(library, *site.frames))
    assert not diagnose(cell_of(job, "grids.allreduce(x)\nprint(x)")).notes


@pytest.mark.parametrize(
    ("source", "may_decide"),
    [
        ("seed = comm.bcast(draw() if first else None)", False),
        ("seed = comm.bcast(obj=first and 7)", False),
        ("seed = comm.bcast(7) if first else None", True),
        ("print(comm.bcast(7) if first else None)", True),
        ("comm.bcast(comm.bcast(7) if first else None)", True),
    ],
)
def test_a_condition_among_a_calls_arguments_does_not_decide_whether_it_is_made(source, may_decide):
    cell = cell_of(Job(2).mpi([0], "bcast", peer=0, state=State.HELD).end([1]), source)
    fault = Fault(culprits=(0,), calls={0: cell.call(0, cell.ranks[0].events[0])}, others=[1])
    assert any("first" in repr(question) for question in questions(cell, "absent", fault)) == may_decide


def test_it_may_decide_about_another_call_within_those_arguments():
    job = Job(2).mpi([0], "allreduce", state=State.HELD).launch([1], name="sum", state=State.HELD)
    cell = cell_of(job, "comm.allreduce(x.sum() if last else 0)")
    fault = Fault(calls={rank: cell.call(rank, seen.events[0]) for rank, seen in cell.ranks.items()}, others=[2])
    assert any("last" in repr(question) for question in questions(cell, "absent", fault))
