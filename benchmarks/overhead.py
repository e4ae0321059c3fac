"""What the kit adds to a JAX launch, with default settings: in cells, without and with the guard, and recorded."""

import functools
import statistics
from contextlib import ExitStack, closing

from benchmarks.jobs import Plain, Recorded, Traced
from benchmarks.measuring import duration, interleave_for, median_with_interval, ratio, report

WORKLOAD = """
import functools, itertools, time
import jax, jax.numpy as jnp, numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P

mesh = Mesh(np.array(jax.devices()), ("data",))
rows, whole = NamedSharding(mesh, P("data")), NamedSharding(mesh, P())
place = jax.make_array_from_process_local_data
own = np.arange(8, dtype="f").reshape(2, 4) + jax.process_index()
batch, tiny, local = place(rows, own), place(rows, own[0, :1]), jnp.ones(4)
programs = itertools.count(2)

def mean_time(step, count, warm_up=0):
    for _ in range(warm_up):
        step()
    began = time.perf_counter()
    for _ in range(count):
        step()
    return (time.perf_counter() - began) / count

@functools.cache
def model(leaves):
    rng = np.random.default_rng(0)
    return {f"layer{index}": place(whole, rng.normal(size=(8, 8)).astype("f")) for index in range(leaves)}

def steps(leaves, is_fresh):
    '''Time a new program's first two launches together, then the mean of a hundred, and then that of fifty more.'''
    rng, factor, params = np.random.default_rng(0), next(programs), model(leaves)
    update = jax.jit(lambda params, x, rate: (params, x.sum() * rate * factor), donate_argnums=0)

    def step():
        nonlocal params
        if is_fresh:
            params, loss = update(params, place(rows, own + 1), place(whole, np.float32([rng.random()])))
        else:
            params, loss = update(params, batch, rng.random())
        loss.block_until_ready()

    seconds = 2 * mean_time(step, 2), mean_time(step, 100), mean_time(step, 50)
    model(leaves).update(params)  # since its own were donated
    return seconds

total = jax.jit(jax.shard_map(lambda x: jax.lax.psum(x, "data"), mesh=mesh, in_specs=P("data"), out_specs=P()))
double = jax.jit(lambda x: 2 * x)
psum = lambda: total(tiny).block_until_ready()
local_call = lambda: double(local)
eager = lambda: float((batch * 2 + 1).mean() - batch.max())
gather = lambda: multihost_utils.process_allgather(own)
barrier = lambda: jax._src.distributed.global_state.client.wait_at_barrier(f"step {next(programs)}", 60_000)
sync = lambda: multihost_utils.sync_global_devices("step")

def without_board(measure):
    from allranks.rank.notebook import rank as notebook
    voter = notebook._current._tracer.recorder.voter
    board, voter.board = voter.board, None
    result = measure()
    voter.board = board
    return result

psum(), local_call(), eager(), gather(), sync()
"""
PSUM = "mean_time(psum, 600, 40)"
# Each with the seconds that its rounds may take.
CALLS = {
    "smallest psum": (PSUM, 18),
    "local jitted call": ("mean_time(local_call, 5000, 100)", 4),
    "five eager operations, two of them collective": ("mean_time(eager, 60, 5)", 5),
    "process_allgather": ("mean_time(gather, 50, 5)", 5),
    "sync_global_devices": ("mean_time(sync, 50, 5)", 5),
    "wait_at_barrier": ("mean_time(barrier, 50, 5)", 4),
}
STEPS = {
    "100 leaves and a Python scalar": ("steps(100, False)", 15),
    "100 leaves, a fresh batch and a replicated host scalar": ("steps(100, True)", 15),
    "3,000 leaves, a fresh batch and a replicated host scalar": ("steps(3000, True)", 50),
}


def main():
    with ExitStack() as stack:
        plain, control, cells, recorded = (
            stack.enter_context(closing(kind(WORKLOAD))) for kind in (Plain, Plain, Traced, Recorded)
        )
        ways = {
            "plain": plain.measure,
            "plain again, as a control": control.measure,
            "a cell without the guard": functools.partial(cells.measure, guard=False),
            "a cell with the guard": cells.measure,
            "record": recorded.measure,
        }
        for title, (expression, seconds) in CALLS.items():
            variants = _variants(ways, expression)
            if expression == PSUM:
                variants["with the guard, as across hosts"] = lambda: cells.measure(f"without_board(lambda: {PSUM})")
            samples = interleave_for(seconds, variants)
            report(f"{title}, {len(samples['plain'])} rounds", samples)
        for title, (expression, seconds) in STEPS.items():
            _report_steps(title, interleave_for(seconds, _variants(ways, expression)))


def _variants(ways, expression):
    return {name: functools.partial(measure, expression) for name, measure in ways.items()}


def _report_steps(title, samples):
    first, early, later = {}, {}, {}
    for name, rounds in samples.items():
        first[name], early[name], later[name] = zip(*rounds)
    print(f"a step with {title}, {len(samples['plain'])} rounds")
    report("  the first two, with their compilation", first)
    _report_added("  each of launches 3 to 102, of which one compares all weights", early)
    _report_added("  each of launches 103 to 152", later)


def _report_added(title, samples):
    (_, plain), *others = samples.items()
    print(f"{title}: plain {duration(statistics.median(plain))}")
    for name, seconds in others:
        added, low, high = map(duration, median_with_interval([own - base for own, base in zip(seconds, plain)]))
        print(f"    {name}: {ratio(seconds, plain)}, adds {added} ({low} to {high})", flush=True)
