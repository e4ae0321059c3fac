"""The links to live ranks: they carry any text, and a fault on the notebook's side costs no rank."""

import io
import os
import threading

import pytest

import allranks
from allranks.cluster.job import Job
from allranks.cluster.links import ranks as control
from allranks.cluster.output.output import Output
from allranks.cluster.output.router import OutputRouter
from allranks.cluster.output.screens import Terminal
from allranks.cluster.start import hub_handle
from allranks.cluster.supervisor import supervisor
from allranks.protocol.agent import TakeStacks
from allranks.protocol.checks import Checks
from allranks.trace.entries.process import Stack
from tests.ranks import eventually, printers

pytestmark = [pytest.mark.slow, pytest.mark.cluster(2)]


@pytest.mark.parametrize(
    "collective",
    [
        pytest.param("float(x.sum())", marks=pytest.mark.cluster(3)),
        pytest.param("comm.Allreduce(np.ones(1), np.ones(1))", marks=pytest.mark.cluster(3, "mpi")),
    ],
)
def test_when_the_supervisor_raises_the_ranks_are_stopped_and_run_the_next_cell(ranks, monkeypatch, collective):
    def broken(*_):
        raise ZeroDivisionError

    with monkeypatch.context() as patch:
        patch.setattr(supervisor, "diagnose", broken)
        with pytest.raises(ZeroDivisionError):
            ranks.run(f"kept = 5\nif rank == 0:\n    time.sleep(600)\n{collective}")
    session = ranks.session
    assert session.ranks.agents.cell(session.number).cut
    assert session.ranks.free == [0, 1, 2]
    ranks.healthy(f"{collective}\nassert kept == 5")


def test_a_burst_of_output_to_a_closed_file_costs_no_rank(ranks):
    closed = io.StringIO()
    closed.close()
    ranks.session.start_cell(
        Job("print('line\\n' * 100_000)\nfloat(x.sum())", "burst", Checks(timeout=60)), Terminal(closed)
    )
    assert ranks.session.finish().cause == "none"
    ranks.healthy("assert x.sum() == 6")


def test_a_cell_that_closes_its_stdout_ends_and_the_next_one_prints(ranks):
    printed = io.StringIO()
    ranks.healthy("import sys\nsys.stdout.close()")
    ranks.session.start_cell(Job("print('again')\n'shown'", "again", Checks(timeout=60)), Terminal(printed))
    ranks.session.finish()
    assert printers(printed.getvalue(), "again") == printers(printed.getvalue(), "'shown'") == [0, 1]


def test_undecodable_names_survive_the_way_there_and_back(ranks):
    name = os.fsdecode(b"caf\xe9")
    source = f"files = {{{name!r}: x}}\nif rank: raise OSError(*files)"
    ranks.session.start_cell(Job(source, f"{name}.py", Checks(timeout=60)), Terminal(io.StringIO()))
    report = ranks.session.finish()
    assert (report.site.file, report.summary) == (f"{name}.py", f"rank 1 raised OSError: {name}")
    assert list(ranks.pull("files")) == [name]


def test_a_stack_says_how_many_cores_the_rank_uses(ranks):
    agents = ranks.session.ranks.agents
    ranks.submit("while rank == 0: pass\ntime.sleep(600)")

    def tells_them_apart():
        agents.order([0, 1], TakeStacks(), seconds=20)
        busy, asleep = (agents.run.ranks[rank].last(Stack).cores for rank in (0, 1))
        return 0.1 < busy < 1.5 and asleep < busy / 3

    try:
        eventually(tells_them_apart, 30)
    finally:
        ranks.session.interrupt()
        ranks.session.finish()


@pytest.mark.parametrize(
    ("module", "place"),
    [(hub_handle, "the hub that it started"), pytest.param(control, "engine 0", marks=pytest.mark.exhaustive)],
)
def test_another_version_on_the_other_side_gives_one_clear_message(monkeypatch, module, place):
    monkeypatch.setattr(module, "VERSION", "0.0.1")
    message = rf"has allranks 0\.0\.1, but {place} has .*\. Install the same allranks on both sides"
    with pytest.raises(allranks.AllranksError, match=message):
        allranks.Cluster(1)


def test_no_output_is_lost_or_reordered_while_cells_begin_and_end():
    router, lines = OutputRouter(), range(20)
    outputs = [Output("\x1e!", None) for _ in range(50)]

    def link(rank):
        for line in lines:
            router.add(rank, b"%d\n" % line, b"")

    links = [threading.Thread(target=link, args=(rank,)) for rank in range(8)]
    for thread in links:
        thread.start()
    for output in outputs[:-1]:
        router.direct_to(output)
        router.direct_to(None)
    for thread in links:
        thread.join()
    router.direct_to(outputs[-1])
    router.close()
    shown = [folded for output in outputs for folded in output.folded()]
    for rank in range(8):
        assert [int(folded.item.text) for folded in shown if rank in folded.ranks] == list(lines)
