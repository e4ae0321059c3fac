"""A send counts as awaited at once only where no code of the program's could write to its buffer before that."""

import ast

import pytest

from allranks.source.sends import is_awaited_at_once

AT_ONCE = [
    "MPI.Request.Waitall([comm.Irecv(b, left), comm.Isend(a, right)])",
    "comm.Isend([a[1:], MPI.DOUBLE], right).Wait()",
    "r = comm.Isend(a, right)\ncomm.Recv(b, left)\nr.Wait()\na[0] = 1",
    "r = comm.Isend(a, right)\ns = comm.Irecv(b, left)\ns.Wait()\nRequest.Waitall([s, r])",
    "rs = [\n    comm.Irecv(b, left),\n    comm.Isend(a, right),\n]\nRequest.Waitall(rs)",
    "rs += [comm.Isend(a, peer) for peer in peers]\nRequest.Waitall(rs, statuses)",
    "for peer in range(size):\n    if peer != rank:\n        rs.append(comm.Isend(a, peer))\nRequest.Waitall(rs)",
]
LATER = [
    "r = comm.Isend(a, right)",
    "r = comm.Isend(a, right)\nif step == 50: a[7] = 0\nr.Wait()",
    "r = comm.Isend(a, right)\na += [1]\nr.Wait()",
    "r = comm.Isend(a, right)\nupdate(a)\nr.Wait()",
    "r = comm.Isend(a, right); a.fill(0); r.Wait()",
    "r = comm.Isend(a, right)\nother.Wait()\na[0] = 1\nr.Wait()",
    "r = comm.Isend(a, right)\nif step: r.Wait()\na[0] = 1",
    "r = comm.Isend(a, right)\nr = comm.Irecv(b, left)\nr.Wait()",
    "r = comm.Isend(a, right)\nif done: break\nr.Wait()",
    "r = comm.Isend(a, right)\nyield\nr.Wait()",
    "rs = [comm.Isend(a, right), start(a)]\nRequest.Waitall(rs)",
    "rs = [s, comm.Isend(a, right)]\nRequest.Waitall(rs[:1])\na[0] = 1",
    "for peer in peers:\n    r = comm.Isend(a, peer)\nr.Wait()",
    "for peer in peers:\n    a[0] = peer\n    rs.append(comm.Isend(a, peer))\nRequest.Waitall(rs)",
    "def start():\n    rs.append(comm.Isend(a, right))\nRequest.Waitall(rs)",
    "def start():\n    return comm.Isend(a, right)",
    "comm.Isend(a, right)\nRequest.Waitall(rs)",
    "comm.Isend(a, left).Wait(); r = comm.Isend(a, right); a[0] = 1",
]


@pytest.mark.parametrize("text", AT_ONCE + LATER)
def test_only_messages_may_stand_before_the_wait(text):
    line = text[: text.index("Isend")].count("\n") + 1
    assert is_awaited_at_once(ast.parse(text), line) == (text in AT_ONCE)
