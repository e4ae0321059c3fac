"""Small trainers in the styles that people write. This file is run on the ranks, as a cell.

Each has a `state` to save, and `train(state, steps)`. The names are dull on purpose, since no rule may read them.
"""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

ROWS, WIDTH, BATCHES = 16, 8, 40
DATA = np.random.default_rng(0).normal(size=(BATCHES, ROWS, WIDTH)).astype(np.float32)
ADAM = optax.adam(1e-2)


def predict(weights, x, key):
    hidden = jax.nn.relu(x.astype(weights["a"].dtype) @ weights["a"] + weights["b"])
    return (hidden * jax.random.bernoulli(key, 0.9, hidden.shape)) @ weights["c"]


def loss_of(weights, x, key):
    return jnp.mean((predict(weights, x, key) - jnp.sin(x)) ** 2)


def updated(weights, moments, gradients):
    changes, moments = ADAM.update(gradients, moments)
    return optax.apply_updates(weights, changes), moments


class Trainer:
    """`state` has four parts: the weights, the optimiser's state, the key, and the place in the data."""

    def __init__(self, devices, dtype=np.float32):
        self.dtype = dtype
        mesh = Mesh(np.array(jax.devices()[:devices]), ("data",))
        self.rows, self.whole = NamedSharding(mesh, P("data")), NamedSharding(mesh, P())

    def start(self):
        draw = np.random.default_rng(1).normal
        weights = {"a": draw(size=(WIDTH, 32)) / 3, "b": np.zeros(32), "c": draw(size=(32, WIDTH)) / 6}
        weights = {name: value.astype(self.dtype) for name, value in weights.items()}
        return [weights, ADAM.init(weights), jax.random.key(0), 0]

    def resumed(self, saved, *lost):
        """The state of a new process that restores all parts but these."""
        names = ("weights", "optimiser", "key", "place")
        return [new if name in lost else old for name, new, old in zip(names, self.start(), saved)]

    def train(self, state, steps):
        *arrays, place = state
        arrays = jax.device_put(jax.tree.map(_from_a_file, arrays), self.whole)
        for number in range(place, place + steps):
            arrays = self.step(*arrays, number)
        return [*jax.block_until_ready(arrays), place + steps]

    def batch(self, number):
        return jax.device_put(DATA[number % BATCHES], self.rows)


def _from_a_file(leaf):
    if jax.dtypes.issubdtype(jax.typeof(leaf).dtype, jax.dtypes.prng_key):
        return jax.random.wrap_key_data(np.array(jax.random.key_data(leaf)))
    return np.array(leaf)


class SplitsInside(Trainer):
    @staticmethod
    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def advance(p, q, r, s):
        r, own = jax.random.split(r)
        return *updated(p, q, jax.grad(loss_of)(p, s, own)), r

    def step(self, p, q, r, number):
        return self.advance(p, q, r, self.batch(number))


class SplitsOutside(Trainer):
    """With a key of the old kind, an iterator, and the arguments in another order."""

    @staticmethod
    @jax.jit
    def advance(s, r, q, p):
        return updated(p, q, jax.grad(loss_of)(p, s, r))

    def start(self):
        weights, moments, _, place = super().start()
        return [weights, moments, jax.random.PRNGKey(0), place]

    def train(self, state, steps):
        self.loader = itertools.islice(map(self.batch, itertools.count()), state[-1], None)
        return super().train(state, steps)

    def step(self, p, q, r, number):
        r, own = jax.random.split(r)
        return *self.advance(next(self.loader), own, q, p), r


class PicksInside(Trainer):
    """The step gets all the data, and a number."""

    @staticmethod
    @jax.jit
    def advance(p, q, r, s, t):
        r, own = jax.random.split(r)
        return *updated(p, q, jax.grad(loss_of)(p, s[t], own)), r

    def step(self, p, q, r, number):
        return self.advance(p, q, r, jax.device_put(DATA, NamedSharding(self.rows.mesh, P(None, "data"))), number)


class TwoLaunches(Trainer):
    gradients = staticmethod(jax.jit(jax.grad(loss_of)))
    apply = staticmethod(jax.jit(updated))

    def step(self, p, q, r, number):
        r, own = jax.random.split(r)
        return *self.apply(p, q, self.gradients(p, self.batch(number), own)), r


class WithTrainState(Trainer):
    @staticmethod
    @jax.jit
    def advance(p, r, s):
        r, own = jax.random.split(r)
        return p.apply_gradients(grads=jax.grad(loss_of)(p.params, s, own)), r

    def start(self):
        weights, moments, key, place = super().start()
        return [weights, (np.int32(0), moments), key, place]

    def step(self, p, q, r, number):
        from flax.training.train_state import TrainState

        state, r = self.advance(TrainState(q[0], predict, p, ADAM, q[1]), r, self.batch(number))
        return state.params, (state.step, state.opt_state), r


class WithNnx(Trainer):
    """Its key stays the same, and a count that goes with it does not."""

    def __init__(self, devices):
        from flax import nnx

        super().__init__(devices)
        rngs = nnx.Rngs(0)
        layers = nnx.Linear(WIDTH, 32, rngs=rngs), nnx.Dropout(0.1, rngs=rngs), nnx.Linear(32, WIDTH, rngs=rngs)
        self.nnx, self.model = nnx, nnx.Sequential(*layers)
        self.optimiser = nnx.Optimizer(self.model, ADAM, wrt=nnx.Param)
        self.first = jax.tree.map(_from_a_file, self.parts())

        @nnx.jit
        def advance(p, q, s):
            q.update(p, nnx.grad(lambda model: jnp.mean((model(s) - jnp.sin(s)) ** 2))(p))

        self.advance = advance

    def parts(self):
        weights, keys = self.nnx.state(self.model, self.nnx.Param, ...)
        return jax.tree.map(lambda leaf: leaf, [weights, self.nnx.state(self.optimiser), keys])

    def start(self):
        return [*self.first, 0]

    def step(self, p, q, r, number):
        self.nnx.update(self.model, p, r)
        self.nnx.update(self.optimiser, q)
        self.advance(self.model, self.optimiser, self.batch(number))
        return self.parts()
