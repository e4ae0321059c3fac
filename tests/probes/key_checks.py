"""What a program does with an array of words decides whether that is a random key. test_with_jax.py runs these."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, random

from allranks.rank.probes.jax.private.keys import keys_among

one, many = random.PRNGKey(0), random.split(random.PRNGKey(0), 3)


def is_key(function, value):
    return keys_among(jax.make_jaxpr(lambda x, value: function(value, x))(np.ones(4, "f"), value).jaxpr) == {1}


def draw(key, x):
    return x * random.normal(key)


def test_words_that_are_drawn_from_or_carried_along_are_keys():
    assert is_key(draw, one)
    assert is_key(draw, random.key(0))
    assert is_key(jax.jit(jax.checkpoint(draw)), one)
    assert is_key(lambda key, x: random.normal(random.wrap_key_data(key, impl="rbg")), np.zeros(4, np.uint32))
    assert is_key(jax.vmap(draw, (0, None)), many)
    assert is_key(lambda keys, x: draw(keys[1] + 1, x), many)
    assert is_key(lambda keys, x: draw(jax.jit(lambda keys: keys[jnp.array([1, 2])])(keys)[0], x), many)
    assert is_key(lambda keys, x: lax.scan(lambda x, key: (draw(key, x), None), x, keys), many)
    assert is_key(lambda key, x: lax.while_loop(lambda y: y[0] < x[0], lambda y: draw(key, y), x), one)
    assert is_key(lambda key, x: lax.cond(x[0] > 0, draw, lambda key, x: x, key, x), one)
    assert is_key(lambda key, x: (x.sum(), jnp.where(x[0] > 0, key, key)), one)


def test_other_words_are_not():
    assert not is_key(lambda pairs, x: x[pairs], many)
    assert not is_key(lambda pair, x: pair + 1, one)
    assert not is_key(lambda pairs, x: draw(one, x).at[pairs[:, 0]].add(1.0), many)
    assert not is_key(lambda pairs, x: lax.scan(lambda x, pair: (x * pair[0], None), x, pairs), many)
    assert not is_key(lambda pairs, x: draw(*jax.jit(lambda pairs, key: (key, x[pairs]))(pairs, one)), many)
    assert not is_key(lambda words, x: x, np.zeros(3, np.uint32))
