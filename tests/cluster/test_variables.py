"""Looking at variables, the check of replicated arrays, and the doctor."""

import importlib.util
import subprocess
import sys

import numpy as np
import pytest

from allranks import AllranksError, load
from allranks.cluster import doctor
from allranks.cluster.variables import push, tables, transfer
from tests.ranks import free_address

pytestmark = [pytest.mark.slow, pytest.mark.cluster(3)]

REPLICATED = (
    "replicated = lambda value, dtype='f': jax.make_array_from_process_local_data(whole, np.asarray(value, dtype))\n"
)


def test_shapes_puts_differing_leaves_first_and_follows_dataclasses(ranks):
    ranks.healthy("""
import dataclasses
State = dataclasses.make_dataclass("State", ["params", "batch"])
state = State({"w": x}, np.ones((2, 4 + (rank == 2)), "f"))
""")
    table = tables.shapes(ranks.session.ranks, "state")
    assert table.rows == [
        ["state.batch", "0-1", "[2,4]", "[2,4]", "f32", "on the host"],
        ["state.batch", "2", "[2,5]", "[2,5]", "f32", "on the host"],
        ["state.params['w']", "0-2", "[6]", "[2]", "f32", "sharded P('data') over ranks 0-2"],
    ]
    assert table.marked == range(2)
    assert {row[0] for row in tables.shapes(ranks.session.ranks, "").rows} == {
        "x",
        "state.batch",
        "state.params['w']",
    }


@pytest.mark.skipif(not importlib.util.find_spec("netket"), reason="netket is not installed")
@pytest.mark.exhaustive
@pytest.mark.spoils_cluster  # NetKet changes JAX's options for good
def test_shapes_reads_flax_and_netket_states(ranks):
    ranks.healthy("""
import netket as nk
from flax import nnx
layer = nnx.Linear(2, 5, rngs=nnx.Rngs(0))
sampler = nk.sampler.MetropolisLocal(nk.hilbert.Spin(0.5, N=4), n_chains=6)
state = nk.vqs.MCState(sampler, nk.models.RBM(alpha=2), n_samples=12, seed=0, sampler_seed=1)
""")
    rows = {name: tables.shapes(ranks.session.ranks, name).rows for name in ("layer", "state")}
    assert [row[2] for row in rows["layer"] if "kernel" in row[0]] == ["[2,5]"]
    assert tables.compare(ranks.session.ranks, "layer", 0, 0).marked == range(0)
    assert ranks.pull("layer.kernel").shape == (2, 5)
    assert "[4,8]" in [row[2] for row in rows["state"] if "kernel" in row[0]]


def test_compare_groups_ranks_by_value_within_a_tolerance(ranks):
    ranks.healthy(
        "tree = {'same': np.array([np.nan, np.inf, 2.0]), 'near': np.array([1.0, 3 + 0.001 * (rank == 1)]), 'x': x}"
    )
    exact = tables.compare(ranks.session.ranks, "tree", 0, 0)
    assert exact.rows[:3] == [
        ["tree['near']", "0,2", "f64[2]", "1", "3", "2", "0", "0", ""],
        ["tree['near']", "1", "f64[2]", "1", "3.001", "2.0005", "0", "0", "0.001"],
        ["tree['same']", "0-2", "f64[3]", "2", "2", "2", "1", "1", ""],
    ]
    assert exact.marked == range(2)
    assert tables.compare(ranks.session.ranks, "tree", 0, 0.01).marked == range(0)


def test_pull_assembles_and_push_sends(ranks):
    push.push(ranks.session.ranks, ["scale"], {"scale": np.float32(10)})
    ranks.healthy("tree = {'y': (x * scale).astype(jnp.bfloat16), 'rank': rank}")
    pulled = ranks.pull("tree")
    assert pulled["y"].tolist() == [10, 10, 20, 20, 30, 30]
    assert pulled["rank"] == {0: 0, 1: 1, 2: 2}
    assert "jax" not in sys.modules


def test_a_jax_array_that_was_put_on_all_ranks_can_be_read(ranks):
    report = ranks.healthy("w = jax.device_put(jnp.arange(3.0), whole)\nloss = (w * 2).sum()", nans=True)
    assert not report.notes
    assert ranks.pull("w").tolist() == [0, 1, 2]
    assert [row[:2] for row in tables.compare(ranks.session.ranks, "w", 0, 0).rows] == [["w", "0-2"]]
    assert tables.shapes(ranks.session.ranks, "w").rows[0][-1] == "replicated over ranks 0-2"
    report = ranks.run("""
from unittest import mock
multihost_utils.process_allgather(np.ones(1))  # the mesh that this sets makes no array a host's own
with mock.patch.object(multihost_utils, "assert_equal"):
    odd = jax.device_put(jnp.full(3, rank // 2), whole)
""")
    assert (report.cause, report.culprits) == ("values", [2])


def test_looking_launches_no_collective_and_names_a_missing_variable(ranks):
    with pytest.raises(AllranksError, match="On ranks 0-2: This expression needs a collective"):
        ranks.pull("x.sum()")
    with pytest.raises(AllranksError, match="On ranks 0-2: NameError: name 'nothing' is not defined"):
        ranks.pull("nothing")
    ranks.healthy("assert x.sum() == 12")


def test_after_a_finding_the_failing_frames_variables_can_be_seen(ranks):
    report = ranks.run(
        "def step(width):\n    batch = spread(np.ones((1, width)))\n    return batch.sum(0)\nstep(4 + (rank == 1))"
    )
    assert (report.cause, report.culprits) == ("mismatch", [1])
    assert ranks.pull("width") == {0: 4, 1: 5, 2: 4}


def test_a_local_that_hides_a_global_is_named_and_yields_to_a_push(ranks):
    said = []
    ranks.run("rate = 1\ndef step(rate, x):\n    1 / 0\nstep(2, x)")
    assert transfer.pull(ranks.session.ranks, "rate, globals()['rate'], x.size", said.append) == (2, 1, 6)
    assert said == [
        "On ranks 0-2: rate is the local variable of a function that failed. The global is globals()['rate']."
    ]
    assert tables.compare(ranks.session.ranks, "rate", 0, 0).caption == said[0]
    push.push(ranks.session.ranks, ["rate"], {"rate": 3})
    assert ranks.pull("rate") == 3


def test_a_name_that_some_ranks_lack_hides_no_other(ranks):
    ranks.healthy("rate = 0.5\nif rank == 1: only = 1")
    table = tables.compare(ranks.session.ranks, "rate, only", 0, 0)
    assert [row[:3] for row in table.rows] == [
        ["only", "0,2", "not defined"],
        ["only", "1", "int"],
        ["rate", "0-2", "float"],
    ]
    assert table.caption == "On ranks 0,2: NameError: name 'only' is not defined"
    assert tables.shapes(ranks.session.ranks, "x  # the data").rows[0][0] == "x"


@pytest.mark.parametrize(
    ("expression", "shown"),
    [
        ("1234567 + rank // 2", ["1234567", "1234568"]),
        ("np.uint64(2**63 + rank // 2)", [str(2**63), str(2**63 + 1)]),
        ("1234567.0 + rank // 2", ["1234567", "1234568"]),
        ("0.1 + 1e-9 * (rank // 2)", ["0.1", "0.100000001"]),
    ],
)
def test_compare_shows_enough_digits_to_tell_numbers_apart(ranks, expression, shown):
    table = tables.compare(ranks.session.ranks, expression, 0, 0)
    assert [row[3:6] for row in table.rows] == [[number] * 3 for number in shown]


@pytest.mark.skipif(not importlib.util.find_spec("optax"), reason="optax is not installed")
def test_pull_gives_the_state_of_an_optimiser(ranks):
    ranks.healthy(
        "import optax\nparams = jax.device_put({'w': jnp.ones(3), 'b': jnp.ones(1)}, whole)\n"
        "state, masked = (opt.init(params) for opt in (optax.adam(1), optax.masked(optax.sgd(1), {'w': 1, 'b': 0})))"
    )
    moments, empty = ranks.pull("state")
    assert (moments["count"], moments["mu['w']"].tolist(), empty) == (0, [0, 0, 0], {})
    assert ranks.pull("masked") == {}
    assert not tables.compare(ranks.session.ranks, "params, state", 0, 0).marked
    with pytest.raises(AllranksError, match=r"\[1\]\['mesh'\]: this Mesh needs JAX"):
        ranks.pull("state, {'mesh': mesh}")


def test_replicas_that_differ_are_named_with_leaf_and_line_and_only_once(ranks):
    report = ranks.run(REPLICATED + "params = {'b': replicated([1]), 'w': replicated([1, rank // 2])}\nother = 1")
    assert (report.cause, report.culprits, report.site.line) == ("values", [2], 2)
    assert "params['w'] is declared replicated" in report.summary
    ranks.healthy("assert x.sum() == 12")


def test_a_replica_changed_on_one_rank_is_compared_with_copies_from_a_failed_cell(ranks):
    assert ranks.run(REPLICATED + "w = replicated([1])\nif rank: x.sum()").cause == "absent"
    report = ranks.run("if rank == 1: w = w * 2")
    assert (report.cause, report.culprits) == ("values", [1])


@pytest.mark.parametrize("name", ["_w", "__w", "_i_w"])
def test_a_name_with_underscores_is_checked_like_any_other(ranks, name):
    report = ranks.run(REPLICATED + f"{name} = replicated([rank // 2])")
    assert (report.cause, report.culprits, report.site.line) == ("values", [2], 2)
    assert {row[0] for row in tables.shapes(ranks.session.ranks, "").rows} == {"x", name}


def test_a_table_of_numbers_hides_no_array_behind_it(ranks):
    source = "state = [[[0.0] * 250 for _ in range(250)], replicated([rank // 2])]"
    report = ranks.run(REPLICATED + source)
    assert (report.cause, report.culprits, report.notes) == ("values", [2], [])


def test_a_variable_too_large_to_search_is_named_in_the_trace_and_hides_no_other(ranks, tmp_path):
    source = "maze = [[[] for _ in range(250)] for _ in range(250)]\nw = replicated([rank // 2])"
    report = ranks.run(REPLICATED + source)
    assert (report.cause, report.culprits) == ("values", [2])
    [note] = report.notes
    assert "too many parts in maze" in note
    assert "maze has too many parts" in tables.shapes(ranks.session.ranks, "").caption
    assert ranks.healthy("del maze").notes == []
    assert load(ranks.session.save(tmp_path)).notes == [note]


def test_arrays_past_the_budget_are_counted_in_a_note(ranks):
    report = ranks.healthy(
        REPLICATED + "from allranks.arrays import digests\nlimit, digests.CHECKED_BYTES = digests.CHECKED_BYTES, 100\n"
        "small, a, b = replicated([1]), replicated([rank] * 50), replicated([rank] * 50)"
    )
    ranks.healthy("digests.CHECKED_BYTES = limit")
    assert report.notes == ["2 large replicated arrays were not compared between ranks. `%ranks compare` does that."]


def test_nans_local_arrays_and_rounding_raise_no_alarm(ranks):
    report = ranks.healthy(
        REPLICATED
        + "a, b = replicated([np.nan * (-1) ** rank]), jnp.full(2, rank)\nc = replicated([1 + 1.2e-7 * rank])"
    )
    assert report.notes == [
        "The copies of c differ between ranks at rounding level: the largest difference is 2.38e-07."
    ]


@pytest.mark.spoils_cluster
def test_the_doctor_finds_the_smallest_failing_setup_and_its_script_runs(pool, ranks, tmp_path, monkeypatch):
    monkeypatch.setattr(doctor, "SIZES", (16,))
    ranks.healthy("""
sound = jax.lax.psum_scatter
jax.lax.psum_scatter = lambda v, axis: sound(v, axis) + (v.dtype == np.float64 and len(v) > 2)
""")
    result = doctor.examine(ranks.session, 30)
    ranks.healthy("jax.lax.psum_scatter = sound")
    assert not result.healthy
    assert "after 17 that passed: reduce-scatter of 16 float64 per device, over 3 devices." in result.text
    assert "wrong result on device" in result.text
    pool.close()
    (tmp_path / "reproduce.py").write_text(result.text.partition("without allranks:\n\n")[2])
    address = free_address()
    command = [sys.executable, tmp_path / "reproduce.py"]
    jobs = [subprocess.Popen([*command, str(rank), address], stdout=subprocess.PIPE, text=True) for rank in range(3)]
    assert [job.communicate(timeout=100)[0].endswith("ok\n") for job in jobs] == [True] * 3


@pytest.mark.cluster(2)
def test_the_doctor_quotes_a_long_error_whole(ranks):
    ranks.healthy("""
def failing(*_):
    raise RuntimeError("a call with many arguments " * 10 + "failed: two ranks on one device")
sound, jax.lax.psum = jax.lax.psum, failing
""")
    text = doctor.examine(ranks.session, 30).text
    ranks.healthy("jax.lax.psum = sound")
    assert text.count("failed: two ranks on one device") == 1


@pytest.mark.cluster(1, devices=2, setup="import jax, threading")
@pytest.mark.spoils_cluster
@pytest.mark.exhaustive
def test_the_doctor_meets_a_hang_in_float64_with_its_deadline(ranks):
    ranks.healthy("""
sound = jax.lax.psum
stall = lambda v: jax.pure_callback(lambda v: threading.Event().wait(), jax.ShapeDtypeStruct(v.shape, v.dtype), v)
jax.lax.psum = lambda v, axis: sound(stall(v) if v.dtype == "float64" else v, axis)
""")
    text = doctor.examine(ranks.session, 3).text
    assert "after 5 that passed: all-reduce of 16 float64 per device, over 2 devices.\nIt hangs" in text


WHOLE_VALUES = """
import collections, dataclasses, datetime, enum, pathlib, random
import pandas as pd
State = dataclasses.make_dataclass("State", ["w", "step"])
Slots = dataclasses.make_dataclass("Slots", ["step"], slots=True)
Pair = collections.namedtuple("Pair", "w step")
Mode = enum.Enum("Mode", "train test")
@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Static:
    w: object
    step: int = dataclasses.field(metadata={"static": True})
class Private:
    def __init__(self, step): self._step = step
def in_the_middle(items, n):
    items[len(items) // 2] = type(items[0])(n)
    return items
def values(n):
    return {
        "strings": np.array(in_the_middle(["a"] * 2000, n)),
        "table": pd.DataFrame({"a": in_the_middle([7] * 1000, n), "b": "text"}),
        "long_list": in_the_middle([7] * 60000, n),
        "many_lists": [[7] for _ in range(30)] + [[n]],
        "long_text": "a" * 100 + str(n) + "a" * 100,
        "set": {*"abcdefgh", n},
        "masked": np.ma.array([1, 2], mask=[n, 0]),
        "objects": np.array([{"a": n}, None]),
        "dataclass": State(x, n), "slots": Slots(n), "namedtuple": Pair(x, n), "static": Static(x, n),
        "private": Private(n), "enum": Mode(n + 1), "generator": random.Random(n), "numpy": np.random.default_rng(n),
        "closure": lambda: n, "deque": collections.deque([n]), "date": datetime.date(2000, 1, 1 + n),
        "kind": [list, tuple][n]([1]), "path": pathlib.Path(str(n)), "counter": collections.Counter(a=n),
        "tuple_keys": {(1, 2): n}, "scalar": np.float32(n),
    }
same, other = values(0), values(int(rank == 1))
"""


def test_compare_sees_a_difference_anywhere_in_a_value_and_none_in_equal_ones(ranks):
    ranks.healthy(WHOLE_VALUES)
    equal, differing = (tables.compare(ranks.session.ranks, name, 0, 0) for name in ("same", "other"))
    assert (equal.marked, equal.unknown) == (range(0), range(0)), equal.rows[:5]
    rows = [differing.rows[index] for index in differing.marked]
    assert {row[0].split("'")[1] for row in rows} == set(ranks.pull("list(other)"))
    assert {row[1] for row in rows} == {"0,2", "1"}
    assert "same['dataclass'].step" in [row[0] for row in equal.rows]


def test_compare_covers_what_is_past_its_budget_and_says_what_it_cannot_compare(ranks):
    ranks.healthy(
        "from allranks.arrays import leaves\nlimit, leaves.MOST_NODES = leaves.MOST_NODES, 10\n"
        "rows, lock = [[7]] * 30 + [[rank // 2]], threading.Lock()"
    )
    table = tables.compare(ranks.session.ranks, "rows, lock", 0, 0)
    ranks.healthy("leaves.MOST_NODES = limit")
    assert [table.rows[index][:2] for index in table.marked] == [["the rest of rows", "0-1"], ["the rest of rows", "2"]]
    assert [table.rows[index][:3] for index in table.unknown] == [
        ["lock", "0-2", "not compared: cannot pickle '_thread.lock' object"]
    ]


def test_compare_asks_each_rank_twice_however_many_leaves_differ(ranks, monkeypatch):
    ranks.healthy("numbers = [i + rank for i in range(1000)]")
    asked, call_rank = [], ranks.session.ranks.call_rank
    monkeypatch.setattr(ranks.session.ranks, "call_rank", lambda *args: asked.append(args[0]) or call_rank(*args))
    assert len(tables.compare(ranks.session.ranks, "numbers", 0, 0).marked) == 3000
    assert sorted(asked) == [0, 0, 1, 1, 2, 2]


def test_pull_keeps_the_type_of_a_value_or_fails(ranks):
    ranks.healthy(WHOLE_VALUES)
    kinds = ranks.pull("{name: type(value).__name__ for name, value in same.items()}")
    same = ranks.pull("same")
    assert {name: type(value).__name__ for name, value in same.items()} == kinds
    assert (same["dataclass"].w.tolist(), same["dataclass"].step) == ([1, 1, 2, 2, 3, 3], 0)
    assert {rank: table.a[500] for rank, table in ranks.pull("other['table']").items()} == {0: 0, 1: 1, 2: 0}
    assert ranks.pull("other['namedtuple']")[1].w.shape == (6,)
    with pytest.raises(AllranksError, match="lock cannot be sent"):
        ranks.pull("threading.Lock()")
    with pytest.raises(AllranksError, match="Mesh needs JAX"):
        ranks.pull("mesh")
    assert "jax" not in sys.modules
