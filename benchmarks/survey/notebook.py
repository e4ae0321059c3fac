"""Time the magics in a real kernel, beside what a user of ipyparallel would do in their place."""

import contextlib
import functools
import tempfile
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.survey.table import best_of, cost_of
from tests.kernel import Kernel

_START_IPYPARALLEL = """
import ipyparallel, numpy as np
quickly = {"controller_args": ["--HeartMonitor.period=200"], "delay": 0}  # as ours start; its defaults wait 5 s
cluster = ipyparallel.Cluster(n=2, log_level=40, profile_dir="profile", **quickly)
view = cluster.start_and_connect_sync(activate=True)[:]
view.block = True
view.execute("import jax; jax.devices()");
"""
_SETUP = """
import jax, numpy as np
from IPython.display import HTML, display
mesh = jax.sharding.Mesh(np.array(jax.devices()), ("data",))
rows, whole = jax.NamedSharding(mesh, jax.P("data")), jax.NamedSharding(mesh, jax.P())
x = jax.make_array_from_process_local_data(rows, np.full(2, jax.process_index(), np.float32))
x.sum(), x.max();
"""
_TREE = "tree = [jax.make_array_from_process_local_data(whole, np.full((8, 8), n, np.float32)) for n in range({size})]"
_LOCAL_TREE = "tree = [np.full((8, 8), n, np.float32) for n in range({size})]"
_LAUNCHES = "for _ in range({size}): x.sum().block_until_ready()"
_PULL = "view.execute('host = jax.device_get(tree)'); first, second = view.pull('host')"
_SHAPES = "view.execute('shapes = [(leaf.shape, leaf.dtype) for leaf in tree]'); view.pull('shapes');"
_DISPLAYS = "for n in range({size}): display(HTML(f'<b>{{n}}</b>'))"
_PRINTS = "for n in range({size}): print('step', n)"


class Work(NamedTuple):
    """Cells in which `{size}` stands for the size."""

    label: str
    size: int
    plain: str
    ours: str
    on_ranks: str = ""  # these two come first, and are not timed
    in_kernel: str = ""


_TREES = {"on_ranks": _TREE, "in_kernel": _LOCAL_TREE}
_WORK = (
    Work("an empty cell beside many arrays [%%px]", 100, "%%px\npass", "%%allranks\npass", **_TREES),
    Work("prints until they show [%%px]", 2000, f"%%px\n{_PRINTS}", f"%%allranks\n{_PRINTS}"),
    Work("displays [%%px]", 20, f"%%px\n{_DISPLAYS}", f"%%allranks\n{_DISPLAYS}"),
    Work("%ranks push [view.push]", 100, "view.push(dict(tree=tree));", "%ranks push tree", **_TREES),
    Work("%ranks pull [view.pull]", 100, _PULL, "host = %ranks pull tree", **_TREES),
    Work("%ranks compare [view.pull]", 100, f"{_PULL}; np.allclose(first, second)", "%ranks compare tree", **_TREES),
    Work("%ranks shapes [view.pull]", 100, _SHAPES, "%ranks shapes tree", **_TREES),
    Work("%ranks sync [view.pull, push]", 100, f"{_PULL}; view['host'] = first", "%ranks sync tree", **_TREES),
    Work(
        "a verdict beside many arrays [a healthy cell]",
        100,
        "%%allranks\nx.sum();",
        "%%allranks --expect mismatch\nx.sum() if jax.process_index() else x.max()",
        **_TREES,
    ),
    Work("%ranks status [an empty cell]", 100, "%%allranks\npass", "%ranks status", **_TREES),
    Work("%ranks comms [its cell]", 200, f"%%allranks\n{_LAUNCHES}", "%ranks comms"),
    Work("%ranks delays [its cell]", 200, f"%%allranks\n{_LAUNCHES}", "%ranks delays"),
    Work("%ranks save FILE.html [its cell]", 200, f"%%allranks\n{_LAUNCHES}", "%ranks save page.html"),
    Work("%ranks show [its cell]", 200, f"%%allranks\n{_LAUNCHES}", "%ranks show"),
    Work("%ranks save [its cell]", 200, f"%%allranks\n{_LAUNCHES}", "%ranks save traces"),
)
_START, _RESTART, _STOP = "%ranks start [ipyparallel]", "%ranks restart [start]", "%ranks stop [ipyparallel]"


def measure(table):
    wanted = [work for work in _WORK if table.wants(f"{work.label}, cell")]
    if not wanted and not table.wants(_START, _RESTART, _STOP):
        return
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Kernel(Path(folder))) as kernel:
        plain_start = _cost(kernel, _START_IPYPARALLEL)
        start = _cost(kernel, "%ranks start 2")
        table.add(_START, [plain_start], [start])
        _on_both(kernel, _SETUP)
        for work in wanted:
            with table.attempt(work.label):
                plain, ours = zip(*(_costs(kernel, work, size) for size in (work.size, 10 * work.size)))
                table.add(f"{work.label}, cell", plain, ours)
        table.add(_RESTART, [start], [_cost(kernel, "%ranks restart")])
        table.add(_STOP, [_cost(kernel, "cluster.stop_cluster_sync()")], [_cost(kernel, "%ranks stop")])


def _costs(kernel, work, size):
    _on_both(kernel, f"tree = None\n{work.on_ranks.format(size=size)}")
    _run(kernel, work.in_kernel.format(size=size))
    tries = 2 if size == work.size else 1
    cells = work.plain.format(size=size), work.ours.format(size=size)
    return [best_of(tries, functools.partial(_cost, kernel, cell)) for cell in cells]


def _on_both(kernel, source):
    for magic in ("%%px", "%%allranks"):
        _run(kernel, f"{magic}\n{source}")


def _cost(kernel, cell):
    process = psutil.Process(kernel.pid)
    return cost_of(lambda: _run(kernel, cell), lambda: [process, *process.children(recursive=True)])


def _run(kernel, cell):
    error = kernel.run(cell).error
    assert error is None, f"{cell}\n{error}"
