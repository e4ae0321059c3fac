"""What a rank notes of its variables before a cell."""

import pytest

from allranks.rank.notebook.baseline import Baseline

SETUP = """
import collections, dataclasses, functools, itertools, pathlib, random, threading
import numpy as np
import pandas as pd
counts = {"n": 0}
def tick():
    counts["n"] += 1
def outer():
    [tick() for _ in "x"]
class Trainer:
    made = 0
    def __init__(self):
        self.step, self.lock, self.path = 0, threading.Lock(), pathlib.Path("a")
    def __getstate__(self):
        self.was_pickled = True
    @property
    def next_count(self):
        tick()
trainer = Trainer()
def make():
    calls = []
    return lambda: calls.append(1)
closure = make()
rows, cycle, lazy = iter([1, 2]), itertools.count(), (i for i in range(3))
rng, old_rng, buffer = np.random.default_rng(0), random.Random(0), np.zeros(3)
queue, table = collections.deque([1]), pd.DataFrame({"a": [1]})
point = collections.namedtuple("Point", "x")([])
large, many = np.zeros(10**7), [[i] for i in range(10**5)]
"""


@pytest.fixture
def namespace():
    namespace = {"__name__": "__main__"}
    exec(compile(SETUP, "In[1]", "exec"), namespace)
    return namespace


def changes_by(source, namespace):
    baseline = Baseline(namespace)
    baseline.take(source)
    exec(source, namespace)
    return baseline.changes()


@pytest.mark.parametrize(
    ("source", "changed"),
    [
        ("outer()", {"counts"}),
        ("trainer.next_count", {"counts"}),
        ("trainer.step += 1", {"trainer"}),
        ("type(trainer).made += 1", {"trainer"}),
        ("closure()", {"closure"}),
        ("next(rows)", {"rows"}),
        ("rng.normal(), old_rng.random()", {"rng", "old_rng"}),
        ("buffer[1] = 2; queue.pop(); point.x.append(1)", {"buffer", "queue", "point"}),
        ("table.loc[0, 'a'] = 2", {"table"}),
        ("new = 1; del queue", {"new", "queue"}),
        ("str(trainer.path), rng, rows, table, closure, np, point", set()),
    ],
)
def test_a_change_is_seen_wherever_it_is_made(namespace, source, changed):
    changes = changes_by(source, namespace)
    assert {name for name, change in changes.items() if change.before != change.after} == changed
    assert all(change.after.digest for change in changes.values() if change.after)


def test_only_what_the_cell_can_reach_is_read_and_none_of_its_code_runs(namespace):
    assert changes_by("pass", namespace) == {}
    assert changes_by("outer", namespace).keys() == {"outer", "tick", "counts"}
    assert changes_by("trainer", namespace)["trainer"].before.digest
    assert not hasattr(namespace["trainer"], "was_pickled")


def test_what_is_large_or_out_of_reach_is_not_known(namespace):
    changes = changes_by("large, many, lazy", namespace)
    assert [changes[name].before.digest for name in ("large", "many", "lazy")] == [None] * 3
    assert changes["lazy"].before.has_iterator
    assert next(namespace["lazy"]) == 0
