"""Generated programs with known verdicts: seeded random ones, and a matrix over mpi4jax's collectives."""

import itertools
import random
from dataclasses import dataclass
from typing import NamedTuple

from allranks.report import evidence_of
from tests.ranks import JAX_SETUP, MPI_SETUP

SETUPS = {
    "jax": JAX_SETUP
    + """
import functools

@functools.cache
def tools(members, kind):
    team = Mesh(np.array([d for d in jax.devices() if d.process_index in members]), ("data",))
    function = {"sum": lambda x: x.sum(0), "max": lambda x: x.max(0), "gather": lambda x: x + 0}[kind]
    return NamedSharding(team, P("data")), jax.jit(function, out_shardings=NamedSharding(team, P()))

def data(members, kind, n):
    return jax.make_array_from_process_local_data(tools(members, kind)[0], np.ones((1, n), np.float32))

def collective(members, kind, n):
    return functools.partial(tools(members, kind)[1], data(members, kind, n))

def barrier(members, name):
    return functools.partial(client.wait_at_barrier, name, 60_000, list(members))

work = lambda: jnp.arange(8.0).sum().block_until_ready()
""",
    "mpi": MPI_SETUP
    + """
import functools, itertools

teams = {}
for members in (c for n in range(2, size + 1) for c in itertools.combinations(range(size), n)):
    teams[members] = comm.Split(0 if rank in members else MPI.UNDEFINED)

def collective(members, kind, n):
    if kind == "gather":
        return functools.partial(teams[members].Allgather, np.ones(n), np.empty(n * len(members)))
    return functools.partial(teams[members].Allreduce, np.ones(n), np.empty(n), {"sum": MPI.SUM, "max": MPI.MAX}[kind])

barrier = lambda members, name: teams[members].Barrier
work = lambda: np.arange(8.0).sum()
""",
}


@dataclass(frozen=True)
class Program:
    source: str
    causes: frozenset = frozenset(["none"])
    rank: int = -1  # where the fault was planted
    members: tuple = ()
    line: int = 0
    position: int | None = None
    nans: bool = False

    def fault_in(self, report):
        """What is wrong with a verdict on this program, or None."""
        if report.cause not in self.causes:
            return f"cause {report.cause}, wanted {sorted(self.causes)}"
        if report.cause == "none":
            return None
        finding = evidence_of(report)[1].findings[0]
        if self.line not in {side.frame.line for side in finding.sides if side.frame}:
            return f"line {self.line} is not shown"
        if self.position and finding.position not in (None, self.position):
            return f"position {finding.position}, wanted {self.position}"
        if not any(self.rank in side.ranks for side in finding.sides):
            return f"rank {self.rank} is not shown"
        # Between two ranks, or in a circle, nothing says which one departs.
        undecided = report.cause == "cycle" or (len(self.members) == 2 and report.cause != "error")
        if report.culprits != [self.rank] and not (undecided and set(report.culprits) <= set(self.members)):
            return f"culprits {report.culprits}, wanted [{self.rank}]"
        return None


def ranks_for(seed):
    return 2 + seed % 3


class _Meeting(NamedTuple):
    members: tuple
    kind: str
    length: int
    index: int  # of its line
    position: int | None  # among the collectives of its members


def random_program(seed, runtime, *, faulty, salt=""):
    """A few collectives and barriers among random teams, with one planted fault if it is to be `faulty`.

    `salt` keeps barrier names apart when one cluster runs a seed twice.
    """
    rng, size = random.Random(seed), ranks_for(seed)
    lines, meetings, positions = [], [], {}
    for length in range(1, rng.randint(4, 8) + 1):
        members = tuple(sorted(rng.sample(range(size), rng.choice([size, rng.randint(2, size)]))))
        if rng.random() < 0.4:
            lines.append(f"if rank == {rng.randrange(size)}: {rng.choice(['work()', 'time.sleep(0.03)'])}")
        # One barrier at most in an MPI team: two would be alike, so that skipping the first is legal.
        has_barrier = any(each.members == members and each.kind == "barrier" for each in meetings)
        is_barrier = rng.random() < 0.2 and not has_barrier
        kind = "barrier" if is_barrier else rng.choice(["sum", "max", "gather"])
        position = None
        if not is_barrier or runtime == "mpi":
            position = positions[members] = positions.get(members, 0) + 1
        meetings.append(_Meeting(members, kind, length, len(lines), position))
        lines.append(_line(members, kind, length, f"{seed}{salt}"))
    if not faulty:
        return Program("\n".join(lines))
    return _with_fault(rng, lines, rng.choice(meetings), runtime)


def _with_fault(rng, lines, meeting, runtime):
    members, kind, n, index, position = meeting
    rank = rng.choice(members)
    faults = ["skip", "extra", "raise"]
    if kind != "barrier":
        faults += ["shape", "kind"]
    elif runtime == "jax":
        faults.append("name")
    fault = rng.choice(faults)
    causes = {"mismatch"}
    if fault == "skip":
        lines[index] = lines[index].replace(":", f" and rank != {rank}:", 1)
        causes = {"absent", "cycle"}
    elif fault == "extra":
        lines.insert(index, f"if rank == {rank}: collective({members}, 'sum', 11)()")
        causes = {"absent"}
    elif fault == "raise":
        lines.insert(index, f"if rank == {rank}: raise ValueError('planted')")
        causes = {"error"}
    elif fault == "shape":
        lines[index] = lines[index].replace(f"', {n})", f"', 12 if rank == {rank} else {n})")
    elif fault == "kind":
        other = "max" if kind == "sum" else "sum"
        lines[index] = lines[index].replace(repr(kind), f"{other!r} if rank == {rank} else {kind!r}")
    else:
        lines[index] = lines[index].replace("')()", f"' + 'x' * (rank == {rank}))()")
    return Program("\n".join(lines), frozenset(causes), rank, members, index + 1, position)


def _line(members, kind, n, name):
    call = f"barrier({members}, '{name}/{n}')" if kind == "barrier" else f"collective({members}, {kind!r}, {n})"
    return f"if rank in {members}: {call}()"


MATRIX_SETUP = (
    MPI_SETUP
    + """
import functools, jax, jax.numpy as jnp, mpi4jax
twin = comm.Dup()

def call(name, n=2, dtype="float32", root=0, op=MPI.SUM, on=comm):
    options = {"comm": on}
    options |= {"root": root} if name in ("bcast", "gather", "reduce", "scatter") else {}
    options |= {"op": op} if name in ("allreduce", "reduce", "scan") else {}
    shape = (size, n) if name == "alltoall" or (name == "scatter" and rank == root) else (n,)
    operands = [] if name == "barrier" else [np.ones(shape, dtype)]
    return getattr(mpi4jax, name)(*operands, **options)

def launch(*steps):
    jax.block_until_ready(jax.jit(lambda: [call(name, **options) for name, options in steps])())
"""
)
COLLECTIVES = ("allgather", "allreduce", "alltoall", "barrier", "bcast", "gather", "reduce", "scan", "scatter")
_WRONG = {
    "root": ("root", "1", ("bcast", "gather", "reduce", "scatter")),
    "reduction": ("op", "MPI.MAX", ("allreduce", "reduce", "scan")),
    "dtype": ("dtype", "'int32'", [name for name in COLLECTIVES if name != "barrier"]),
    "count": ("n", "3", [name for name in COLLECTIVES if name != "barrier"]),
    "communicator": ("on", "twin", COLLECTIVES),
}
_CALL_LINE = next(n for n, line in enumerate(MATRIX_SETUP.split("\n"), 2) if "getattr(mpi4jax" in line)


def matrix():
    """(name, faulty program, healthy twin) on three ranks. The fault is always at the second collective."""
    for index, (name, cause, odd, usual) in enumerate(_matrix_faults()):
        rank = index % 3
        source = f"launch(*({odd} if rank == {rank} else {usual}))"
        yield name, Program(source, frozenset([cause]), rank, (0, 1, 2), _CALL_LINE, 2), Program(f"launch(*{odd})")


def _matrix_faults():
    """The name and cause of each fault, the odd rank's steps, and the others'."""
    for a, b in itertools.combinations(COLLECTIVES, 2):
        yield f"{a} and {b} swapped", "order", _steps(b, a), _steps(a, b)
    for name in COLLECTIVES:
        yield f"{name} missing", "absent", _steps(), _steps(name)
    for field, (option, value, names) in _WRONG.items():
        for name in names:
            odd = _steps(name, options=f"{option!r}: {value}")
            yield f"{name} with another {field}", "mismatch", odd, _steps(name)


def _steps(*names, options=""):
    """The source of a list of steps for `launch`, after one that all ranks agree on."""
    steps = ["('allreduce', {'n': 5})"]
    for name in names:
        steps.append(f"({name!r}, {{{options}}})")
    return f"[{', '.join(steps)}]"
