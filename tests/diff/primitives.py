"""Follow some operations as `diff` does inside a launch, and run the script that each would get. Prints JSON.

The arguments choose primitives. All scripts run in this process, which saves the imports.
"""

import contextlib
import io
import json
import sys

import jax
import jax.numpy as jnp
import msgspec
import numpy as np
from jax import lax

from allranks.diagnosis.numbers import partitioner
from allranks.diagnosis.numbers.inner_values import read_values
from allranks.rank.probes.jax.numbers.nudges import NudgedWalk
from allranks.rank.probes.jax.numbers.taps import Taps
from allranks.trace.entries.numbers import Inside, SketchedFunction
from allranks.views.reproducer import script

DEVICES = 'jax.config.update("jax_num_cpu_devices", 2)'  # which a process can do only once
exec(DEVICES)
SOME, MANY, DISTINCT = np.array([6, 1, 3, 1]), np.arange(200) % 5 + 2, np.array([6, 1, 3])
OPERATIONS = {
    "gather": lambda x: x[SOME],
    "gather:many": lambda x: x[MANY],
    "scatter-add": lambda x: x.at[SOME].add(x[:4]),
    "scatter": lambda x: x[:, None].at[DISTINCT].set(x[:3, None], mode="drop"),
    "scatter:twice": lambda x: x.at[SOME].set(x[:4]),
    "scatter-max": lambda x: x.at[SOME].max(x[:4]),
    "dynamic_update_slice": lambda x: lax.dynamic_update_slice(x, x[:1], (x[3].astype(int),)),
    "dynamic_slice": lambda x: lax.dynamic_slice(x.reshape(4, 2), (x[1].astype(int), 0), (2, 2)),
    "pad": lambda x: lax.pad(x, -np.inf, [(1, -1, 1)]),
    "rev": lambda x: x[::-1].astype(jnp.bfloat16)[::-1],
    "conv_general_dilated": lambda x: jnp.convolve(x, x[:3], precision="highest"),
    "sort": jnp.argsort,
    "top_k": lambda x: lax.top_k(x, 3)[1],
    "reduce_window": lambda x: lax.reduce_window(x, 0.0, lambda a, b: jnp.where(a > b, a, b), (3,), (2,), "SAME"),
    "reduce_window_max": lambda x: lax.reduce_window(x, -np.inf, lax.max, (2,), (1,), "VALID"),
    "dot_general": lambda x: jnp.dot(x, x, preferred_element_type=np.float32),
    "cumsum": lambda x: lax.cumsum(x, reverse=True),
    "fft": jnp.fft.rfft,
    "argmax": jnp.argmax,
    "concatenate": lambda x: jnp.concatenate([x, x[:2]]),
    "reshape": lambda x: x.reshape(2, 4),
    "select_n": lambda x: lax.select_n(x.astype(int) % 2, x, -x),
    "reduce_and": lambda x: jnp.all(x > 0),
}


def last_value(function, primitive):
    x = np.arange(8, dtype=np.float32)
    nodes = []

    def tapped(x):
        log = Taps()
        NudgedWalk(None, log).launch(jax.make_jaxpr(function)(x), [x])
        nodes[:] = log.nodes
        return log.flushed()

    rows, count = jax.jit(tapped)(x)
    entry = Inside(tuple(nodes), np.array(rows, np.float64)[: int(count)].tobytes())
    stored = msgspec.json.decode(msgspec.json.encode(entry), type=Inside)
    return [value for value in read_values(stored) if value.node.operation == primitive][-1]


def tried(name):
    value = last_value(OPERATIONS[name], name.partition(":")[0])
    miscomputed = partitioner.miscomputed_of(value, SketchedFunction(0, "f", devices=2))
    if miscomputed is None:
        return None
    text, output = script(miscomputed), io.StringIO()
    with contextlib.redirect_stdout(output), contextlib.suppress(SystemExit):
        exec(text.replace(DEVICES, ""), {})
    return {"script": text, "output": output.getvalue()}


chosen = [name for name in OPERATIONS if name.partition(":")[0] in sys.argv or len(sys.argv) == 1]
print(json.dumps({name: tried(name) for name in chosen}))
