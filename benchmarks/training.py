"""A Flax training loop under `allranks record`, beside two plain jobs: one as the baseline, and one as a control.

The three take turns by epoch. On NVIDIA GPUs, where all ranks share the first: python -m benchmarks.training RANKS
"""

import functools
import statistics
import sys
import time
from collections import defaultdict
from contextlib import ExitStack, closing

from benchmarks.jobs import Plain, Recorded
from benchmarks.measuring import duration, interleave_for, report, timed
from tests.gpu.conftest import ON_GPUS, OWN_HOST, SHARED

WORKLOAD = """
import gc, queue, threading, time
import flax.linen as nn
import jax, jax.numpy as jnp, numpy as np, optax
from flax.training.train_state import TrainState
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P

WORDS, LENGTH, WIDTH, ROWS = 256, 32, 64, 8
mesh = Mesh(np.array(jax.devices()), ("data",))
rows, whole = NamedSharding(mesh, P("data")), NamedSharding(mesh, P())

class Transformer(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(WORDS, WIDTH)(tokens) + nn.Embed(LENGTH, WIDTH)(jnp.arange(LENGTH))
        for _ in range(2):
            x += nn.MultiHeadAttention(4)(nn.LayerNorm()(x), mask=nn.make_causal_mask(tokens))
            x += nn.Dense(WIDTH)(nn.gelu(nn.Dense(4 * WIDTH)(nn.LayerNorm()(x))))
        return nn.Dense(WORDS)(nn.LayerNorm()(x))

def create_state():
    model = Transformer()
    params = model.init(jax.random.key(0), jnp.zeros((1, LENGTH), int))
    rate = optax.warmup_cosine_decay_schedule(0, 1e-3, 100, 10_000)
    optimizer = optax.chain(optax.clip_by_global_norm(1), optax.adamw(rate))
    return TrainState.create(apply_fn=model.apply, params=params, tx=optimizer)

def update(state, batch):
    def loss_of(params):
        logits = state.apply_fn(params, batch["tokens"])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch["next"]).mean()

    loss, grads = jax.value_and_grad(loss_of)(state.params)
    return state.apply_gradients(grads=grads), {"loss": loss, "gradient": optax.tree.norm(grads)}

def load(batches):
    text = np.cumsum(np.random.default_rng(0).integers(3, size=1_000_000)).astype(np.int32) % WORDS
    rng = np.random.default_rng(jax.process_index())
    while True:
        windows = text[rng.integers(len(text) - LENGTH, size=(ROWS, 1)) + np.arange(LENGTH + 1)]
        batches.put({"tokens": windows[:, :-1], "next": windows[:, 1:]})

def epoch(steps):
    global state
    began = time.perf_counter()
    for step in range(steps):
        batch = jax.make_array_from_process_local_data(rows, batches.get())
        state, metrics = train_step(state, batch)
        if step % 10 == 0:
            print(f"step {int(state.step)}: loss {float(metrics['loss']):.4f}")
    jax.block_until_ready(state)
    return (time.perf_counter() - began) / steps

batches = queue.Queue(4)
threading.Thread(target=load, args=(batches,), daemon=True).start()
state = jax.jit(create_state, out_shardings=whole)()
train_step = jax.jit(update, donate_argnums=0)
epoch(5)

allowances = [each for each in gc.get_objects() if type(each).__name__ == "TimeAllowance"]
paused_at = time.monotonic()

def next_epoch(steps):
    '''The kit spends a share of the time that passes on copying variables. The other jobs' turns must not count.'''
    global paused_at
    for allowance in allowances:
        allowance.due += time.monotonic() - paused_at
    seconds = epoch(steps)
    paused_at = time.monotonic()
    return seconds
"""
KINDS = {"plain": Plain, "plain again, as a control": Plain, "record": Recorded}
EPOCH_SECONDS = 0.25


def main():
    compare(WORKLOAD, ranks=2, starts=4, seconds=42)


def compare(workload, *, ranks, starts, seconds, env=()):
    """Start the jobs several times, each for about `seconds`: a process keeps its luck with its memory's layout."""
    steps, start_and_exit, whole = defaultdict(list), defaultdict(list), defaultdict(list)
    for _ in range(starts):
        with ExitStack() as stack:
            jobs, fixed = {}, {}
            for name, kind in KINDS.items():
                began = time.perf_counter()
                jobs[name] = stack.enter_context(closing(kind(workload, env=env, size=ranks)))
                fixed[name] = time.perf_counter() - began
            step_seconds = [job.measure("next_epoch(10)") for job in jobs.values()]
            count = 10 * max(1, round(EPOCH_SECONDS / statistics.median(step_seconds) / 10))  # it prints every tenth
            variants = {name: functools.partial(job.measure, f"next_epoch({count})") for name, job in jobs.items()}
            for name, epochs in interleave_for(seconds - sum(fixed.values()), variants).items():
                fixed[name] += timed(jobs[name].finish)
                steps[name] += epochs
                start_and_exit[name].append(fixed[name])
                whole[name].append(fixed[name] + count * sum(epochs))
    report(f"a step on {ranks} ranks, over {len(steps['plain'])} epochs of about {duration(EPOCH_SECONDS)}", steps)
    report("start, compilation, first steps and exit", start_and_exit)
    report("the whole job", whole)


if __name__ == "__main__":
    compare(OWN_HOST + WORKLOAD, ranks=int(sys.argv[1]), starts=1, seconds=60, env=ON_GPUS | SHARED)
