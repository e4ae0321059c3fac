"""Generated programs that run to their end and are wrong, each with its healthy twin."""

import random
from dataclasses import dataclass

from tests.accuracy.generated import ranks_for
from tests.ranks import JAX_SETUP, MPI_SETUP

SETUPS = {
    "jax": JAX_SETUP
    + """
everywhere = lambda data: jax.make_array_from_process_local_data(whole, np.asarray(data, np.float32))
step = jax.jit(lambda x, inputs: x.sum() + sum(jnp.sum(each) for each in inputs.values()))
""",
    "mpi": MPI_SETUP + "right, left = (rank + 1) % size, (rank - 1) % size",
}
_HOLDERS = ["float({})", "np.int32({})", "np.full({n}, {})", "jnp.full({n}, {}) + 0.5", "everywhere(np.full({n}, {}))"]
_RISKS = ["jnp.log({})", "jnp.sqrt({})", "jnp.arcsin({} / 2 - 0.9)", "{} ** 0.5"]
_WRAPPERS = [
    "risky(x)",
    "jax.jit(risky)(x)",
    "jax.checkpoint(risky)(x)",
    "jax.lax.cond(x.size > 0, risky, abs, x)",
    "jax.lax.scan(lambda y, _: (y, risky(y)), x, length=2)[1]",
    "jax.lax.fori_loop(0, 1, lambda _, y: risky(y), x)",
    "jax.shard_map(risky, mesh=mesh, in_specs=P('data'), out_specs=P('data'))(x)",
    "jax.grad(lambda y: (y * risky(y)).sum())(x)",
]


@dataclass(frozen=True)
class Program:
    source: str
    cause: str = "none"
    culprits: tuple = ()
    line: int = 0
    says: str = ""
    nans: bool = False

    def fault_in(self, report):
        """What is wrong with a verdict on this program, or None."""
        found = report.cause, tuple(report.culprits), report.site.line if report.site else 0
        if found != (self.cause, self.culprits, self.line):
            return f"{found}, wanted {self.cause, self.culprits, self.line}"
        return None if self.says in str(report) else f"it does not say {self.says!r}"


def twins(seed, runtime):
    """The faulty program and the healthy one. They differ in whether `odd` is ever true."""
    rng, size = random.Random(seed), ranks_for(seed)
    kinds = {"jax": [_unequal_input, _nan], "mpi": [_unequal_counts, _changed_buffer]}[runtime]
    rank = rng.randrange(size)
    faulty = kinds[seed // 3 % 2](rng, size, rank)
    source = f"odd = rank == {rank}\n{faulty.source}"
    healthy = Program(f"odd = False\n{faulty.source}", nans=faulty.nans)
    return Program(source, faulty.cause, faulty.culprits, faulty.line + 1, faulty.says, faulty.nans), healthy


def _unequal_input(rng, size, rank):
    names, start = ["a", "b", "c"][: rng.randint(1, 3)], rng.randrange(4)
    planted = rng.choice(names)
    items = []
    for name in names:
        value = f"i + 1 + (odd and i >= {start})" if name == planted else "i"
        items.append(f"{name!r}: " + rng.choice(_HOLDERS).format(value, n=rng.choice([1, 5, 16])))
    source = f"for i in range(5):\n    step(x, jax.block_until_ready({{{', '.join(items)}}})).block_until_ready()"
    return Program(source, "values", (rank,) * (size > 2), 2, f"inputs[{planted!r}]")


def _nan(rng, size, rank):
    start = rng.randrange(3)
    source = f"risky = lambda y: {rng.choice(_RISKS).format('y')}\n"
    source += f"f = jax.jit(lambda x: {rng.choice(_WRAPPERS)}.mean())\n"
    source += f"for i in range(3): f(spread([1 + rank / 4, -1 if odd and i >= {start} else 1]))"
    return Program(source, "nan", (rank,), 1, f"launch {start + 1} of", nans=True)


def _unequal_counts(rng, size, rank):
    counts, root = [rng.randint(2, 6) for _ in range(size)], rng.randrange(size)
    name, arguments = rng.choice([
        ("Gatherv", f"np.ones(counts[rank] - odd), [np.empty(99), counts], {root}"),
        ("Scatterv", f"[np.ones(99), counts], np.empty(counts[rank] + odd), {root}"),
        ("Allgatherv", "np.ones(counts[rank] - odd), [np.empty(99), counts]"),
        ("Alltoallv", "[np.ones(99), [n - odd for n in counts]], [np.empty(99), [counts[rank]] * size]"),
    ])  # fmt: skip
    culprits = (rank,) * (size > 2 and name.startswith("All"))
    return Program(f"counts = {counts}\ncomm.{name}({arguments})", "mismatch", culprits, 2, f"counts of {name}")


def _changed_buffer(rng, size, rank):
    length = rng.choice([1, 50, 5000, 200_000])
    source = f"data = np.ones({length}, {rng.choice('fdi')!r})\nrequest = comm.{rng.choice(['Isend', 'Issend'])}"
    source += f"(data, right)\ndata[{rng.randrange(length)}] += odd\ncomm.Recv(data.copy(), left)\nrequest.Wait();"
    return Program(source, "values", (rank,), 2, "changed the buffer")
