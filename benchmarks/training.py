"""A Flax training loop under `allranks record`, beside two plain jobs: one as the baseline, and one as a control.

The three take turns by epoch. On NVIDIA GPUs, where all ranks share the first: python -m benchmarks.training RANKS
"""

import functools
import sys
import time
from collections import defaultdict
from contextlib import ExitStack, closing

from benchmarks.jobs import BINDING, WITHOUT_SAVINGS, Plain, Recorded, bound
from benchmarks.measuring import interleave_for, report, report_added, timed
from tests.gpu.conftest import ON_GPUS, OWN_HOST, SHARED

WORKLOAD = """
import functools, queue, threading, time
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

def load(batches, count):
    text = np.cumsum(np.random.default_rng(0).integers(3, size=1_000_000)).astype(np.int32) % WORDS
    rng = np.random.default_rng(jax.process_index())
    while True:
        windows = text[rng.integers(len(text) - LENGTH, size=(count, 1)) + np.arange(LENGTH + 1)]
        batches.put({"tokens": windows[:, :-1], "next": windows[:, 1:]})

@functools.cache
def loader(count):
    batches = queue.Queue(4)
    threading.Thread(target=load, args=(batches, count), daemon=True).start()
    return batches

def epoch(steps, scale=1):
    global state
    began = time.perf_counter()
    for step in range(steps):
        batch = jax.make_array_from_process_local_data(rows, loader(scale * ROWS).get())
        state, metrics = train_step(state, batch)
        if step % 10 == 0:
            print(f"step {int(state.step)}: loss {float(metrics['loss']):.4f}")
    jax.block_until_ready(state)
    return (time.perf_counter() - began) / steps

state = jax.jit(create_state, out_shardings=whole)()
train_step = jax.jit(update, donate_argnums=0)
epoch(5)
"""
KINDS = {"plain": Plain, "plain again, as a control": Plain, "record": Recorded}
EPOCH_SECONDS = 0.5  # a suspended agent finds all its timers due, which would count too much in shorter turns
EPOCH = "next_turn(epoch, {steps})"
# Each with the seconds that its rounds may take after a start.
EPOCHS = {
    "a step, bound": (bound(EPOCH), 17),
    "a step, as launched": (EPOCH, 5),
    "a step with four times the batch, bound": (bound("next_turn(epoch, {steps}, 4)"), 12),
}


def main():
    compare(WORKLOAD, EPOCHS, ranks=2, starts=3)


def compare(workload, epochs, *, ranks, starts, env=(), kinds=KINDS):
    """Start the jobs several times: a process keeps its luck with its memory's layout."""
    steps = {title: defaultdict(list) for title in epochs}
    start_and_exit = defaultdict(list)
    for _ in range(starts):
        with ExitStack() as stack:
            jobs, fixed = {}, {}
            for name, kind in kinds.items():
                began = time.perf_counter()
                jobs[name] = stack.enter_context(
                    closing(kind(BINDING + workload + WITHOUT_SAVINGS, env=env, size=ranks))
                )
                fixed[name] = time.perf_counter() - began
            for title, (expression, seconds) in epochs.items():
                for name, times in _take_turns(jobs, expression, seconds).items():
                    steps[title][name] += times
            for name, job in jobs.items():
                start_and_exit[name].append(fixed[name] + timed(job.finish))
    for title, samples in steps.items():
        report_added(f"{title}, on {ranks} ranks, {len(samples['plain'])} epochs", samples)
    report("start, compilation, first steps and exit", start_and_exit)


def _take_turns(jobs, expression, seconds):
    """Return the time of a step in each epoch, by job."""
    for job in jobs.values():
        job.measure(expression.format(steps=10))  # which may compile
    step_seconds = jobs["plain"].measure(expression.format(steps=10))
    count = 10 * max(1, round(EPOCH_SECONDS / step_seconds / 10))  # it prints every tenth
    epoch = expression.format(steps=count)
    return interleave_for(seconds, {name: functools.partial(job.measure, epoch) for name, job in jobs.items()})


if __name__ == "__main__":
    compare(OWN_HOST + WORKLOAD, {"a step": (EPOCH, 45)}, ranks=int(sys.argv[1]), starts=1, env=ON_GPUS | SHARED)
