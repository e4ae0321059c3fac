"""What a verdict says about the state of the ranks, and `%ranks sync`."""

import pytest

from allranks import AllranksError
from allranks.cluster.variables.sync import sync, sync_skew
from tests.ranks import interrupt_when

pytestmark = [pytest.mark.slow, pytest.mark.cluster(3)]

LOOP = """
w, seen, history, own = x, 0, [], np.full(2, rank)
def count():
    global seen
    seen += 32
for step in range(8):
    w = w * 0.5
    count()
    history.append(step * 2)
    total = float(w.sum())
    if rank == 0 and step == 4:
        print(float(w.max()))
"""


def aftermath(report):
    return " ".join(str(report).partition("All ranks are free")[2].split())


def listed(ranks):
    """The variables that `sync` takes, and those that it leaves."""
    return list(ranks.session.skew.shared), list(ranks.session.skew.spared)


def test_the_verdict_names_the_ranks_that_are_ahead_and_sync_mends_their_host_values(ranks):
    text = aftermath(ranks.run(LOOP))
    assert "ranks 1-2 are ahead, in a further pass of the loop at" in text
    assert "seen 160 on rank 0, 192 on ranks 1-2" in text
    assert listed(ranks) == (["history", "seen", "step"], ["w"])
    said = sync_skew(ranks.session.ranks, ranks.session.skew, 0)
    assert "seen: 192 -> 160 on ranks 1-2" in said
    assert "w  sharded; some ranks may have updated their shards" in said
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
def test_ranks_get_out_of_step_in_several_ways(ranks, source, lead, names):
    report = ranks.run(source)
    assert lead in aftermath(report), str(report)
    assert listed(ranks) == (names, [])


HELPERS = """
import itertools
counts, files, losses = {"n": 0}, [f"{rank}-{i}" for i in range(9)], []
own_rng, same_rng = np.random.default_rng(rank), np.random.default_rng(0)
rows_left, lazy = iter(range(rank, 99, size)), (i for i in range(99))
def tick():
    counts["n"] += 1
def take(items):
    return items.pop(0)
def make():
    calls = []
    return lambda: calls.append(1)
closure, hidden = make(), {"tick": tick}
class Trainer:
    def __init__(self):
        self.step, self.w, self.loss = 0, x, jax.jit(jnp.sum)
    def advance(self):
        self.step += 1
    def train(self):
        while True:
            self.advance()
            float(self.loss(self.w))
            if rank == 0 and self.step == 3:
                print(float(self.w.max()))
class Meter:
    seen = 0
    def add(self, n):
        self.seen += n
trainer, meter, own_loss = Trainer(), Meter(), jax.jit(lambda a: a + rank)
key = jax.random.key(0)
recorded, grid = [], np.zeros(4)
record, interior = {"step": 0, "losses": recorded}, grid[1:-1]
large = {"w": jnp.ones(10**5), "data": np.full(10**6, rank)}
"""


def faulty_loop(setup, body):
    """Rank 0 is stopped in the third pass, and the others in the fourth."""
    return f"{setup}\nfor step in range(6):\n    {body}\n    x.sum()\n    if rank == 0 and step == 2:\n        x.max()"


@pytest.mark.parametrize(
    ("setup", "body", "shared", "spared"),
    [
        ("", "files.pop(0)", [], ["files"]),
        ("", "name = take(files)", [], ["files", "name"]),
        ("", "own_rng.normal(); same_rng.normal()", ["same_rng"], ["own_rng"]),
        ("", "next(rows_left); next(lazy)", [], ["lazy", "rows_left"]),
        ("", "list(itertools.islice(rows_left, 2))", [], ["rows_left"]),
        ("", "tick(); meter.add(32)", ["counts", "meter"], []),
        ("", "meter.add(rank)", [], ["meter"]),
        ("", "trainer.advance()", [], ["trainer"]),
        ("", "losses.append(time.time())", [], ["losses"]),
        ("", "losses.append(np.random.rand())", [], ["losses"]),
        ("", "losses.append(float(own_loss(1.0)))", [], ["losses"]),
        ("", "losses += [0.5] if rank == 1 else []", [], ["losses"]),
        ("", "losses.append(0.5); rank or print(losses[-1])", ["losses"], []),
        ("", "key, _ = jax.random.split(key)", ["key"], []),
        ("log = open(os.devnull, 'w')", "log.write('a')", [], []),
        ("", "closure()", [], ["closure"]),
        ("", "hidden['tick']()", ["counts"], []),
        ("", "losses.append(float(x.addressable_data(0)[0]))", [], ["losses"]),
        ("", "record['step'] += 1; recorded.append(rank)", [], ["record", "recorded"]),
        ("", "grid[0] += 1; interior += rank", [], ["grid", "interior"]),
        ("alias = losses", "alias.append(rank)", [], ["alias", "losses"]),
        ("", "counts['n'] += len(files[0]) + rank", [], ["counts"]),
        ("same_rng = np.random.default_rng(jax.process_index())", "same_rng.normal()", [], ["same_rng"]),
        ("mine = list(range(rank, 99, size))", "mine.pop(0)", [], ["mine"]),
        ("mine = np.full(2, rank)", "print(mine[0], large['data'][step])", [], []),
    ],
)
@pytest.mark.cluster(2)  # so that no rank has a peer on its line to be compared with
def test_sync_takes_only_what_was_equal_and_got_nothing_of_a_ranks_own(ranks, setup, body, shared, spared):
    ranks.healthy(HELPERS)
    report = ranks.run(faulty_loop(setup, body))
    assert listed(ranks) == (sorted([*shared, "step"]), spared), str(report)
    assert all(f"\n  {name} " in str(report) for name in shared + spared)


def test_following_the_advice_keeps_each_ranks_data(ranks):
    ranks.healthy(HELPERS)
    ranks.run("while files:\n    files.pop(0)\n    tick()\n    x.sum()\n    if rank == 0:\n        x.max()")
    said = sync_skew(ranks.session.ranks, ranks.session.skew, 0)
    assert "files  length 8 on rank 0, length 7 on ranks 1-2" in said
    assert "run the code that created it on all ranks" in said
    assert ranks.pull("files[0]") == {0: "0-1", 1: "1-2", 2: "2-2"}
    assert ranks.pull("counts") == {"n": 1}

    ranks.run("params = {'own': rank, 'w': jax.make_array_from_process_local_data(whole, np.full(2, rank, 'f'))}")
    assert sync_skew(ranks.session.ranks, ranks.session.skew, 0).startswith("Nothing was changed.")
    assert ranks.pull("params['own']") == {0: 0, 1: 1, 2: 2}


@pytest.mark.parametrize(
    ("source", "shared", "spared"),
    [
        ("trainer.train()", [], ["trainer"]),
        (
            "def main():\n    while True:\n        tick()\n        x.sum()\n        if not rank: x.max()\nmain()",
            [],
            ["counts"],
        ),
        ("while True:\n    float((x * next(rows_left)).sum())\n    if rank == 0:\n        x.max()", [], ["rows_left"]),
        ("for _ in lazy:\n    x.sum()\n    if rank == 0:\n        x.max()", [], ["lazy"]),
        (
            "def train(step):\n    x.sum()\n    if rank == 0 and step: x.max()\n"
            "w = x\nfor step in range(9):\n    w = w * 2\n    train(step)",
            ["step"],
            ["w"],
        ),
        ("if rank == 1: tick()\nspread(np.ones((1, 4 + (rank == 1)))).sum(0)", [], ["counts"]),
        ("if rank == 1: next(lazy)\nspread(np.ones((1, 4 + (rank == 1)))).sum(0)", [], []),
        ("while True:\n    tick()\n    if counts['n'] > rank:\n        x.max() if rank else x.sum()", ["counts"], []),
    ],
)
def test_nothing_is_called_intact_that_is_out_of_step(ranks, source, shared, spared):
    ranks.healthy(HELPERS)
    report = ranks.run(source)
    assert "intact" not in str(report)
    assert listed(ranks) == (shared, spared), str(report)


@pytest.mark.cluster(2, "mpi")
def test_under_mpi_a_ranks_own_part_of_the_domain_is_spared_though_it_began_equal(ranks):
    ranks.healthy("u, done = np.zeros(2), 0")
    ranks.run("while True:\n    u += comm.rank\n    done += 1\n    comm.Barrier()\n    if rank == 0: comm.allreduce(1)")
    assert listed(ranks) == (["done"], ["u"])
    sync_skew(ranks.session.ranks, ranks.session.skew, 0)
    assert ranks.pull("done, int(u[0])") == (1, {0: 0, 1: 2})


@pytest.mark.cluster(2)
def test_what_could_not_be_checked_is_named(ranks):
    report = ranks.run("data = np.zeros(10**7)\n" + faulty_loop("", "data[step] = 1"))
    assert "Whether these are in step could not be checked: data." in str(report)


def test_after_an_interrupt_or_on_some_ranks_nothing_unchecked_is_claimed(ranks, tmp_path):
    ranks.healthy(HELPERS)
    ranks.submit(
        f"while True:\n    next(lazy)\n    open({str(tmp_path)!r} + f'/{{rank}}', 'w').close(); time.sleep(99)"
    )
    report = interrupt_when(ranks, lambda: len(list(tmp_path.iterdir())) == 3)
    assert ("intact" in str(report), listed(ranks)) == (False, ([], ["lazy"]))
    assert "keep their variables, which were not compared" in str(ranks.run("tick()\nx.sum()", ranks=[0]))


@pytest.mark.parametrize(
    "source",
    [
        "batch = spread(np.ones((1, 4 + (rank == 1))))\nbatch.sum(0)",
        "def main():\n    for step in range(3):\n        x.sum()\n        if rank == 0:\n            x.max()\nmain()",
    ],
)
def test_ranks_whose_globals_went_the_same_way_are_intact(ranks, source):
    assert "their variables are intact" in str(ranks.run(source))


def test_sync_carries_objects_and_replicated_arrays_and_keeps_each_ranks_shards(ranks):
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
