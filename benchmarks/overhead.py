"""What tracing and the guard add to a launch."""

import functools
from contextlib import closing

from benchmarks.jobs import Plain, Traced, variants
from benchmarks.measuring import interleave, report

WORKLOAD = """
import threading, time
import jax, jax.numpy as jnp, numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P

mesh = Mesh(np.array(jax.devices()), ("data",))
rows, whole = NamedSharding(mesh, P("data")), NamedSharding(mesh, P())
rng = np.random.default_rng(0)
place = lambda where, *shape: jax.make_array_from_process_local_data(where, rng.normal(size=shape).astype("f") / 8)
rate = 0.01
params = [(place(whole, 48, 48), place(whole, 48)) for _ in range(50)]
batch, tiny, local = place(rows, 96, 48), place(rows, 1), jnp.ones(4)

def loss(params, x):
    for w, b in params:
        x = jnp.tanh(x @ w + b)
    return jnp.mean(x**2)

@jax.jit
def update(params, x, rate):
    value, grads = jax.value_and_grad(loss)(params, x)
    return jax.tree.map(lambda p, g: p - rate * g, params, grads), value

def train():
    global params
    params, value = update(params, batch, rate)
    value.block_until_ready()

total = jax.jit(jax.shard_map(lambda x: jax.lax.psum(x, "data"), mesh=mesh, in_specs=P("data"), out_specs=P()))
double = jax.jit(lambda x: 2 * x)
psum, local_call = lambda: total(tiny).block_until_ready(), lambda: double(local)

def mean_time(step, count, warm_up, clock=time.perf_counter):
    for _ in range(warm_up):
        step()
    began = clock()
    for _ in range(count):
        step()
    return (clock() - began) / count

def python_cpu():
    clocks = [time.pthread_getcpuclockid(thread.ident) for thread in threading.enumerate()]
    return sum(map(time.clock_gettime, clocks))

def late_psum():
    until = time.perf_counter() + 40e-6
    while time.perf_counter() < until:
        pass
    psum()

def without_board(measure):
    from allranks.rank.notebook import rank as notebook
    voter = notebook._current._tracer.recorder.voter
    board, voter.board = voter.board, None
    result = measure()
    voter.board = board
    return result

train(), psum(), local_call()
"""
# A step's warm-up passes a cell's first launches, at which all weights are compared.
STEP = "mean_time(train, 25, 4)"
PSUM = "mean_time(psum, 500, 40)"
WORK = {
    "training step, 100 arrays and a scalar": STEP,
    "its first two steps in a cell": "2 * mean_time(train, 2, 0)",
    "CPU time of Python's threads in a step": "mean_time(train, 25, 4, python_cpu)",
    "smallest psum": PSUM,
    "local jitted call": "mean_time(local_call, 10_000, 100)",
}


def main():
    with closing(Plain(WORKLOAD)) as plain, closing(Plain(WORKLOAD)) as control, closing(Traced(WORKLOAD)) as traced:
        for title, expression in WORK.items():
            ways = variants(plain, traced, expression)
            ways["plain again, as a control"] = functools.partial(control.measure, expression)
            if expression == STEP:
                ways["traced, --no-values"] = functools.partial(traced.measure, STEP, guard=False, values=False)
                ways["with the guard, --nans"] = functools.partial(traced.measure, STEP, nans=True)
            if expression == PSUM:
                ways["plain, after a busy wait of 40 us"] = lambda: plain.measure("mean_time(late_psum, 500, 40)")
                ways["with the guard, as across hosts"] = lambda: traced.measure(f"without_board(lambda: {PSUM})")
            report(title, interleave(ways, 31))
