"""Variations on the known faults, and correct programs that look like them."""

import time

import pytest

from allranks.cluster.supervisor.supervisor import Supervisor
from tests.invariance import check_that_only_the_structure_counts
from tests.ranks import sample

pytestmark = [pytest.mark.slow, pytest.mark.cluster(3, "mpi")]

REPLICATED = "make = lambda *v: jax.make_array_from_process_local_data(whole, np.array(v, 'f'))\n"
PAIRS = (
    "grid = NamedSharding(Mesh(np.array(jax.devices()).reshape(2, 2), ('d', 'm')), P('d', 'm'))\n"
    "block = lambda n: jax.make_array_from_callback((2 * n, 2), grid, lambda _: np.ones((n, 1), 'f'))\n"
)
JAX = {
    "shuffled batches": (
        "batches = [x + i for i in range(4)]\nfor i in np.random.default_rng(rank).permutation(4): batches[i].sum()",
        ("none", [], None),
    ),
    "layers in another order": (
        "layers, sums = [x + 1, x + 2], {}\nfor i in [1, 0] if rank == 2 else [0, 1]:\n    sums[i] = layers[i].sum()",
        ("order", [2], 3),
    ),
    "a comprehension in another order": (
        "g = {'a': x + 1, 'b': x + 2}\nsums = {k: g[k].sum() for k in sorted(g, reverse=rank == 1)}",
        ("order", [1], 2),
    ),
    "arguments in another order": (
        "g = {'a': x + 1, 'b': x + 2}\nown = [g[k] for k in sorted(g, reverse=rank == 1)]\n"
        "jax.jit(lambda leaves: [leaf.sum() for leaf in leaves])(own)",
        ("order", [1], 3),
    ),
    "a pool of forked workers": (
        "import multiprocessing\nwith multiprocessing.get_context('fork').Pool(1) as pool:\n"
        "    pool.apply(abs, [1]), pool.apply_async(time.sleep, [600]), time.sleep(0.1)\nx.sum()",
        ("none", [], None),
    ),
    "a name for each rank's own leaf": (
        REPLICATED + "params = {i: make(i) for i in range(size)}\nmine = params[rank]",
        ("none", [], None),
    ),
    "a small element beside a large one": (REPLICATED + "w = make(1e6, 0.5 * (rank == 1))", ("values", [1], 2)),
    "a value computed from a bad one": (REPLICATED + "loss = 0\nw = make(rank == 3)\nloss = w + 1", ("values", [3], 3)),
    "late ranks that decide the majority": (
        "if rank in (1, 2): time.sleep(4)\nif rank != 3: x.sum()",
        ("absent", [3], 2),
    ),
    "a collective in the cleanup after an error": (
        "try:\n    1 / (rank - 2)\n    x.sum()\nfinally:\n    multihost_utils.sync_global_devices('cleanup')",
        ("error", [2], 2),
    ),
    "one program on two arrays, from a thread pool": (
        "from concurrent.futures import ThreadPoolExecutor\narrays, total = {'a': x + 1, 'b': +x}, jax.jit(jnp.sum)\n"
        "def metric(k): return time.sleep((k == 'a') == (rank == 1)), float(total(arrays[k]))\n"
        "total(x), list(ThreadPoolExecutor(2).map(metric, arrays))",
        ("order", [1], 3),
    ),
    "an error inside Cython": (
        "np.random.default_rng().choice(3, 1 if rank else 9, False)\nx.sum()",
        ("error", [0], 1),
    ),
    "a KeyboardInterrupt of the user's own": ("if rank == 2: raise KeyboardInterrupt\nx.sum()", ("error", [2], 1)),
    "one pair of a mesh is a step short": (
        PAIRS + "for _ in range(3 - (rank == 3)): block(1).sum(1)",
        ("absent", [3], 3),
    ),
    "one pair of a mesh has two shapes": (PAIRS + "block(1 + (rank == 3)).sum(1)", ("mismatch", [3], 3)),
    "an extra call that looks like the step": (
        "for i in range(3):\n    x.sum()\n    if rank == i == 0: x.sum()",
        ("absent", [0], 3),
    ),
    "an extra call through a helper": (
        "def sync(name): multihost_utils.sync_global_devices(name)\nif rank == 0: sync('saved')\nsync('epoch')",
        ("absent", [0], 2),
    ),
}
MPI4JAX = "import jax, jax.numpy as jnp, mpi4jax; total = lambda v, op=MPI.SUM: mpi4jax.allreduce(v, op, comm=comm)\n"
MPI = {
    "ranks take turns to contribute": (
        "data, zeros = np.ones(3), np.zeros(3)\n"
        "for owner in range(size): comm.Allreduce(data if rank == owner else zeros, np.empty(3))",
        ("none", [], None),
    ),
    "operands computed from leaves in another order": (
        MPI4JAX + "g = {'a': jnp.ones(3), 'b': jnp.ones(3)}\n"
        "jax.jit(lambda g: [mpi4jax.allreduce(2 * g[k], MPI.SUM, comm=comm) for k in sorted(g, reverse=rank == 2)])(g)",
        ("order", [2], 3),
    ),
    "reductions in another order": (
        MPI4JAX + "jax.jit(lambda v: [total(v, op) for op in [MPI.SUM, MPI.MAX][:: 1 if rank else -1]])(1.0)",
        ("order", [0], 1),
    ),
    "a call at trace time that looks like the ordinary one": (
        MPI4JAX + "f = jax.jit(lambda t: t.sum() / comm.allreduce(1))\n"
        "for step in range(3): comm.allreduce(float(f(jnp.ones(7 if step == rank == 1 else 5))))",
        ("compile", [1], 2),
    ),
    "another root in the function of each role": (
        "def lead(): comm.Bcast(np.ones(4), root=0)\ndef follow(): comm.Bcast(np.ones(4), root=1)\n"
        "follow() if rank else lead()",
        ("mismatch", [0], 1),
    ),
    "a call skipped inside a with": (
        "class File:\n  def __enter__(self): pass\n  def __exit__(self, *_): comm.Barrier()\n"
        "with File():\n  if rank: comm.allreduce(1)",
        ("absent", [0], 5),
    ),
    "a halo of objects from the wrong side, without wrapping round": (
        "right = rank + 1 if rank < 2 else MPI.PROC_NULL\ncomm.sendrecv(0, dest=right, source=right)\ncomm.Barrier()",
        ("mismatch", [], 2),
    ),
    "a non-blocking halo loop that one rank leaves early": (
        "for step in range(4 - 2 * (rank == 0)):\n  peers = [r for r in (rank - 1, rank + 1) if 0 <= r < size]\n"
        "  MPI.Request.Waitall([f(np.ones(4), r) for r in peers for f in (comm.Irecv, comm.Isend)])\ncomm.gather(1)",
        ("absent", [0], 3),
    ),
    "a neighbour collective that a third rank joins only after a message": (
        "pair = comm.Create_dist_graph_adjacent(*[[[1], [0], []][rank]] * 2)\nif rank == 2: comm.recv(source=0)\n"
        "pair.neighbor_allgather(rank)\nif rank == 0: comm.send(1, 2)",
        ("none", [], None),
    ),
    "a window that nobody starts": (
        "win = MPI.Win.Allocate(8, comm=comm)\nif rank == 0:\n  win.Post(comm.group.Incl([1]))\n  win.Wait()\n"
        "comm.Barrier()",
        ("runtime", [], 4),
    ),
    "an error beside a stall": (
        "if rank == 0: raise ValueError\nif rank == 1: comm.recv(source=2)\nif rank == 2: time.sleep(600)",
        ("error", [0], 1),
    ),
    "an error beside a rank that never ends": ("1 / rank\nif rank == 2: time.sleep(600)", ("error", [0], 1)),
    "objects that cannot be added": ("comm.allreduce(np.ones(3 + (rank == 2)))", ("error", [0], 1)),
}
WAIT_FOR_THE_TIMEOUT = [
    "an error beside a stall",
    "an error beside a rank that never ends",
    "a window that nobody starts",
]


def said(report):
    check_that_only_the_structure_counts(report)
    return report.cause, report.culprits, report.site and report.site.line


@pytest.mark.parametrize("name", JAX)
@pytest.mark.cluster(4)
def test_a_jax_program_gets_its_verdict(ranks, name):
    report = ranks.run(JAX[name][0])
    assert said(report) == JAX[name][1], str(report)


@pytest.mark.cluster(4)
def test_a_corrected_cell_on_some_ranks_runs(ranks):
    pair = "NamedSharding(Mesh(np.array(jax.devices()[:2]), 'd'), P('d'))"
    ranks.healthy(f"y = jax.make_array_from_process_local_data({pair}, np.ones(1, 'f'))", ranks=[0, 1])
    assert ranks.run("if rank == 0: y.prod()", ranks=[0, 1]).cause == "absent"
    ranks.healthy("assert y.prod() == 1", ranks=[0, 1])


@pytest.mark.parametrize("name", sample(MPI, *MPI.keys() - WAIT_FOR_THE_TIMEOUT))
def test_an_mpi_program_gets_its_verdict_and_the_ranks_go_on(ranks, name):
    report = ranks.run(MPI[name][0], timeout=3 if name in WAIT_FOR_THE_TIMEOUT else 60)
    assert said(report) == MPI[name][1], str(report)
    ranks.healthy("assert comm.allreduce(1) == 3")


def test_a_posted_receive_survives_a_cell_that_fails_without_traffic(ranks):
    ranks.healthy("data = np.zeros(1)\nif rank == 1: request = comm.Irecv(data, 0)")
    assert ranks.run("1 / 0").cause == "error"
    ranks.healthy("if rank == 0: comm.Send(np.ones(1), 1)\nif rank == 1: request.Wait(); assert data[0] == 1")


def test_persistent_requests_raise_no_alarm_and_blind_only_their_own_cell(ranks):
    send = "if rank == 0: comm.Send(np.ones(1), 1)\n"
    ranks.healthy(send + "if rank == 1: (r := comm.Recv_init(np.ones(1), 0)).Start(); r.Wait()")
    assert ranks.run(send).cause == "absent"


@pytest.mark.cluster(4)
def test_the_error_before_a_cleanup_is_found_also_by_a_supervisor_that_comes_late(ranks, monkeypatch):
    let_settle = Supervisor._let_settle

    def come_late(supervisor):
        time.sleep(1)
        let_settle(supervisor)

    monkeypatch.setattr(Supervisor, "_let_settle", come_late)
    source, expected = JAX["a collective in the cleanup after an error"]
    report = ranks.run(source)
    assert said(report) == expected, str(report)
