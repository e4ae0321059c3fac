"""What a verdict says about the state of the ranks, and `%ranks sync`."""

import pytest

from allranks import AllranksError
from allranks.cluster.variables.sync import sync

pytestmark = pytest.mark.slow

LOOP = """
w, seen, history, own = x, 0, [], np.full(2, rank)
def count():
    global seen
    seen += 32
for step in range(8):
    w = w * 0.5
    count()
    history.append(own.size)
    total = float(w.sum())
    if rank == 0 and step == 4:
        print(float(w.max()))
"""


def aftermath(report):
    return " ".join(str(report).partition("All ranks are free")[2].split())


def test_the_verdict_names_the_ranks_that_are_ahead_and_sync_mends_their_host_values(pool):
    ranks = pool.get(3)
    text = aftermath(ranks.run(LOOP))
    assert "ranks 1-2 are ahead, in a further pass of the loop at" in text
    assert "seen 160 on rank 0, 192 on ranks 1-2" in text
    assert ranks.session.out_of_step == ["history", "seen", "step", "w"]
    said = sync(ranks.session.ranks, ranks.session.out_of_step, 0)
    assert "seen: 192 -> 160 on ranks 1-2" in said
    assert "w: the shards of a sharded array cannot be mended" in said
    assert ranks.pull("seen, step, len(history)") == (160, 4, 5)
    assert ranks.pull("int(own[0])") == {0: 0, 1: 1, 2: 2}


@pytest.mark.parametrize(
    ("source", "lead", "names"),
    [
        ("n = 0\nfor _ in range(2 + (rank == 1)):\n    n += 1\n    x.sum()", "rank 1 is ahead", ["n"]),
        ("done = False\nif rank == 0:\n    x.sum()\ndone = True", "ranks 1-2 are ahead, at the end", ["done"]),
        ("n = 0\nx.sum()\n1 / rank\nn += 1\nx.max()", "on different lines", ["n"]),
        (
            "n = 0\nwhile True:\n    n += 1\n    if n % 5 == 0:\n        x.sum()\n"
            "    if n == 7 and rank:\n        x.max()",
            "rank 0 is ahead",
            ["n"],
        ),
    ],
)
def test_ranks_get_out_of_step_in_several_ways(pool, source, lead, names):
    ranks = pool.get(3)
    report = ranks.run(source)
    assert lead in aftermath(report), str(report)
    assert ranks.session.out_of_step == names


@pytest.mark.parametrize(
    "source",
    [
        "batch = spread(np.ones((1, 4 + (rank == 1))))\nbatch.sum(0)",
        "def main():\n    for step in range(3):\n        x.sum()\n        if rank == 0:\n            x.max()\nmain()",
    ],
)
def test_ranks_whose_globals_went_the_same_way_are_intact(pool, source):
    assert "their variables are intact" in str(pool.get(3).run(source))


def test_sync_carries_objects_and_replicated_arrays_and_keeps_each_ranks_shards(pool):
    ranks = pool.get(3)
    ranks.run(
        "import dataclasses\n@dataclasses.dataclass\nclass State:\n    w: object\n    shards: object\n    key: object\n"
        "state = State(jax.make_array_from_process_local_data(whole, np.full(2, rank, 'f')), x, jax.random.key(rank))\n"
        "lock = threading.Lock()\nif rank == 2: late = jnp.full(2, 5.0)"
    )
    said = sync(ranks.session.ranks, ["state", "late", "lock"], 2)
    assert "late: ranks 0-1 now have the value of rank 2" in said
    assert "lock: could not be copied" in said
    ranks.healthy("""
assert isinstance(state, State) and state.shards is x and state.w.sharding == whole
assert float((state.w.sum() + x).sum()) == 36 and late.tolist() == [5, 5]
assert jax.random.key_data(state.key).tolist() == [0, 2]
""")
    assert sync(ranks.session.ranks, ["late"], 0) == "late: already equal on all ranks"
    with pytest.raises(AllranksError, match="No rank has a variable nothing"):
        sync(ranks.session.ranks, ["nothing"], 0)
    with pytest.raises(AllranksError, match="there is no rank 3"):
        sync(ranks.session.ranks, ["late"], 3)
