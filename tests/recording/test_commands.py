"""`allranks record` goes before any command that starts Python, which then runs as it would without."""

import os
import subprocess
import sys
import venv
from pathlib import Path

import pytest

import allranks
from allranks.rank.record.command import read_command
from tests.ranks import ALLRANKS

BIN = Path(sys.executable).parent
SHOW = """\
import os, sys, warnings
print(sys.executable, sys.flags, sys.warnoptions, sys._xoptions, __debug__, sys.stdout.write_through)
print(sys.argv, sys.orig_argv[1:], sys.path[0], sorted(globals()), os.environ.get("SEED"), os.environ.get("LC_CTYPE"))
"""
LONG_SHEBANG = "#!/bin/sh\n'''exec' {} \"$0\" \"$@\"\n' '''\n"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The current folder, with scripts in it and in `bin`, which is on PATH."""
    executables = {
        "bin/train": f"#!{sys.executable}\n{SHOW}",
        "bin/by-env": f"#!/usr/bin/env -S python -u\n{SHOW}",
        "bin/long": LONG_SHEBANG.format('"/my envs/bin/python"'),
        "bin/movable": LONG_SHEBANG.format(""""$(dirname -- "$(realpath -- "$0")")"/'python3\'"""),
        "bin/from-conda": "#!/bin/sh\n'''exec' \"/my envs/bin/python\" \"$0\" \"$@\" #'''\n",
        "bin/from-spack": "#!/bin/sh /spack/bin/sbang\n#!/spack/python3.12\n",
        "bin/shim": f'#!/usr/bin/env bash\nprogram="${{0##*/}}"\nexec "{tmp_path}/pyenv" exec "$program" "$@"\n',
        "pyenv": f'#!/bin/sh\n[ "$*" = "which shim" ] && echo {tmp_path}/bin/train\n',
        "bin/poetry": f"#!{sys.executable}\n",
        "bin/torchrun": f"#!{sys.executable}\n",
        "bin/app": "#!/bin/sh\n",
        "stale.py": "#!/gone/python2\n",
        "by-uv.py": "#!/usr/bin/env -S uv run --script\n",
        "no-shebang": SHOW,
        "job.sh": "#!/bin/bash\n",
    }
    for name, text in {**executables, "job.py": SHOW, "app/__main__.py": SHOW, "train/__init__.py": ""}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    for name in executables:
        (tmp_path / name).chmod(0o755)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", os.pathsep.join([str(tmp_path / "bin"), str(BIN), os.environ["PATH"]]))
    return tmp_path


def run(*words, **options):
    result = subprocess.run(words, capture_output=True, text=True, timeout=60, **options)
    return result.returncode, result.stdout, result.stderr


@pytest.mark.parametrize(
    ("words", "options", "argv"),
    [
        ("python job.py -u", [], ["job.py", "-u"]),
        ("python -uOm job -c", ["-uO"], ["job", "-c"]),
        ("python -Xdev -W error -mjob", ["-X", "dev", "-W", "error"], ["job"]),
        ("python --check-hash-based-pycs never -- job.py", ["--check-hash-based-pycs", "never"], ["job.py"]),
        ("python -Bc pass x", ["-B"], ["-c", "pass", "x"]),
    ],
)
def test_the_interpreters_options_end_where_the_program_begins(folder, words, options, argv):
    python = read_command(words.split()).python
    assert (python.options, python.argv) == (options, argv)


@pytest.mark.parametrize(
    ("word", "interpreter", "script"),
    [
        ("train", sys.executable, "{folder}/bin/train"),  # and not the package of that name
        ("by-env", "python", "{folder}/bin/by-env"),
        ("long", "/my envs/bin/python", "{folder}/bin/long"),
        ("movable", "{folder}/bin/python3", "{folder}/bin/movable"),
        ("from-conda", "/my envs/bin/python", "{folder}/bin/from-conda"),
        ("from-spack", "/spack/python3.12", "{folder}/bin/from-spack"),
        ("shim", sys.executable, "{folder}/bin/train"),
        ("bin/by-env", "python", "bin/by-env"),
        ("./stale.py", sys.executable, "./stale.py"),
        ("./by-uv.py", sys.executable, "./by-uv.py"),
        ("./no-shebang", sys.executable, "./no-shebang"),
        ("stale.py", sys.executable, "stale.py"),  # no shell would run that, so it stands for `python stale.py`
        ("app", sys.executable, "app"),
    ],
)
def test_a_script_gets_the_python_that_a_shell_would_give_it(folder, word, interpreter, script):
    python = read_command([word]).python
    assert (python.interpreter, python.argv) == (interpreter.format(folder=folder), [script.format(folder=folder)])


def test_python_is_started_again_only_if_it_would_be_another(folder, monkeypatch):
    monkeypatch.setattr(sys, "orig_argv", [sys.executable, "allranks"])
    (folder / "python9").symlink_to(sys.executable)
    assert read_command([sys.executable, "-c", "pass"]).runs_here
    for start in ([sys.executable, "-u"], ["A=1", sys.executable], [str(folder / "python9")]):
        assert not read_command([*start, "-c", "pass"]).runs_here


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("bash job.sh", "bash is no Python program.*inside the shell script"),
        ("job.sh", "job.sh is no Python program"),
        ("./job.sh", "job.sh is no Python program"),
        ("/bin/sh job.sh", "/bin/sh is no Python program"),
        ("uv run job.py", "as in `uv run allranks record"),
        ("poetry run python job.py", "as in `poetry run allranks record"),
        ("torchrun job.py", "only starts the ranks"),
        ("python -m torch.distributed.run job.py", "only starts the ranks"),
        ("trian", "There is no trian, neither as a file nor on PATH"),
        ("env -i python job.py", "Put env before"),
        ("python -u", "needs a script"),
        ("python -X", "-X needs a value"),
    ],
)
def test_a_command_that_cannot_be_recorded_is_refused(folder, words, message):
    with pytest.raises(allranks.AllranksError, match=message):
        read_command(words.split())


@pytest.mark.slow
@pytest.mark.parametrize(
    "words",
    [
        ["python", "-X", "dev", "-W", "error", "-OO", "job.py", "--out", "x", "-m", "--", "--abort"],
        ["-u", "-m", "job", "-h"],
        ["env", "SEED=1", "by-env", "--timeout"],
        ["python3", "-I", "-c", SHOW, "a"],
        *(
            pytest.param(words, marks=pytest.mark.exhaustive)
            for words in (["train", "-u"], ["bin/train"], [sys.executable, "-P", "app"], ["python", "-", "a"])
        ),
    ],
    ids=lambda words: " ".join(words)[:20],
)
def test_a_command_runs_as_it_would_without_record(folder, words):
    variables = {name: value for name, value in os.environ.items() if not name.startswith(("LC_", "LANG"))}
    plain = [sys.executable, *words] if words[0] == "-u" else words
    expected = run(*plain, input=SHOW, env=variables)
    assert expected[0] == 0
    assert run(ALLRANKS, "record", "--out", "trace", *words, input=SHOW, env=variables) == expected
    assert allranks.load("trace").cause == "none"


@pytest.mark.slow
def test_a_python_without_allranks_is_refused_and_not_replaced_by_ours(folder):
    venv.create("other", symlinks=True)
    status, output, error = run(ALLRANKS, "record", "--out", "trace", "other/bin/python", "-E", "job.py")
    assert (status, output) == (2, "")
    assert f"{folder}/other/bin/python, cannot import" in error


@pytest.mark.slow
def test_a_script_by_its_path_keeps_its_own_python_only_if_that_has_allranks(folder):
    venv.create("other", symlinks=True)
    other = str(folder / "other/bin/python")
    (folder / "job.py").write_text(f"#!{other}\nimport sys\nprint(sys.executable)\n")
    (folder / "job.py").chmod(0o755)
    status, output, error = run(ALLRANKS, "record", "--out", "trace", "PYTHONPATH=", "./job.py")
    assert (status, Path(output).parent, error) == (0, BIN, "")
    assert read_command([f"PYTHONPATH={os.pathsep.join(sys.path)}", "./job.py"]).python.interpreter == other


@pytest.mark.slow
def test_the_installed_package_behind_a_console_script_is_the_users(folder):
    (folder / "site-packages").mkdir()
    (folder / "site-packages/model.py").write_text("class Cli:\n    main = lambda: 1 / 0\n")
    (folder / "bin/train").write_text(f"#!{sys.executable}\nimport sys\nfrom model import Cli\nsys.exit(Cli.main())\n")
    path = os.pathsep.join(["site-packages", *filter(None, [os.environ.get("PYTHONPATH")])])
    assert run(ALLRANKS, "record", "--out", "trace", f"PYTHONPATH={path}", "train")[0] == 1
    site = allranks.load("trace").site
    assert (Path(site.file).name, site.line) == ("model.py", 2)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--abort-on", "values,hang"], "'hang', which is no cause. Choose from: absent"),
        (["--out="], "is empty"),
    ],
)
def test_a_wrong_option_is_refused_before_the_program_starts(folder, flags, message):
    status, output, error = run(ALLRANKS, "record", "--out", "trace", *flags, "job.py")
    assert (status, output) == (2, "")
    assert message in error
