"""What it costs to compare large inputs between ranks, and to look at a variable with many leaves."""

import functools
from contextlib import closing

from allranks.cluster.variables import tables
from benchmarks.jobs import BINDING, Plain, Traced, bound
from benchmarks.measuring import interleave, mebibytes, report, timed

ROUNDS = 5
LEAVES = 10_000

WORKLOAD = """
import ctypes, pickle, re, time
import jax, jax.numpy as jnp, numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P

mesh = Mesh(np.array(jax.devices()), ("data",))
rows, whole = NamedSharding(mesh, P("data")), NamedSharding(mesh, P())
x = jax.make_array_from_process_local_data(rows, np.full((2, 4), jax.process_index(), "f"))
replicated = lambda data: jax.make_array_from_callback(data.shape, whole, lambda _: data)
sharded = lambda data: jax.make_array_from_process_local_data(rows, data)
by_columns = lambda data: data.T

def numbers(size, dtype):
    count = size // jnp.dtype(dtype).itemsize
    return np.resize(np.random.default_rng(0).normal(0, 9, 999_983).astype(jnp.dtype(dtype)), (count // 500, 500))

def new_step(inputs):
    step = jax.jit(lambda inputs, x: x.sum() + sum(each[7, 7] for each in inputs))
    return step.lower(inputs, x).compile()

def steps(place, dtype="float32", leaves=1, count=20, is_new=True):
    data = numbers(10_000_000 // leaves, dtype)
    if place is sharded:
        data += jax.process_index()
    def make(number):
        data[0, 0] = number * is_new
        return [place(data.copy()) for _ in range(leaves)]
    step = new_step(make(0))
    began = time.process_time()
    for number in range(count):
        step(make(number), x).block_until_ready()
    return (time.process_time() - began) / count

def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10

def forget_peak():
    ctypes.CDLL(None).malloc_trim(0)  # or the check could use what earlier work has freed
    with open("/proc/self/clear_refs", "w") as file:
        file.write("5")
    return peak()

def growth_at_launch(size, dtype):
    inputs = jax.block_until_ready([replicated(numbers(size, dtype))])
    step = new_step(inputs)
    before = forget_peak()
    step(inputs, x).block_until_ready()
    return peak() - before

def growth_while_computed(size):
    slowly = lambda: jax.lax.fori_loop(0, 3000, lambda _, w: jnp.sin(w), jnp.ones(9999)).sum()
    compute = jax.jit(lambda: [jnp.full((size // 2000, 500), slowly())], out_shardings=whole)
    step = new_step(jax.block_until_ready(compute()))
    before = forget_peak()
    step(compute(), x).block_until_ready()
    time.sleep(0.3)  # in which a copy is read
    return peak() - before

steps(replicated, count=2)
"""
# A cell checks only the first eight new arrays, so the cost falls with the number of steps.
# Integers are only hashed, so they show the floor for any check that reads all elements.
STEPS = {
    "20 steps, the same float32": "steps(replicated, is_new=False)",
    "20 steps, float32": "steps(replicated)",
    "200 steps, float32": "steps(replicated, count=200)",
    "20 steps, bfloat16": "steps(replicated, 'bfloat16')",
    "20 steps, int32": "steps(replicated, 'int32')",
    "20 steps, in 100 leaves": "steps(replicated, leaves=100)",
    "20 steps, a transposed NumPy array": "steps(by_columns)",
    "20 steps, a sharded batch": "steps(sharded)",
}
GROWTHS = {
    "20 MB of float32": "growth_at_launch(20_000_000, 'float32')",
    "200 MB of float32": "growth_at_launch(200_000_000, 'float32')",
    "200 MB of bfloat16": "growth_at_launch(200_000_000, 'bfloat16')",
    "33 MB that are still being computed, the most that is copied": "growth_while_computed(33_000_000)",
    "200 MB that are still being computed": "growth_while_computed(200_000_000)",
}


def main():
    with closing(Plain(BINDING + WORKLOAD)) as plain, closing(Traced(BINDING + WORKLOAD)) as traced:
        for title, expression in STEPS.items():
            variants = {
                "plain": functools.partial(plain.measure, bound(expression)),
                "in a cell": functools.partial(traced.measure, bound(expression)),
            }
            report(f"CPU time of a step with a new input of 10 MB, over {title}", interleave(variants, ROUNDS))
        for title, expression in GROWTHS.items():
            growth = traced.measure(expression) - plain.measure(expression)
            print(f"peak memory added at a launch, {title}: {mebibytes(growth)}", flush=True)
        with traced.running():
            large_variable(traced.ranks)
            many_leaves(traced.ranks)


def large_variable(ranks):
    ranks.healthy("table = replicated(numbers(200_000_000, 'bfloat16')).block_until_ready()\nbefore = forget_peak()")
    print(f"peak memory added at a cell's end, 200 MB of bfloat16: {mebibytes(_growth(ranks))}")
    seconds = timed(lambda: tables.compare(ranks.session.ranks, "table", rtol=0, atol=0))
    print(f"and with compare, which takes {seconds:.2f} s: {mebibytes(_growth(ranks))}", flush=True)
    ranks.healthy("del table")


def _growth(ranks):
    growth = ranks.pull("peak() - before")
    return max(growth.values()) if isinstance(growth, dict) else growth


def many_leaves(ranks):
    """The baseline is the least that any look must do: bring each leaf into NumPy, and pickle it."""
    ranks.healthy(f"tree = {{f'layer{{n}}': replicated(np.full((8, 8), n, 'f')) for n in range({LEAVES})}}")
    live = ranks.session.ranks
    commands = {
        "pickling them on the ranks": lambda: ranks.pull("len(pickle.dumps(jax.tree.map(np.asarray, tree)))"),
        "shapes": lambda: tables.shapes(live, "tree"),
        "compare": lambda: tables.compare(live, "tree", rtol=0, atol=0),
        "pull": lambda: ranks.pull("tree"),
    }
    variants = {name: functools.partial(timed, command) for name, command in commands.items()}
    report(f"{LEAVES:,} leaves", interleave(variants, 3))
