"""Small programs for `allranks diff`. `python scenes.py NAME [faulty]` runs one. `# WRONG` marks its fault."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

FAULTY = "faulty" in sys.argv
COUNT = jax.device_count()
mesh = Mesh(np.array(jax.devices()), ("data",))
rng = np.random.default_rng(0)


def put(array, *spec, on=mesh):
    return jax.make_array_from_callback(array.shape, NamedSharding(on, P(*spec)), lambda index: array[index])


def normal(*shape, dtype=np.float32):
    return (rng.normal(size=shape) / np.sqrt(shape[0] if len(shape) > 1 else 1)).astype(dtype)


def adam(state, grads, rate=0.01):
    weights, mean, square, step = state
    mean = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, mean, grads)
    square = jax.tree.map(lambda v, g: 0.99 * v + 0.01 * g * g, square, grads)
    weights = jax.tree.map(lambda w, m, v: w - rate * m / (jnp.sqrt(v) + 1e-8), weights, mean, square)
    return weights, mean, square, step + 1


def adam_start(weights):
    zeros = [jax.tree.map(lambda w: put(np.zeros_like(w)), weights) for _ in range(2)]
    return jax.tree.map(put, weights), *zeros, put(np.int32(0).reshape(()))


def layers_in_a_scan():
    """Remat, dropout and Adam, and a bias whose gradient is mere noise. The fault is a variance of one shard."""

    @jax.checkpoint
    def layer(x, weights):
        hidden = x @ weights["kernel"] + weights["bias"]
        hidden = hidden - jax.lax.pmean(hidden.mean(0), "data")
        variance = (hidden**2).mean(0)
        if not FAULTY:
            variance = jax.lax.pmean(variance, "data")
        return jax.nn.relu(hidden * jax.lax.rsqrt(variance + 1e-5)), None  # WRONG

    def network(weights, x):
        return jax.lax.scan(layer, x, weights)[0]

    def loss(weights, x, key):
        kept = x * jax.random.bernoulli(key, 0.9, x.shape)
        out = jax.shard_map(network, mesh=mesh, in_specs=(P(), P("data")), out_specs=P("data"))(weights, kept)
        return jnp.mean((out - x) ** 2)

    def train(state, x, key):
        value, grads = jax.value_and_grad(loss)(state[0], x, jax.random.fold_in(key, state[3]))
        return adam(state, grads), value

    train = jax.jit(train, donate_argnums=0)
    state = adam_start({"kernel": np.stack([normal(64, 64) for _ in range(3)]), "bias": np.zeros((3, 64), np.float32)})
    for _ in range(150):
        state, value = train(state, put(16 * normal(256, 64), "data"), jax.random.key(1))
    return value


def explicit_axes():
    """Shardings in the types. The fault is a rate that grows with the devices."""
    explicit = Mesh(np.array(jax.devices()), ("data",), axis_types=(AxisType.Explicit,))
    rate = 0.1 * COUNT if FAULTY else 0.1

    @jax.jit
    def train(w, x):
        def one(w, _):
            gradient = jax.grad(lambda w: jnp.mean(jnp.tanh(x @ w) ** 2))(w)
            return w - rate * gradient, None  # WRONG

        return jax.lax.scan(one, w, length=3)[0]

    with jax.set_mesh(explicit):
        w = put(normal(8, 4), on=explicit)
        for _ in range(3):
            w = train(w, put(normal(16, 8), "data", on=explicit))
        return w.sum()


def solver_in_a_while_loop():
    """Conjugate gradients with halos. The fault sends them the wrong way."""
    forward = [(i, (i + 1) % COUNT) for i in range(COUNT)]
    backward = forward if FAULTY else [(j, i) for i, j in forward]

    def apply(u):
        before = jax.lax.ppermute(u[-1:], "data", forward)
        after = jax.lax.ppermute(u[:1], "data", backward)  # WRONG
        padded = jnp.concatenate([before, u, after])
        return 2.05 * u - padded[:-2] - padded[2:]

    def dot(a, b):
        return jax.lax.psum(jnp.vdot(a, b), "data")

    def iterate(state):
        x, r, p, count = state
        ap = apply(p)
        alpha = dot(r, r) / dot(p, ap)
        new = r - alpha * ap
        return x + alpha * p, new, new + dot(new, new) / dot(r, r) * p, count + 1

    def solve(b):
        start = 0 * b, b, b, 0
        x, _, _, count = jax.lax.while_loop(lambda s: (dot(s[1], s[1]) > 1e-9) & (s[3] < 80), iterate, start)
        return x, count

    solve = jax.jit(jax.shard_map(solve, mesh=mesh, in_specs=P("data"), out_specs=(P("data"), P())))
    x, _ = solve(put(normal(256), "data"))
    return jnp.linalg.norm(x)


def two_axes_in_bfloat16():
    """Tensor and data parallelism with a custom derivative, whose fault is a missing psum."""
    grid = Mesh(np.array(jax.devices()).reshape(min(COUNT, 2), -1), ("data", "model"))

    @jax.custom_vjp
    def enter(x):
        return x

    def backward(_, cotangent):
        return (cotangent if FAULTY else jax.lax.psum(cotangent, "model"),)

    enter.defvjp(lambda x: (x, None), backward)

    def step(first, up, x):
        def loss(first):
            hidden = enter(jnp.tanh(x @ first))
            return jnp.sum(jnp.tanh(hidden @ up).astype(jnp.float32) ** 2)

        return first - 0.01 * jax.lax.psum(jax.grad(loss)(first), "data")  # WRONG

    specs = P(), P(None, "model"), P("data")
    step = jax.jit(jax.shard_map(step, mesh=grid, in_specs=specs, out_specs=P(), check_vma=False))
    first = put(normal(16, 32, dtype=jnp.bfloat16), on=grid)
    up = put(normal(32, 64, dtype=jnp.bfloat16), None, "model", on=grid)
    for _ in range(30):
        first = step(first, up, put(4 * normal(32, 16, dtype=jnp.bfloat16), "data", on=grid))
    return first.astype(jnp.float32).sum()


def total_of_one_shard():
    """The fault is a sum that is returned without its psum."""

    def total(x):
        own = jnp.sum(x**2)  # WRONG
        return own if FAULTY else jax.lax.psum(own, "data")

    total = jax.jit(jax.shard_map(total, mesh=mesh, in_specs=P("data"), out_specs=P(), check_vma=False))
    return total(put(normal(64), "data"))


def pmap_with_copies():
    """The weights have an axis for the devices. The fault is a sum in place of a mean."""
    combine = jax.lax.psum if FAULTY else jax.lax.pmean

    def train(w, x, y):
        value, gradient = jax.value_and_grad(lambda w: jnp.mean((x @ w - y) ** 2))(w)
        return w - 0.1 * combine(gradient, "i"), value  # WRONG

    train = jax.pmap(train, "i")
    w = np.stack([normal(4)] * COUNT)
    for _ in range(4):
        w, _ = train(w, normal(16, 4).reshape(COUNT, -1, 4), normal(16).reshape(COUNT, -1))
    return np.asarray(w)[0].sum()


def pulse_on_its_way():
    """Each shard is periodic by itself, which shows only as the pulse nears an edge."""

    def shifted(u):
        return jnp.roll(u, 1)

    if FAULTY:
        shifted = jax.shard_map(shifted, mesh=mesh, in_specs=P("data"), out_specs=P("data"))
    advance = jax.jit(lambda u: u + 0.3 * (shifted(u) - u))
    u = put(np.exp(-(((np.arange(512) - 40) / 8) ** 2)).astype(np.float32), "data")
    for _ in range(300):
        u = advance(u)  # WRONG
    return (u * np.arange(512)).sum()


def chaos():
    """Coupled logistic maps, which blow rounding up until nothing agrees."""

    @jax.jit
    def advance(x):
        x = 0.99 * x + 0.01 * x.mean()
        return 3.9 * x * (1 - x)

    x = put(rng.uniform(size=4096).astype(np.float32), "data")
    for _ in range(120):
        x = advance(x)
    return x.sum()


def small_error():
    """A gradient that is off by the share in the last argument, in the type in the one before it."""
    dtype, error = jnp.dtype(sys.argv[-2]), float(sys.argv[-1]) * (COUNT > 1)

    def loss(weights, x):
        return jnp.mean((jnp.tanh(x @ weights[0]) @ weights[1]).astype(jnp.float32) ** 2)

    @jax.jit
    def gradient(weights, x):
        return [(1 + error) * each for each in jax.grad(loss)(weights, x)]  # WRONG

    weights = [put(normal(64, 128, dtype=dtype), None, "data"), put(normal(128, 64, dtype=dtype), "data")]
    return gradient(weights, put(6 * normal(32, 64, dtype=dtype)))[0].astype(jnp.float32).sum()


print("answer", float(globals()[sys.argv[1]]()))
