"""The comparison of whole stacks."""

from allranks.diagnosis.forks import compare_stacks
from allranks.trace.entries.base import Frame
from allranks.trace.stacks import MOST_FRAMES, telling_frames

SITE = "/env/lib/python3.12/site-packages"
MAIN = Frame("/home/a/train.py", 20, "<module>", "model.fit(x)")


def library(name, line, function, folder=SITE):
    return Frame(f"{folder}/{name}", line, function, user=False)


def stack(*outermost_first):
    return outermost_first[::-1]


def table(stacks):
    return [" ".join(filter(None, row)) for row in compare_stacks(dict(enumerate(stacks)), {}).rows()]


def test_what_the_sides_share_shows_once_and_then_each_from_where_they_diverge():
    fit = library("keras/src/backend/jax/trainer.py", 5, "fit")
    saving = stack(MAIN, fit, library("keras/loop.py", 9, "run"), library("keras/save.py", 3, "Saver.on_epoch_end"))
    training = stack(MAIN, fit, library("keras/loop.py", 7, "run"))
    assert table([saving, training, training]) == [
        "ranks 0-2 train.py:20 <module> model.fit(x)",
        "trainer.py:5 fit",
        "rank 0 loop.py:9 run",
        "save.py:3 Saver.on_epoch_end",
        "ranks 1-2 loop.py:7 run",
    ]


def test_dispatch_and_the_standard_library_make_no_difference():
    dispatch = library("jax/_src/pjit.py", 250, "cache_miss")
    decorator = library("contextlib.py", 81, "inner", folder="/usr/lib/python3.12")
    assert not compare_stacks({0: stack(MAIN, decorator, dispatch), 1: stack(MAIN)}, {}).ways


def test_nor_does_the_place_where_a_package_is_installed():
    installed = stack(MAIN, library("ocean/core.py", 4, "step"))
    editable = stack(Frame("/mnt/b/train.py", 20, "<module>"), Frame("/src/ocean/core.py", 4, "step", "total(x)"))
    assert not compare_stacks({0: installed, 1: editable}, {}).ways


def test_callers_are_worth_showing_only_where_they_add_to_the_line():
    def add(*outermost_first):
        return compare_stacks({0: stack(*outermost_first), 1: stack(*outermost_first)}, {}).add_to([MAIN])

    fit = library("keras/loop.py", 5, "fit")
    assert not add(MAIN) and not add(MAIN, fit)
    assert add(MAIN, fit, library("keras/loop.py", 9, "evaluate")) and add(Frame("main.py", 3, "<module>"), MAIN)


def test_deep_stacks_stay_short_and_keep_the_divergence_and_the_users_line():
    outer = [library("pkg/outer.py", line, f"outer{line}") for line in range(40)]
    inner = [library("pkg/inner.py", line, f"inner{line}") for line in range(20)]
    hook = Frame("/home/a/hooks.py", 3, "log", "total(x)")
    rows = table([stack(MAIN, *outer, *inner[:10], hook, *inner[10:]), stack(MAIN, *outer, inner[-1])])
    assert len(rows) <= 16
    assert {"(35 more)", "rank 0 inner.py:0 inner0", "hooks.py:3 log total(x)", "rank 1 inner.py:19 inner19"} < {*rows}


def test_a_recursion_is_kept_once_and_any_stack_is_bounded():
    recursion = [Frame("tree.py", 5, "visit") for _ in range(500)]
    assert [frame.line for frame in telling_frames(stack(MAIN, *recursion, Frame("tree.py", 3, "visit")))] == [3, 5, 20]
    kept = telling_frames([Frame("chain.py", line, "f") for line in range(500)])
    assert (len(kept), kept[0].line, kept[-1].line) == (MOST_FRAMES, 0, 499)
