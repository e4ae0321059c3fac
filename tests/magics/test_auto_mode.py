"""Which cells auto mode sends to the ranks, going by what IPython makes of them."""

from types import SimpleNamespace
from unittest import mock

import pytest
from IPython.core.inputtransformer2 import TransformerManager

from allranks.frontends.magics.auto import AutoMode
from allranks.protocol.engine import SetSurroundings


def translated(cell):
    manager = TransformerManager()
    AutoMode(SimpleNamespace(input_transformers_cleanup=manager.cleanup_transforms, events=mock.Mock())).is_on = True
    return manager.transform_cell(cell)


@pytest.mark.parametrize(
    ("cell", "is_sent"),
    [
        ('usage = """\n%ranks pull x\n"""', True),
        ("usage = '''\nx = %ranks pull x\n'''\nprint(usage)", True),
        ("rest = (size\n%ranks)", True),
        ("x = 1  # %ranks pull x", True),
        ('usage = """\n%%local\n"""', True),
        ("x = %ranks pull x\nprint(x)", False),
        ("found['x'] = %ranks pull x\nprint(found)", False),
        ("for name in 'xy':\n    %ranks pull x", False),
        ('usage = """\n%ranks pull x\n"""\n%ranks status', False),
    ],
)
def test_only_a_real_ranks_magic_keeps_a_cell_in_the_notebook(cell, is_sent):
    assert translated(cell).startswith("get_ipython().run_cell_magic('allranks'") == is_sent


@pytest.mark.parametrize(
    ("cell", "is_sent"),
    [
        ("%timeit 1 + 1", True),
        ("# how long?\n%time step(x)", True),
        ("%%timeit -n 3\nstep(x)", True),
        ("%%prun\nstep(x)", True),
        ("%time %ranks pull x", False),
        ("%timeit -n 1 -r1 %ranks pull x", False),
        ("%time !ls", False),
        ("%%time\n%%allranks\nstep(x)", False),
        ("%%time\n%%local\nstep(x)", False),
        ("%timeit?", False),
    ],
)
def test_code_is_timed_where_it_runs(cell, is_sent):
    assert translated(cell).lstrip().startswith("get_ipython().run_cell_magic('allranks'") == is_sent


@pytest.mark.parametrize(
    ("cell", "calls"),
    [
        ("%run setup.py --fast", ["ranks: %run setup.py --fast"]),
        ("# what is there?\n%whos", ["ranks: %whos"]),
        ("%env SEED=1", ["env"]),
        ("!git clone \\\n  url\n%run repo/a.py\n%pip install .", ["system", "ranks: %run repo/a.py", "pip"]),
        ("%run?", ["pinfo"]),
        ("%%local\n%run a.py", ["run"]),
    ],
)
def test_magics_on_variables_reach_the_ranks_and_their_neighbours_do_not(cell, calls):
    made = []
    shell = SimpleNamespace(
        run_cell_magic=lambda name, line, body: made.append(f"ranks: {body}"),
        run_line_magic=lambda name, line: made.append(name),
        system=lambda command: made.append("system"),
    )
    exec(translated(cell), {"get_ipython": lambda: shell})
    assert made == calls


@pytest.mark.parametrize(
    ("cell", "is_passed_on"), [("%cd a\n%env B=c", True), ("%%local\n%cd a", False), ("%ls", False)]
)
def test_what_cd_and_env_change_in_the_kernel_is_passed_on_once(tmp_path, monkeypatch, cell, is_passed_on):
    mode = AutoMode(SimpleNamespace(input_transformers_cleanup=[], events=mock.Mock()))
    mode.is_on = True
    mode(cell.splitlines(keepends=True))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("B", "c")
    assert (mode.take_changes(is_last=True) == SetSurroundings({"B": "c"}, str(tmp_path))) == is_passed_on
    assert mode.take_changes(is_last=True) is None


@pytest.mark.parametrize("above", ["", "\n", " \n\n", "# a plot\n", "# a plot\n\n", "\n  # one\n# two\n"])
def test_comments_and_blank_lines_may_stand_above_local(above):
    assert translated(f"{above}%%local\nx = 1").strip() == "x = 1"
    assert translated(f"{above}%%local\n%%time\nx = 1").startswith("get_ipython().run_cell_magic('time'")


def test_a_local_cell_keeps_its_line_numbers():
    assert translated("# a plot\n\n%%local  # here\nx = 1").splitlines().index("x = 1") == 3
