"""Workloads for ranks of JAX. `serving.py` says what a workload is."""

import itertools
import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
from jax._src.distributed import global_state
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

rank = jax.process_index()
mesh = Mesh(np.array(jax.devices()), ("data",))
rows, whole = NamedSharding(mesh, P("data")), NamedSharding(mesh, P())
new_numbers = itertools.count(2)  # for names and programs that have not been seen before

x = jax.make_array_from_process_local_data(rows, np.full(2, rank + 1, np.float32))
total = jax.jit(jnp.sum)
total(x)


def launches(count):
    yield
    for _ in range(count):
        total(x).block_until_ready()


def launches_ahead_of_the_devices(count):
    yield
    jax.block_until_ready([total(x) for _ in range(count)])


def launches_from_a_thread(count):
    thread = threading.Thread(target=list, args=[launches(count)])
    yield
    thread.start()
    thread.join()


def launches_with_a_late_rank(count):
    yield
    for _ in range(count):
        time.sleep(0.002 * rank)
        total(x).block_until_ready()


def local_launches(count):
    double, local = jax.jit(lambda y: 2 * y), jnp.ones(4)
    double(local)
    yield
    for _ in range(count):
        double(local)


def eager_operations(count):
    def standardise():
        return float(((x - x.mean()) / x.max()).sum())

    standardise()
    yield
    for _ in range(count):
        standardise()


@jax.jit
def update(params, batch):
    return params, batch.sum()


def leaves(count):
    params = [jax.make_array_from_process_local_data(whole, np.full((8, 8), n, np.float32)) for n in range(count)]
    update(params, x)
    yield
    for _ in range(20):
        params, loss = update(params, x)
        loss.block_until_ready()


@jax.jit
def first_of(data, batch):
    return data[0] + batch.sum()


def sharded_batches(megabytes):
    yield from _steps_with_host_data(rows, np.arange(megabytes * 250_000, dtype=np.float32) + rank)


def replicated_host_data(megabytes):
    yield from _steps_with_host_data(whole, np.arange(megabytes * 250_000, dtype=np.float32))


def _steps_with_host_data(sharding, data):
    first_of(jax.make_array_from_process_local_data(sharding, data), x)
    yield
    for step in range(20):
        first_of(jax.make_array_from_process_local_data(sharding, data + step), x).block_until_ready()


def _layers(y, scale):
    for _ in range(10):
        y = jnp.tanh(scale * y) + 1
    return y.sum()


def compilations(count):
    yield
    for scale in itertools.islice(new_numbers, count):
        jax.jit(lambda y, scale=scale: _layers(y, scale))(x).block_until_ready()


def recompilations(count):
    step = jax.jit(_layers)
    yield
    for length in itertools.islice(new_numbers, count):
        batch = jax.make_array_from_process_local_data(rows, np.full(length, rank, np.float32))
        step(batch, 1.0).block_until_ready()


def local_compilations(count):
    yield
    for length in itertools.islice(new_numbers, count):
        jnp.sin(jnp.ones(length)).block_until_ready()


def collectives_in_a_program(count):
    def chain(own):
        y = own
        for _ in range(count):
            y = jax.lax.psum(own * y, "data") / 3
        return y

    yield
    jax.jit(jax.shard_map(chain, mesh=mesh, in_specs=P("data"), out_specs=P()))(x).block_until_ready()


def gathers_to_the_host(count):
    multihost_utils.process_allgather(np.float32(rank))
    yield
    for _ in range(count):
        multihost_utils.process_allgather(np.float32(rank))


def barriers(count):
    yield
    for number in itertools.islice(new_numbers, count):
        global_state.client.wait_at_barrier(f"barrier {number}", 60_000)


def key_waits(count):
    yield
    for number in itertools.islice(new_numbers, count):
        global_state.client.key_value_set(f"key {number} of {rank}", "value")
        global_state.client.blocking_key_value_get(f"key {number} of {1 - rank}", 60_000)


def prints(count):
    yield
    for step in range(count):
        print(f"step {step} loss {1 / (step + 1):.6f}", flush=True)
