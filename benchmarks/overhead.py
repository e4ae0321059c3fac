"""What the kit adds to a JAX launch, with default settings: in cells, without and with the guard, and recorded."""

import functools
from contextlib import ExitStack, closing

from benchmarks.jobs import BINDING, Plain, Recorded, Traced, bound
from benchmarks.measuring import interleave_for, report, report_added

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

def steps(leaves, is_fresh, check=lambda params: None):
    '''Time a new program's first two launches together, the mean of a hundred with one `check`, and of fifty more.'''
    rng, factor, params = np.random.default_rng(0), next(programs), model(leaves)
    update = jax.jit(lambda params, x, rate: (params, x.sum() * rate * factor), donate_argnums=0)

    def step():
        nonlocal params
        if is_fresh:
            params, loss = update(params, place(rows, own + 1), place(whole, np.float32([rng.random()])))
        else:
            params, loss = update(params, batch, rng.random())
        loss.block_until_ready()

    first = 2 * mean_time(step, 2)
    early = mean_time(lambda: check(params), 1) / 100 + mean_time(step, 100)
    seconds = first, early, mean_time(step, 50)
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
# The least that any kit must do in Python, without the hooks by which it would get there.
FLOORS = """
from allranks.rank.probes.jax.private.dispatching import forget_dispatch
from allranks.trace.records import Kind, State
from allranks.trace.writing.live import Ring

ring, rank = Ring(), jax.process_index()
os.mkfifo(f"votes of {rank}")
sync()
own_votes, peers_votes = (os.open(f"votes of {each}", os.O_RDWR) for each in (rank, 1 - rank))

def recorded_psum():
    serial = ring.append(Kind.COLLECTIVE, State.ENTERED, 0, 1, 1, 1)
    total(tiny).block_until_ready()
    ring.advance(serial, State.DONE)

def voted_psum():
    os.write(own_votes, b".")
    os.read(peers_votes, 1)
    recorded_psum()

def steps_with_bare_check(*arguments):
    def check(params):
        forget_dispatch()  # only Python dispatch shows all arguments
        return [np.asarray(leaf.addressable_data(0)).tobytes() for leaf in params.values()]
    return steps(*arguments, check)
"""
PSUM_FLOORS = {"floor: plain with a bare record": "recorded_psum", "floor: with a bare vote too": "voted_psum"}
# A suspended agent finds all its timers due. So a turn must be long enough for that to count little.
PSUM = "mean_time(psum, 2500, 40)"
# Each with the seconds that its rounds may take.
PSUMS = {"smallest psum": (PSUM, 36), "smallest psum, bound": (bound(PSUM), 18)}
CALLS = {
    "local jitted call": ("mean_time(local_call, 5000, 100)", 3),
    "five eager operations, two of them collective, bound": (bound("mean_time(eager, 60, 5)"), 4),
    "process_allgather, bound": (bound("mean_time(gather, 50, 5)"), 4),
    "sync_global_devices, bound": (bound("mean_time(sync, 50, 5)"), 4),
    "wait_at_barrier": ("mean_time(barrier, 50, 5)", 3),
}
STEPS = {
    "100 leaves and a Python scalar": ("steps(100, False)", 12),
    "100 leaves and a Python scalar, bound": (bound("steps(100, False)"), 8),
    "100 leaves, a fresh batch and a replicated host scalar, bound": (bound("steps(100, True)"), 8),
    "3,000 leaves, a fresh batch and a replicated host scalar, bound": (bound("steps(3000, True)"), 36),
}


def main():
    with ExitStack() as stack:
        plain, cells, recorded = (
            stack.enter_context(closing(kind(BINDING + WORKLOAD))) for kind in (Plain, Traced, Recorded)
        )
        control = stack.enter_context(closing(Plain(BINDING + WORKLOAD + FLOORS)))
        ways = {
            "plain": plain.measure,
            "plain again, as a control": control.measure,
            "a cell without the guard": functools.partial(cells.measure, guard=False),
            "a cell with the guard": cells.measure,
            "record": recorded.measure,
        }
        for title, (expression, seconds) in PSUMS.items():
            variants = _variants(ways, expression)
            across_hosts = f"without_board(lambda: {expression})"
            variants["with the guard, as across hosts"] = functools.partial(cells.measure, across_hosts)
            for name, step in PSUM_FLOORS.items():
                variants[name] = functools.partial(control.measure, expression.replace("psum", step))
            _report_calls(title, interleave_for(seconds, variants))
        for title, (expression, seconds) in CALLS.items():
            _report_calls(title, interleave_for(seconds, _variants(ways, expression)))
        for title, (expression, seconds) in STEPS.items():
            variants = _variants(ways, expression)
            floor = expression.replace("steps", "steps_with_bare_check")
            variants["floor: plain, reading all weights once"] = functools.partial(control.measure, floor)
            _report_steps(title, interleave_for(seconds, variants))


def _variants(ways, expression):
    return {name: functools.partial(measure, expression) for name, measure in ways.items()}


def _report_calls(title, samples):
    report(f"{title}, {len(samples['plain'])} rounds", samples)


def _report_steps(title, samples):
    first, early, later = {}, {}, {}
    for name, rounds in samples.items():
        first[name], early[name], later[name] = zip(*rounds)
    print(f"a step with {title}, {len(samples['plain'])} rounds")
    report("  the first two, with their compilation", first)
    report_added("  each of launches 3 to 102, of which one compares all weights", early)
    report_added("  each of launches 103 to 152", later)
