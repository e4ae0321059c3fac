"""Verdicts through a library, which must not depend on where that is installed."""

import pytest

from allranks.report import evidence_of
from tests.invariance import check_that_only_the_structure_counts
from tests.ranks import sample, words

TRAINER = """\
import functools

def checked(function):
    @functools.wraps(function)
    def wrapper(*args):
        return function(*args)
    return wrapper

class Saver:
    def on_epoch_end(self, trainer):
        trainer.total(5)

class Logger:
    def on_epoch_end(self, trainer):
        trainer.total(2)

class Trainer:
    def __init__(self, communicate):
        self.communicate = communicate

    def total(self, length):
        return self.communicate(length)

    @checked
    def fit(self, batches, callbacks):
        for epoch in range(2):
            self.total(1)
            for batch in range(batches):
                self.total(
                    3,
                )
            for callback in callbacks:
                callback.on_epoch_end(self)

    def share(self, is_chief, length):
        if is_chief:
            self.total(3)
        else:
            self.total(length)

    def take_turns(self, rank):
        for owner in range(2):
            if rank == owner:
                self.total(3)
            else:
                self.total(3)
"""
COMMUNICATE = {
    "jax": "lambda length: multihost_utils.process_allgather(np.ones(length, 'f'))",
    "mpi": "lambda length: comm.Allreduce(MPI.IN_PLACE, np.ones(length))",
}
FOLDERS = {"installed": ["site-packages"] * 2, "editable": ["src"] * 2, "mixed": ["site-packages", "src"]}


@pytest.fixture(params=sample(list(FOLDERS), "installed", "mixed"))
def folders(request):
    return FOLDERS[request.param]


@pytest.fixture(
    params=[
        pytest.param("mpi", marks=pytest.mark.cluster(2, "mpi")),
        pytest.param("jax", marks=[pytest.mark.cluster(2), pytest.mark.slow]),
    ]
)
def trained(request, ranks, folders, tmp_path):
    return load_trainer(ranks, request.param, folders, tmp_path)


def load_trainer(ranks, runtime, folders, tmp_path):
    """Give the ranks a `trainer`, which each loads from a folder of its own."""
    paths = [tmp_path / f"host{rank}" / folder / "trainer.py" for rank, folder in enumerate(folders)]
    for path in paths:
        path.parent.mkdir(parents=True)
        path.write_text(TRAINER)
    ranks.healthy(f"""\
import runpy
library = runpy.run_path({list(map(str, paths))}[rank])
Trainer, Saver, Logger = library["Trainer"], library["Saver"], library["Logger"]
trainer = Trainer({COMMUNICATE[runtime]})""")
    return ranks


def test_a_librarys_calls_are_told_apart_by_their_stacks(trained, folders):
    report = trained.run("trainer.fit(2, [Logger()] if rank else [Saver(), Logger()])")
    assert report.cause == "absent", str(report)
    assert "rank 0 trainer.py:11 Saver.on_epoch_end" in words(report)
    assert "rank 1 trainer.py:15 Logger.on_epoch_end" in words(report)
    assert words(report).count("Trainer.fit") == 1 + ("inside Trainer.fit" in words(report))
    assert "identity_fn" not in words(report)
    assert "Saver.on_epoch_end" in report._repr_html_()

    for callbacks in ("[]", "[Logger()]"):  # the other rank is in the next epoch, or at the end of this one
        report = trained.run(f"trainer.fit(2 if rank else 3, {callbacks})")
        assert (report.cause, report.culprits) == ("absent", [0]), str(report)
    if "src" not in folders:
        check_that_only_the_structure_counts(report)
        assert "as many batches" in words(report)
        cell, _ = evidence_of(report)
        outlines = [text for name, text in cell.tables.sources.items() if name.startswith("trainer.py#")]
        assert outlines and not any("callback" in text for text in outlines)

    report = trained.run("trainer.share(rank == 0, 4)")
    assert (report.cause, report.summary) == ("mismatch", "the ranks disagree on the shape"), str(report)

    report = trained.healthy("trainer.fit(2, [Saver(), Logger()])\ntrainer.share(rank == 0, 3)")
    assert report.notes == []


@pytest.mark.cluster(2, "mpi")
def test_a_library_may_let_two_ranks_take_turns_but_not_swap_its_callbacks(ranks, tmp_path):
    load_trainer(ranks, "mpi", FOLDERS["installed"], tmp_path)
    ranks.healthy("trainer.take_turns(rank)")
    report = ranks.run("""\
trainer.communicate = lambda length: comm.Allreduce(MPI.IN_PLACE, np.ones(3))
trainer.fit(1, [Logger(), Saver()] if rank else [Saver(), Logger()])""")
    assert report.cause == "order", str(report)
    assert "rank 1 trainer.py:15 Logger.on_epoch_end" in words(report)


ARMS = """\
u, v, total, root = np.ones(2), np.ones(2), np.ones(2), 0
def sum_u(): comm.Allreduce(MPI.IN_PLACE, u)
def sum_v(): comm.Allreduce(MPI.IN_PLACE, v)
def step(has_data):
    if {}:
        {}
    else:
        {}
for turn in range(2):
    step((turn + rank) % 2)"""


@pytest.mark.cluster(2, "mpi")
@pytest.mark.parametrize(
    ("test", "one", "other", "cause"),
    [
        ("has_data", "comm.Allreduce(u, total)", "comm.Allreduce(0 * u, total)", "none"),
        ("has_data", "loss = comm.allreduce(1.0)", "loss = comm.allreduce(0.0)", "none"),
        ("has_data", "return step(False)", "return comm.allreduce(0.0)", "none"),
        ("rank == turn", "sum_u()", "sum_v()", "none"),
        ("has_data", "sum_u()", "sum_v()", "order"),
        ("rank == root", "sum_u()\n        sum_v()", "sum_v()\n        sum_u()", "order"),
    ],
)
def test_arms_that_the_ranks_take_in_other_orders_may_stand_for_each_other(ranks, test, one, other, cause):
    report = ranks.run(ARMS.format(test, one, other))
    assert report.cause == cause, str(report)


@pytest.mark.cluster(2, "mpi")
@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("(timed if rank == turn else total)(1)", "none"),
        ("try:\n        1 / (rank - turn)\n        x = total(1)\n    except Exception:\n        x = total(0)", "none"),
        ("if rank != turn:\n        total(0)\n        continue\n    total(1)", "none"),
        ("if rank != turn:\n        total(0)\n    total(1)", "order"),
    ],
)
def test_ranks_may_come_to_one_call_by_other_ways_in_each_pass(ranks, body, cause):
    ranks.healthy("def total(x): return comm.allreduce(x)\ndef timed(x): return total(x)")
    report = ranks.run(f"for turn in range(2):\n    {body}")
    assert report.cause == cause, str(report)


@pytest.mark.cluster(2, "mpi")
def test_a_message_that_a_library_skips_is_shown_at_the_librarys_line(ranks, tmp_path):
    load_trainer(ranks, "mpi", FOLDERS["installed"], tmp_path)
    report = ranks.run("""\
trainer.communicate = lambda length: comm.Sendrecv(np.ones(1), 1 - rank, recvbuf=np.ones(1))
for step in range(4):
    trainer.fit(1, [] if (rank, step) == (1, 2) else [Saver()])""")
    assert (report.cause, report.site.file) == ("absent", f"cell[{ranks.session.number}]"), str(report)
    assert "ran trainer.py:33 in Trainer.fit" in words(report)


@pytest.mark.cluster(2, "mpi")
def test_a_branch_in_the_users_callback_is_not_put_down_to_the_library(ranks, tmp_path):
    load_trainer(ranks, "mpi", FOLDERS["installed"], tmp_path)
    report = ranks.run("""\
class Progress:
    def on_epoch_end(self, trainer):
        if rank == 0:
            trainer.total(5)
trainer.fit(1, [Progress()])""")
    assert (report.cause, report.culprits, report.site.line) == ("absent", [0], 4), str(report)
    assert "inside Trainer.fit, which calls your code. Look there for a condition" in words(report)


@pytest.mark.cluster(2, "mpi")
def test_the_condition_is_found_deep_in_a_file_that_each_host_has_elsewhere(ranks, tmp_path):
    layers = [f"def layer{n}(rank):\n    if rank < 9:\n        layer{n + 1}(rank)\n" for n in range(60)]
    layers[45] = "def layer45(rank):\n    if rank == 0:\n        layer46(rank)\n    communicate(2)\n"
    for rank in range(2):
        (tmp_path / str(rank)).mkdir()
        (tmp_path / str(rank) / "model.py").write_text("".join(layers) + "def layer60(rank):\n    communicate(1)\n")
    report = ranks.run(f"""\
import runpy
runpy.run_path(f"{tmp_path}/{{rank}}/model.py", {{"communicate": {COMMUNICATE["mpi"]}}})["layer0"](rank)""")
    assert (report.cause, report.culprits) == ("absent", [0]), str(report)
    assert "diverge at model.py:137 if rank == 0: rank 0 on rank 0, 1 on rank 1" in words(report)
    assert len(str(report).splitlines()) < 36


@pytest.mark.slow
@pytest.mark.cluster(2)
def test_one_more_launch_of_the_same_program_is_absent_on_every_jax(ranks):
    report = ranks.run("smallest = jax.jit(lambda v: v.min())\nif rank == 0:\n    smallest(x)\nsmallest(x)")
    assert (report.cause, report.culprits, report.site.line) == ("absent", [0], 3), str(report)


@pytest.mark.cluster(2, "mpi")
def test_stacks_that_have_met_before_are_meant_to_pair(ranks):
    report = ranks.run("""\
def lead(step): comm.Allreduce(MPI.IN_PLACE, np.ones(2))
def follow(step): comm.Allreduce(MPI.IN_PLACE, np.ones(2 + (step == 2)))
for step in range(3):
    [lead, follow][rank](step)""")
    assert (report.cause, report.summary) == ("mismatch", "the ranks disagree on the shape"), str(report)


@pytest.mark.cluster(2, "mpi")
def test_a_recursion_makes_few_sites(ranks):
    report = ranks.healthy("""\
def visit(depth):
    if depth == 0:
        return comm.Barrier()
    visit(depth - 1)
    visit(depth - 1)
for depth in range(9):
    visit(depth)""")
    cell, _ = evidence_of(report)
    assert len(set(cell.ranks[0].events["site"])) == 5


@pytest.mark.cluster(2)
def test_a_launch_goes_by_the_name_that_the_user_called(ranks):
    ranks.healthy("total = jax.jit(lambda v: v.sum())\nnamed = jax.jit(jnp.linalg.norm)")
    names = {
        "multihost_utils.process_allgather(np.ones(2))": "process_allgather",
        "multihost_utils.sync_global_devices('start')": "sync_global_devices",
        "jax.device_put(x, whole)": "device_put",
        "print(x.max())": "max",
        "print(total(x))": "total",
        "jax.tree.map(named, [x])": "norm",
    }
    report = ranks.healthy("\n".join(f"for _ in range(2): {line}" for line in names))
    _, verdict = evidence_of(report)
    [alignment] = verdict.evidence.alignments.values()
    calls = alignment.calls_from(0, 1, 100)
    assert {(call.frame.line, call.function) for call in calls} == set(enumerate(names.values(), 1))
    # The first of each went through JAX's Python dispatch, and the second through C++.
    assert len({call.site.stack for call in calls}) == len(names)
