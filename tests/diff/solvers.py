"""Small programs of mpi4py, healthy and faulty. Each follows `COMMON`, and a faulty one marks the line to be named."""

COMMON = """
import time
import numpy as np
from mpi4py import MPI
comm = MPI.COMM_WORLD
rank, size = comm.Get_rank(), comm.Get_size()
rng = np.random.default_rng(3)

def own(whole):
    return np.array_split(whole, size)[rank].copy()

def padded(u, is_periodic=True):
    left, right = (rank - 1) % size, (rank + 1) % size
    before, after = comm.sendrecv(u[-1], right, source=left), comm.sendrecv(u[0], left, source=right)
    if not is_periodic:
        before, after = before * (rank > 0), after * (rank < size - 1)
    return np.concatenate([[before], u, [after]]).astype(u.dtype)

def laplacian(u, is_periodic=True):
    wide = padded(u, is_periodic)
    return wide[:-2] - 2 * u + wide[2:]
"""

_CONJUGATE_GRADIENTS = """
def dot(a, b):
    total = np.array([a @ b])
    comm.Allreduce(MPI.IN_PLACE, total)  # HERE
    return total[0]

stiffness = own(np.geomspace(1e-2, 1e2, 60)).astype(TYPE)
for solve in range(2):
    b = own(rng.normal(size=60)).astype(TYPE)
    x, r, p = np.zeros_like(b), b.copy(), b.copy()
    start = norm = dot(r, r)
    while norm > TOLERANCE * start:
        image = stiffness * p - laplacian(p, False)
        step = norm / dot(p, image)
        x, r = x + step * p, r - step * image
        last, norm = norm, dot(r, r)
        p = r + norm / last * p
    left = stiffness * x - laplacian(x, False) - b
    error = dot(left, left)
"""
_DESCENT = """
rows, w = own(rng.normal(size=(ROWS, 4))), np.ones(4)
for step in range(5):
    gradient = np.empty(4)
    comm.Allreduce(rows.T @ (rows @ w - 1) / len(rows), gradient)  # HERE
    w = w - 0.1 * UPDATE
    loss = comm.allreduce(((rows @ w - 1) ** 2).sum())
"""
_COUPLED_MAPS = """
x = own(rng.random(12))
for step in range(150):
    mean = sum(comm.allgather(x.sum())) / 12
    x = 0.95 * 4 * x * (1 - x) + 0.05 * mean
    energy = comm.allreduce(x @ x)
"""

HEALTHY = {
    "conjugate gradients": _CONJUGATE_GRADIENTS.replace("TYPE", "float").replace("TOLERANCE", "1e-20"),
    "conjugate gradients in float32": _CONJUGATE_GRADIENTS.replace("TYPE", "np.float32").replace("TOLERANCE", "1e-9"),
    "chaos that no reduction feeds": _COUPLED_MAPS,
    "a mean of means": _DESCENT.replace("ROWS", "12").replace("UPDATE", "gradient / size"),
    "timings and bookkeeping": """
began = time.perf_counter()
u = own(rng.normal(size=25))
largest = comm.allreduce(len(u), op=MPI.MAX)
ranks = comm.allreduce(1)
halos = comm.allreduce(2 * (size > 1))
sizes = comm.allreduce(np.eye(size)[rank] * len(u))
peak, owner = comm.allreduce((u.max(), rank), op=MPI.MAXLOC)
mine = comm.Split(rank).allreduce(u.sum())
for root in range(size):
    first = comm.bcast(u[0], root)
mass = comm.allreduce(u.sum())
rate = len(u) / (time.perf_counter() - began)
slowest = comm.reduce(rate, op=MPI.MIN)

def timed(function):
    clock = MPI.Wtime
    before = clock()
    function()
    return clock() - before
seconds = comm.allreduce(timed(comm.Barrier))
""",
    "a timing that the source does not show": """
import timeit
seconds = comm.allreduce(timeit.timeit(comm.Barrier, number=1))
mass = comm.allreduce(own(rng.normal(size=24)).sum())
""",
    "a mass that is noise around zero": """
u = own(np.sin(np.arange(48) * np.pi / 6))
for step in range(5):
    u = u + 0.2 * laplacian(u)
    mass = comm.allreduce(0.1 * u.sum())
    energy = comm.allreduce(u @ u)
""",
    "float32 behind a Python float": """
u = own(rng.random(5000, "f"))
mass = comm.allreduce(float(u.sum()))
""",
    "every form": """
u, total = own(rng.normal(size=(24, 3))), np.zeros(3)
settings = comm.bcast({"name": "secret", "rate": 0.5, "shape": (2, 3)} if rank == 0 else None)
comm.Bcast(bytearray(b"secret"))  # text is not sketched
comm.Bcast([total, MPI.DOUBLE], root=size - 1)
if rank == size - 1:
    total[:] = u.sum(0)
    comm.Reduce(MPI.IN_PLACE, total, root=size - 1)
else:
    comm.Reduce(u.sum(0), None, root=size - 1)
parts = u.sum(0), u.max(0)
requests = [comm.Iallreduce(MPI.IN_PLACE, part, op) for part, op in zip(parts, (MPI.SUM, MPI.MAX))]
MPI.Request.Waitall(requests[::-1])
part = np.zeros(3)
again = comm.Allreduce_init(part, total)
for power in (1, 2):
    part[:] = (u**power).sum(0)
    again.Start()
    while not again.Test():
        pass
again.Free()
both = comm.reduce({"n": len(u), "sum": u.sum()}, op=lambda a, b: {key: a[key] + b[key] for key in a})
""",
}

FAULTY = {
    "a stale halo": """
u = own(rng.normal(size=24))
for step in range(4):
    mass = comm.allreduce(np.abs(u).sum())
    wide = padded(u)
    wide[1:-1] += 0.1 * laplacian(u)
    u = u + 0.2 * (wide[:-2] - 2 * wide[1:-1] + wide[2:])
    energy = comm.allreduce(u @ u)  # HERE
""",
    "a pulse that creeps to a wrong halo": """
u = own(np.exp(-((np.arange(120) - 20.0) ** 2) / 30))
for step in range(100):
    u = u - 0.5 * np.diff(u, prepend=0)
    energy = comm.allreduce(u @ u)  # HERE
""",
    "walls between the ranks in conjugate gradients": HEALTHY["conjugate gradients"].replace(
        "laplacian(p, False)", "np.diff(np.pad(p, 1), 2)"
    ),
    "a sum of means": _DESCENT.replace("ROWS", "12").replace("UPDATE", "gradient"),
    "a mean of unequal means": _DESCENT.replace("ROWS", "13").replace("UPDATE", "gradient / size"),
    "a time step from the root's share": """
u = own(np.linspace(1, 2, 24))
mass = comm.allreduce(u.sum())
dt = comm.bcast(0.1 / u.max())  # HERE
mass = comm.allreduce((u + dt * u).sum())
""",
    "a lost remainder": """
share = 101 // size
odd = comm.reduce(sum(n % 2 == 0 for n in range(rank * share, (rank + 1) * share)))  # HERE
""",
    "a small error in float32": """
u = own(rng.random(1000, np.float32))
mass = comm.allreduce(u.sum())
total = np.zeros(1, np.float32)
request = comm.Iallreduce(np.sum(u * u, keepdims=True) * np.float32(1 + 0.004 * rank), total)  # HERE
request.Wait()
""",
    "an unseeded generator": """
began = time.time()
u = own(np.random.default_rng().normal(size=24))
energy = comm.allreduce(u @ u)  # HERE
""",
}

# These differ where nothing can be compared, so they have no finding, and must not be said to agree.
OPEN = {
    "reductions only on several ranks": """
u = own(rng.normal(size=24))
count = comm.allreduce(len(u))
energy = comm.allreduce(u @ u + 1) if size > 1 else u @ u
""",
    "only a broadcast": """
rate = comm.bcast(0.5)
parts = comm.gather(rate * size)
""",
    "all so small that it may be noise": """
joules = comm.allreduce(1e-21 * (1 + rank))
""",
    "far fewer steps": """
u = own(rng.random(5000, "f"))
for step in range(3 if size > 1 else 20):
    mass = comm.allreduce(np.sum(u * u) * np.float32(1 + 1e-6 * rank))
""",
    "a nudged run that ends at once": """
scale = comm.allreduce(0.3 * (rank == 0))
u = own(np.exp(-((np.arange(120) - 20.0) ** 2) / 30))
for step in range(100 * (scale == 0.3)):
    u = u - 0.5 * np.diff(u, prepend=0)
    energy = comm.allreduce(u @ u)
""",
}

IN_PROGRAMS = """
import jax, jax.numpy as jnp, mpi4jax

@jax.jit
def advance(u):
    def step(u, _):
        mean = mpi4jax.allreduce(u.sum(), MPI.SUM) / 24  # HERE
        return u - 0.1 * (u - MEAN), None
    u = jax.lax.scan(step, u * mpi4jax.bcast(jnp.float32(2), 0), length=3)[0]
    mpi4jax.reduce(u.max(), MPI.MAX, 0)
    return u

u = advance(jnp.asarray(own(rng.normal(size=24))))
energy = comm.allreduce(float(u @ u))
"""
HEALTHY["mpi4jax"] = IN_PROGRAMS.replace("MEAN", "mean")
FAULTY["a local mean in mpi4jax"] = IN_PROGRAMS.replace("MEAN", "2 * mean + u.mean() ** 2")
