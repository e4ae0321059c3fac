"""`allranks diff SCRIPT` on a training script, beside its plain runs: the time in all, and each run's largest rank."""

import contextlib
import socket
import sys
import tempfile
from pathlib import Path

from allranks.english import counted
from benchmarks.measuring import duration, job_commands, mebibytes, run_commands
from tests.ranks import ALLRANKS

STEPS = 900
# Each process reports its peak through a socket, since `diff` hides the output of further runs and undoes their files.
SCRIPT = f"""
import atexit, os, re, socket
import jax, jax.numpy as jnp, numpy as np, optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P

@atexit.register
def report_peak():
    peak = re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]
    socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM).sendto(f"{{COUNT}} {{peak}}".encode(), "peaks")

COUNT, WIDTH, ROWS, FAULTY_FROM = jax.device_count(), 256, 1024, int(os.environ["FAULTY_FROM"])
mesh = Mesh(np.array(jax.devices()), ("data",))
optimizer, rng = optax.adam(1e-3), np.random.default_rng(0)

def loss_of(params, x):
    hidden = x
    for layer in params:
        hidden += jnp.tanh(hidden @ layer["kernel"] + layer["bias"])
    return jnp.mean((hidden - jnp.sin(x)) ** 2)

def gradients(params, x, is_faulty):
    loss, grads = jax.value_and_grad(loss_of)(params, x)
    return (jax.lax.psum if is_faulty else jax.lax.pmean)((loss, grads), "data")

@jax.jit(static_argnums=3, donate_argnums=(0, 1))
def train_step(params, state, x, is_faulty):
    specs = dict(mesh=mesh, in_specs=(P(), P("data")), out_specs=P(), check_vma=False)
    loss, grads = jax.shard_map(lambda params, x: gradients(params, x, is_faulty), **specs)(params, x)
    updates, state = optimizer.update(grads, state)
    return optax.apply_updates(params, updates), state, loss

def create_state():
    kernels = jax.random.normal(jax.random.key(0), (4, WIDTH, WIDTH)) / WIDTH
    params = [dict(kernel=kernel, bias=jnp.zeros(WIDTH)) for kernel in kernels]
    return params, optimizer.init(params)

params, state = jax.jit(create_state, out_shardings=NamedSharding(mesh, P()))()
data = rng.normal(size=(8, ROWS, WIDTH)).astype(np.float32)
for step in range({STEPS}):
    x = jax.make_array_from_callback((ROWS, WIDTH), NamedSharding(mesh, P("data")), data[step % 8].__getitem__)
    params, state, loss = train_step(params, state, x, step >= FAULTY_FROM)
    if step % 10 == 9:
        print(step, float(loss))
if jax.process_index() == 0:
    np.savez("weights.npz", *jax.tree.leaves(params))
"""
# The first step that is faulty, and the exit status.
VARIANTS = {"healthy": (STEPS, 0), "faulty": (0, 1), "faulty only in its last step": (STEPS - 1, 1)}


def main(variants=VARIANTS):
    plain_seconds, plain_peaks = {}, {}
    for size in (1, 2):
        plain_seconds[size], peaks = measure(size, STEPS, 0)
        plain_peaks[size] = max(peak for _, peak in peaks)
        print(
            f"plain, {counted(size, 'rank')}: {duration(plain_seconds[size])}, {mebibytes(plain_peaks[size])}",
            flush=True,
        )
    for name in variants:
        seconds, peaks = measure(None, *VARIANTS[name])
        one, two = (seconds / plain_seconds[size] for size in (1, 2))
        print(f"diff, {name}: {duration(seconds)}, {two:.2f} plain runs on 2 ranks, or {one:.2f} on one device")
        shares = ", ".join(f"{peak / plain_peaks[size]:.2f}x" for size, peak in peaks)
        print(f"    peak memory against the plain run's, for each rank of each run: {shares}", flush=True)


def measure(size, faulty_from, status):
    """Make a plain run of this size, or else `diff`. Returns the seconds, and each rank's devices and peak."""
    with tempfile.TemporaryDirectory() as scratch, socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as inbox:
        folder = Path(scratch)
        inbox.bind(str(folder / "peaks"))
        if size:
            commands = job_commands(folder, SCRIPT, "plain", "jax", size)
        else:
            (folder / "job.py").write_text(SCRIPT)
            commands = [[ALLRANKS, "diff", "job.py", "-n", 2]]
        usage = run_commands(commands, folder, env={"FAULTY_FROM": str(faulty_from)}, status=status)
        peaks = []
        with contextlib.suppress(BlockingIOError):
            while True:
                devices, kibibytes = map(int, inbox.recv(100, socket.MSG_DONTWAIT).split())
                peaks.append((devices, kibibytes * 1024))
    return usage.seconds, peaks


if __name__ == "__main__":
    main(sys.argv[1:] or VARIANTS)
