"""Run programs on four devices with and without markers, and print what was seen as JSON. See test_deep.py."""

import json
import os
import sys
import threading
import time

from allranks.protocol.checks import Checks
from allranks.rank.probes.hlo.collectives import collectives_in
from allranks.rank.probes.jax.deep import Markers
from allranks.rank.probes.recorder import Recorder
from allranks.trace.entries.cells import Begin
from allranks.trace.reading.rings import read_ring
from allranks.trace.records import STATE_NAMES

recorder = Recorder()
recorder.begin(Begin(7, 0), Checks(guard=False))
markers = Markers(recorder)
markers.switch(True)
seen = {"imported jax": "jax" in sys.modules}

import jax  # noqa: E402
import jax.numpy as jnp  # noqa: E402
import numpy as np  # noqa: E402
from jax import lax  # noqa: E402

# Possible only while no backend has started.
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_enable_x64", True)
mesh = jax.sharding.Mesh(np.array(jax.devices()), ("i",))
SPLIT = jax.sharding.PartitionSpec("i")
RING = [(device, (device + 1) % 4) for device in range(4)]
DTYPES = ["bool", "int2", "int4", "uint8", "int64", "float8_e4m3fn", "bfloat16", "float64", "complex128"]
X = np.arange(64.0).reshape(16, 4)


def sharded(function):
    return jax.jit(jax.shard_map(function, mesh=mesh, in_specs=SPLIT, out_specs=SPLIT, check_vma=False))


def journal(file):
    return [json.loads(line) for line in os.pread(file.fd, 1 << 24, 0).splitlines()]


def marks(after=0):
    tables = {entry.get("id"): entry for entry in journal(recorder.tables)}
    return [
        {
            **tables[int(event["operation"])]["collectives"][0],
            "code": [frame["code"].strip() for frame in tables[int(event["site"])]["frames"][:1]],
            "state": STATE_NAMES[event["state"]],
            **{name: int(event[name]) for name in ("device", "seq", "cell")},
        }
        for event in read_ring(recorder.rings["deep.ring"].memory[:]).events[after:]
    ]


def run(function, *arguments):
    before = len(marks())
    results = [np.asarray(leaf).tobytes().hex() for leaf in jax.tree.leaves(function(*arguments))]
    return {"results": results, "marks": marks(before)}


def kinds(x):
    x = lax.pmax(x, "i") + x
    x = lax.ppermute(x, "i", RING)
    x = lax.all_to_all(x, "i", 0, 1, tiled=True)
    x = lax.all_gather(x, "i", tiled=True)
    return lax.psum_scatter(x + 1, "i", tiled=True)


def loop(x):
    def step(i, x):
        return lax.pmean(x, "i") + x

    return lax.fori_loop(0, 3, step, x)


def dtypes(arrays):
    return [lax.ppermute(array, "i", RING) for array in arrays]


def constants(x):
    x = lax.psum(x * np.random.default_rng(0).normal(size=(4, 4)), "i")
    return x, x * np.array([-0.0, np.nan, -np.inf, 1e-300])


def half_a_nan(x):
    """XLA's parser reads this constant back with two NaNs."""
    return jnp.where(lax.psum(x, "i") > 100, x, np.array([complex(np.nan, 0), 1, 2, 3]))


def run_all():
    arrays = [np.arange(12).reshape(4, 3).astype(jnp.dtype(dtype)) for dtype in DTYPES]
    looping = sharded(loop)
    donated = jax.device_put(X, jax.NamedSharding(mesh, SPLIT))
    return {
        "kinds": run(sharded(kinds), X),
        "loop": run(lambda x: (looping(x), looping(x)), X),
        "dtypes": run(sharded(dtypes), arrays),
        "constants": run(sharded(constants), X),
        "half a nan": run(sharded(half_a_nan), X),
        "inserted": run(jax.jit(lambda x: x - x.sum(), donate_argnums=0), donated),
    }


def run_with_a_stuck_device():
    release = threading.Event()

    def driver(x, device, step):
        if (int(device), int(step)) == (3, 1):
            release.wait(60)
        return x

    def step(i, x):
        x = jax.pure_callback(driver, jax.ShapeDtypeStruct(x.shape, x.dtype), x, lax.axis_index("i"), i)
        return lax.pmean(x, "i")

    before = len(marks())
    program = sharded(lambda x: lax.fori_loop(0, 3, step, x))
    thread = threading.Thread(target=lambda: program(X).block_until_ready())
    thread.start()
    stuck = []
    while thread.is_alive() and (len(stuck) < 7 or sum(mark["state"] == "done" for mark in stuck) < 4):
        time.sleep(0.01)
        stuck = marks(before)
    release.set()
    thread.join()
    return stuck


seen["marked"] = run_all()
seen["stuck"] = run_with_a_stuck_device()
text = sharded(kinds).lower(X).compile().runtime_executable().hlo_modules()[0].to_string()
seen["compiled lines"] = [each.frames[0][1] - kinds.__code__.co_firstlineno for each in collectives_in(text, 4)]

seen["recompiled"] = []
for _ in range(2):
    jax.clear_caches()
    seen["recompiled"] += [mark["seq"] for mark in run(sharded(loop), X)["marks"] if mark["device"] == 0]

seen["problems"] = [entry["text"] for entry in journal(recorder.status) if entry["entry"] == "problem"]
seen["cached with markers"] = os.listdir(os.environ["JAX_COMPILATION_CACHE_DIR"])

markers.switch(False)
jax.clear_caches()
seen["plain"] = run_all()
seen["cached without"] = os.listdir(os.environ["JAX_COMPILATION_CACHE_DIR"])

markers.switch(True)
jax.clear_caches()
seen["again"] = run(sharded(kinds), X)
print(json.dumps(seen))
