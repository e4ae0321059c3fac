"""peek on real jobs. The line that a verdict must name is marked `# here`."""

from typing import NamedTuple

import pytest

from allranks.frontends.cli.commands.peek.watch import peek
from allranks.readers.stacks import watching
from tests.peek import jobs


class Case(NamedTuple):
    runtime: str
    body: str
    cause: str = "none"
    culprits: tuple[int, ...] = ()
    says: str = ""
    size: int = 2
    devices: int = 1
    second_watch: float = 1.0  # its seconds, if there is one

    @property
    def moves(self):
        """Whether it may be peeked at any moment. A job that hangs must first get there."""
        return self.cause == "none" and not self.says.startswith("no finding, but")


CASES = {
    # JAX
    "jax: an empty queue": Case(
        "jax",
        """
        if rank == 1:
            queue.Queue().get()  # here
        float(total(x))
        """,
        "blocked", [1], "in all-reduce",
    ),
    "jax: a sleep, with several devices": Case(
        "jax",
        """
        if rank == 0:
            time.sleep(1000)  # here
        float(total(x))
        """,
        "blocked", [0], devices=2,
    ),
    "jax: a lock, while the peer is in its first call": Case(
        "jax",
        """
        fresh = jax.jit(lambda x: (2 * x).sum()).lower(x).compile()
        lock = threading.Lock()
        lock.acquire()
        ready()
        if rank == 0:
            lock.acquire()  # here
        fresh(x)
        """,
        "blocked", [0],
    ),
    "jax: polling for a file before a barrier": Case(
        "jax",
        """
        multihost_utils.sync_global_devices("warm")
        ready()
        while rank == 1 and not os.path.exists("never"):
            time.sleep(0.05)  # here
        multihost_utils.sync_global_devices("saved")
        """,
        "blocked", [1],
    ),
    "jax: the coordinator's barrier": Case(
        "jax",
        """
        if rank == 1:
            threading.Event().wait()  # here
        jax._src.distributed.global_state.client.wait_at_barrier("saved", 1000_000)
        """,
        "blocked", [1], "JAX's coordinator",
    ),
    "jax: tracing": Case(
        "jax",
        """
        def unrolled(y):
            for _ in range(10**8): y = jnp.sin(y)
        if rank == 1:
            jax.jit(unrolled)(1.0)
        float(total(x))
        """,
        says="no finding, but rank 0 waits while rank 1 is still tracing or compiling",
    ),
    "jax: stuck while tracing": Case(
        "jax",
        """
        def stuck(y):
            queue.Queue().get()  # here
        if rank == 1:
            jax.jit(stuck)(1.0)
        float(total(x))
        """,
        "compile", [1],
    ),
    "jax: a rank that never starts its backend": Case(
        "start",
        """
        initialize(size)
        ready()
        if rank == 1:
            queue.Queue().get()  # here
        jax.devices()
        """,
        "blocked", [1], "in the start of JAX's backend",
    ),
    "jax: compiling": Case(
        "jax",
        """
        def unrolled(y):
            for i in range(3000):
                y = jnp.sort(jnp.sin(y) @ y + i)
            return y
        lowered = jax.jit(unrolled).lower(np.ones((8, 8))) if rank == 1 else None
        ready()
        while rank == 1:
            lowered.compile()
        float(total(x))
        """,
        says="no finding, but rank 0 waits while rank 1 is still tracing or compiling",
    ),
    "jax: an extra collective": Case(
        "jax",
        """
        gather = jax.jit(lambda x: x, out_shardings=NamedSharding(mesh, P()))
        np.asarray(gather(x))
        ready()
        if rank == 0:
            print(np.asarray(gather(x)))  # here
        float(total(x))
        """,
        "absent", [0], "different lines", size=3,
    ),
    "jax: a rank ends early": Case(
        "jax",
        """
        for step in range(3 if rank == 1 else 4):
            float(total(x))  # here
        """,
        "absent", [1], "shutdown barrier", size=3,
    ),
    "jax: two programs from one line": Case(
        "jax",
        """
        gather = jax.jit(lambda x: x, out_shardings=NamedSharding(mesh, P()))
        np.asarray(gather(x))
        ready()
        np.asarray([gather, total][rank](x))  # here
        """,
        "runtime", says="all ranks wait at the same line",
    ),
    "jax: a long program on one rank": Case(
        "jax",
        """
        spin = jax.jit(lambda y: jax.lax.while_loop(lambda y: y[0, 0] > 0, lambda y: y @ y / 200, y))
        spin(np.zeros((200, 200))).block_until_ready()
        ready()
        if rank == 1:
            spin(np.ones((200, 200))).block_until_ready()
        float(total(x))
        """,
        says="no finding, but rank 0 waits while rank 1 is still computing",
    ),
    "jax: a rank that never initialises": Case(
        "start",
        """
        if rank == 1:
            time.sleep(1000)  # here
        initialize(size)
        """,
        "blocked", [1], "in jax.distributed.initialize",
    ),
    "jax: fewer processes than declared": Case(
        "start", "initialize(3)", "runtime", says="The job declares 3 processes, and peek saw 2."
    ),
    "jax: ranks that disagree on the size": Case(
        "start", "initialize(3 + rank)", "runtime", says="Rank 1 expects 4 processes, and the coordinator at 127.0.0.1:"
    ),
    "jax: healthy, in collectives": Case("jax", "while True:\n    total(x).block_until_ready()"),
    "jax: healthy, with unequal load": Case(
        "jax", "for step in itertools.count():\n    work(0.5 * rank)\n    float(total(x))"
    ),
    "jax: healthy, with unequal load and a prefetching thread": Case(
        "jax",
        """
        batches = queue.Queue(1)
        threading.Thread(target=lambda: [batches.put(i) for i in itertools.count()], daemon=True).start()
        for step in iter(batches.get, None):
            time.sleep(0.5 * rank)
            total(x).block_until_ready()
        """,
    ),
    "jax: an empty queue, beside loader processes, while the peer awaits its devices": Case(
        "jax",
        """
        loaders = [multiprocessing.get_context("fork").Process(target=time.sleep, args=[1000], daemon=True).start()]
        loaders += [subprocess.Popen([sys.executable, "-c", "import jax, time; time.sleep(1000)"])]
        ready()
        for step in range(9):
            if rank == 1:
                queue.Queue().get()  # here
            total(x).block_until_ready()
        """,
        "blocked", [1], "rank 1 stays in host code while rank 0 waits", devices=2,
    ),
    "jax: different lines, behind callable objects": Case(
        "jax",
        """
        import functools, runpy
        gather = jax.jit(lambda x: x, out_shardings=NamedSharding(mesh, P()))
        np.asarray(gather(x))
        class Trainer:
            def __call__(self, steps):
                for step in steps:
                    if rank == 0:
                        gather(x)  # here
                    yield total(x)
        ready()
        exec("list(map(functools.partial(lambda steps: sum(Trainer()(steps))), [range(9)]))")
        """,
        "absent", says="different lines",
    ),
    "jax: all in a long program": Case(
        "jax",
        """
        spin = jax.jit(lambda y: jax.lax.while_loop(lambda y: y[0, 0] > 0, lambda y: y @ y / 200, y))
        spin(np.zeros((200, 200))).block_until_ready()
        ready()
        float(spin(np.ones((200, 200)))[0, 0])
        """,
        says="cannot tell",
    ),
    # mpi4py
    "mpi: an empty queue, beside a worker process and a busy thread": Case(
        "mpi",
        """
        def tick():
            for i in itertools.count():
                time.sleep(0.01)
        multiprocessing.get_context("fork").Process(target=tick, daemon=True).start()
        threading.Thread(target=tick, daemon=True).start()
        ready()
        while True:
            if rank == 2:
                queue.Queue().get()  # here
            comm.Allreduce(a, b)
        """,
        "blocked", [2], "in MPI_Allreduce", size=3,
    ),
    "mpi: a long computation": Case(
        "mpi", "work(1000 * rank)\ncomm.allgather(rank)", says="but rank 0 waits while rank 1 is still computing"
    ),
    "mpi: polling for a message that never comes": Case(
        "mpi", "while rank == 1 and not comm.Iprobe(): pass  # here\ncomm.Barrier()", "blocked", [1], "to poll"
    ),
    "mpi: a step that sleeps for longer than the first watch": Case(
        "mpi", "for step in range(99):\n    time.sleep(6 * rank)\n    comm.Barrier()", second_watch=8
    ),
    "mpi: a step that reads many slow files": Case(
        "mpi",
        """
        for step in range(99):
            for file in range(60 * rank):
                time.sleep(0.1)
            comm.Barrier()
        """,
        second_watch=8,
    ),
    "mpi: a step that waits for a busy child": Case(
        "mpi",
        """
        for step in range(99):
            if rank == 1:
                loader = multiprocessing.get_context("fork").Process(target=work, args=[6])
                loader.start(), loader.join()
            comm.Barrier()
        """,
        second_watch=8,
    ),
    "mpi: blocked in a thread that the main one joins": Case(
        "mpi",
        """
        def train():
            if rank == 1:
                time.sleep(1000)  # here
            comm.Barrier()
        concurrent.futures.ThreadPoolExecutor().submit(train).result()
        """,
        "blocked", [1],
    ),
    "mpi: blocked while the others exit": Case(
        "mpi", "if rank == 1:\n    queue.Queue().get()  # here", "blocked", [1], "MPI_Finalize"
    ),
    "mpi: a skipped barrier": Case(
        "mpi",
        """
        if rank != 1:
            comm.Barrier()  # here
        comm.Allreduce(a, b)
        """,
        "absent", [1], "different lines", size=3,
    ),
    "mpi: a rank ends early": Case(
        "mpi", "if rank == 0:\n    comm.allreduce(1)  # here", "absent", [0], "rank 1 has ended without it"
    ),
    "mpi: one collective on two communicators": Case(
        "mpi",
        """
        def main(comms):
            for step in range(9):
                comms[rank].Allreduce(a, b)  # here
        main([comm.Dup(), comm.Dup()])
        """,
        "runtime", says="cannot tell slow from stuck",
    ),
    "mpi: all receive first": Case("mpi", "comm.recv(source=1 - rank)  # here", "runtime", says="sendrecv"),
    "mpi: healthy, in large collectives": Case(
        "mpi", "a, b = np.ones((2, 2**22))\nfor step in range(10**9):\n    comm.Allreduce(a, b)"
    ),
    "mpi: healthy, in large collectives in a function": Case(
        "mpi",
        """
        def main(a, b):
            for step in range(10**9):
                comm.Allreduce(a, b)
        main(*np.ones((2, 2**22)))
        """,
        says="The ranks move",
    ),
    "mpi: healthy, in a loop that keeps no count": Case(
        "mpi", "a, b = np.ones((2, 2**22))\nwhile True:\n    comm.Allreduce(a, b)"
    ),
    "mpi: healthy, with unequal load": Case("mpi", "while True:\n    time.sleep(0.5 * rank)\n    comm.Barrier()"),
    "mpi: healthy, with unequal load and a prefetching thread": Case(
        "mpi",
        """
        batches = queue.Queue(1)
        threading.Thread(target=lambda: [batches.put(i) for i in itertools.count()], daemon=True).start()
        for step in iter(batches.get, None):
            time.sleep(0.5 * rank)
            comm.Allreduce(a, b)
        """,
    ),
    "mpi: healthy, with an idle worker": Case(
        "mpi",
        """
        def main():
            for step in range(10**9 if rank < 2 else 0):
                comm.sendrecv(rank, 1 - rank, source=1 - rank)
                time.sleep(0.1 * rank)
        main()
        comm.Barrier()
        """,
        says="cannot tell an idle rank from a stuck one", size=3,
    ),
    "mpi: healthy, with an idle worker beside a loop that keeps no count": Case(
        "mpi",
        """
        while rank < 2:
            comm.sendrecv(rank, 1 - rank, source=1 - rank)
            time.sleep(0.1 * rank)
        comm.Barrier()
        """,
        size=3,
    ),
    "mpi: healthy, with unequal load in a short range": Case(
        "mpi", "for step in range(200):\n    time.sleep(0.5 * rank)\n    comm.Allreduce(a, b)"
    ),
    "mpi: healthy, with a long task": Case(
        "mpi", "comm.send(work(1000), 0) if rank else comm.recv()", says="cannot tell slow from stuck"
    ),
    "mpi: nobody waits": Case("mpi", "time.sleep(1000)", says="No rank stayed in a wait for another"),
    # mpi4jax
    "mpi4jax: an empty queue": Case(
        "mpi4jax",
        """
        if rank == 1:
            queue.Queue().get()
        float(step(x)[0, 0])
        """,
        says="no finding, but rank 0 computes or waits in a compiled program, while rank 1 is in host code",
    ),
    "mpi4jax: all receive first": Case(
        "mpi4jax",
        """
        receive = jax.jit(lambda x: mpi4jax.recv(x @ x, source=1 - rank)).lower(x).compile()
        ready()
        receive(x).block_until_ready()  # here
        """,
        "runtime",
    ),
    "mpi4jax: a host call while tracing": Case(
        "mpi4jax",
        """
        def scaled(x):
            return x / comm.allreduce(1)  # here
        if rank == 1:
            jax.jit(scaled)(x)
        comm.Barrier()
        """,
        "compile", [1], "communicates while tracing",
    ),
    "mpi4jax: a long program, while the peer has nothing to do": Case(
        "mpi4jax",
        """
        spin = jax.jit(lambda y: jax.lax.while_loop(lambda y: y[0, 0] > 0, lambda y: y @ y / 200, y))
        spin(0 * x).block_until_ready()
        ready()
        if rank == 0:
            spin(x).block_until_ready()
        queue.Queue().get()
        """,
        says="no finding, but rank 0 computes or waits in a compiled program",
    ),
    "mpi4jax: healthy": Case("mpi4jax", "while True:\n    x = step(x).block_until_ready()"),
}  # fmt: skip
SAMPLE = {"mpi: a skipped barrier", "mpi: healthy, in large collectives"}
SLOW = {
    "jax: a rank ends early",
    "jax: tracing",
    "mpi: an empty queue, beside a worker process and a busy thread",
    "mpi4jax: a long program, while the peer has nothing to do",
}


def marks(name):
    if name in SAMPLE:
        return ()
    return pytest.mark.slow if name in SLOW else pytest.mark.exhaustive


def check(case, folder):
    source = jobs.write(folder, case.runtime, case.body)
    commands = jobs.commands(case.runtime, case.size)
    with jobs.running(folder, commands, case.size, JAX_NUM_CPU_DEVICES=str(case.devices)) as pids:
        if not case.moves:
            jobs.wait_until_still(pids)
        report = peek(pids, None)
    print(report)
    assert (report.cause, report.culprits) == (case.cause, list(case.culprits))
    assert case.says in str(report)
    assert "peek has no history" in report.notes[-1]
    if "# here" in source:
        assert report.site == (str(folder / "job.py"), source.partition("# here")[0].count("\n") + 1)


@pytest.mark.parametrize("name", [pytest.param(name, marks=marks(name)) for name in CASES])
def test_a_job_gets_its_verdict(name, tmp_path, monkeypatch):
    """A job that hangs looks the same for any time. A healthy one looks the more like it, the shorter the watch."""
    monkeypatch.setattr(watching, "SECONDS", 2.0)
    monkeypatch.setattr(watching, "LONGEST", CASES[name].second_watch)
    check(CASES[name], tmp_path)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["jax: an empty queue", "mpi: healthy, with unequal load"])
def test_a_watch_of_the_usual_length_gives_the_same_verdict(name, tmp_path):
    check(CASES[name], tmp_path)
