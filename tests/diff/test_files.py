"""What the runs of `allranks diff SCRIPT` do to files. Each run here is a plain process with a rank's audit hook."""

import os
import pickle
import re
import subprocess
import sys
from pathlib import Path

import pytest

from allranks.frontends.cli.commands.diff import changes, remarks
from allranks.frontends.cli.commands.diff.files import SharedFiles
from allranks.protocol import file_uses

PRELUDE = """\
import ctypes, os, pickle, shutil, sys
from pathlib import Path
from allranks.rank.run import file_uses
file_uses.install(pickle.load(sys.stdin.buffer))
libc = ctypes.CDLL(None)
def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)
def write_natively(name, text):
    libc.write(libc.creat(name.encode(), 0o644), text.encode(), len(text))
"""


@pytest.fixture
def files(tmp_path, monkeypatch):
    for name in ("work", "scratch", "temporary"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "temporary"))
    return SharedFiles(str(tmp_path / "scratch"), [])


def run(turn, code):
    with turn as watch:
        subprocess.run([sys.executable, "-c", PRELUDE + code], input=pickle.dumps(watch), check=True)


def run_further(files, code, *, afresh=False):
    assert not files.keep()
    run(files.further_run(afresh=afresh), code)


def contents():
    return {str(path): path.is_file() and path.read_text() for path in Path().rglob("*")}


def notes(files):
    return " ".join([*remarks.on_reading(files), *remarks.on_what_remains(files)])


def test_the_notes_say_what_was_read_and_whose_files_remain(files, tmp_path):
    both = f"""
open("log", "a").write("line")
write("result", "1"), open("result").read(), write_natively("fields.h5", "1" * len(os.listdir()))
write("__pycache__/a.pyc", ""), write("jit/jit_step-{"a" * 64}-cache", ""), write("gone", ""), os.remove("gone")
"""
    run(files.first_run(), f"{both}\nwrite('../data/cache', ''), write('early/a', ''), write_natively('early/b', '')")
    run(files.second_run(), f"open('../data/cache'){both}\nwrite('late', '')")
    cache = tmp_path / "data/cache"
    assert notes(files) == (
        f"The second run read {cache}, which the first had written. These files remain: {cache}, "
        "early/ of the first run, which the second may have read; fields.h5, result of the second run, in place of "
        "the first's; late of the second run; log of both runs together."
    )


def test_all_that_a_further_run_does_is_undone(files):
    Path("old").mkdir()
    for name in ("old/a", "old/b", "notes"):
        Path(name).write_text("the user's")
    for turn in (files.first_run(), files.second_run()):
        run(turn, "write('out/weights', 'whole'), write_natively('out/shard', 'whole'), open('log', 'a').write('.')")
    os.symlink("out", "latest")
    before = contents()
    run_further(
        files,
        "shutil.rmtree('out'), write('out/weights', 'half'), write('more/half', ''), open('log', 'a').write('.')\n"
        "os.rename('old', 'older'), shutil.rmtree('older'), write('new', ''), os.replace('new', 'notes')\n"
        "os.remove('latest'), os.symlink('more', 'latest'), os._exit(0)",
    )
    assert contents() == before
    assert os.readlink("latest") == "out"
    assert notes(files).endswith("What the further runs wrote was undone.")


def test_a_run_afresh_finds_the_files_as_the_first_did(files):
    Path("count").write_text("0")
    count = "write('count', str(int(open('count').read()) + 1))\n"
    run(files.first_run(), count + "write('steps/1/state', '1')")
    run(files.second_run(), count + "shutil.rmtree('steps/1'), write('steps/2/state', '2')")
    before = contents()
    check = "assert os.listdir() == ['count'] and open('count').read() == '0'\n"
    run_further(files, check + count + "write('steps/1/state', '1')", afresh=True)
    assert contents() == before == {"count": "2", "steps": False, "steps/2": False, "steps/2/state": "2"}


def test_nothing_is_lost_that_another_program_may_have_written(files):
    with open("redirected", "w", buffering=1) as redirected:
        for turn in (files.first_run(), files.second_run()):
            run(turn, f"write_natively('fields.h5', 'whole'), write_natively('/proc/{os.getpid()}/cwd/redirected', '')")
        files.keep()
        with files.further_run(afresh=False):
            print("progress", file=redirected)
            Path("fields.h5").write_text("edited")
            Path("letter").write_text("new")
    assert contents() == {"fields.h5": "whole", "letter": "new", "redirected": "progress\n"}
    assert "New since the second run: letter." in notes(files)
    folder = re.search(r"another program wrote fields.h5 .* is in (\S+)\.", notes(files))[1]
    assert [path.read_text() for path in Path(folder).rglob("fields.h5")] == ["edited"]


def test_a_file_without_a_copy_is_named(tmp_path, files, monkeypatch):
    monkeypatch.setattr(file_uses, "MOST_KEPT_BYTES", 3)
    files = SharedFiles(str(tmp_path / "scratch"), [])
    run(files.first_run(), "write('cache', 'large')")
    run(files.second_run(), "write('weights', 'large')")
    assert files.keep() == {os.path.abspath("weights")}
    run(files.further_run(afresh=False), "write('cache', 'half')")
    assert "not put back for lack of a copy: cache." in notes(files)
    assert "cache of the first run" not in notes(files)


def test_a_large_folder_is_not_read_whole_and_none_of_it_is_taken_for_new(files, monkeypatch):
    monkeypatch.setattr(changes, "_MOST_IN_FOLDER", 5)
    for number in range(30):
        Path(f"image-{number}").touch()
        os.utime(f"image-{number}", (0, 0))
    run(files.first_run(), "for number in range(30): write(f'result-{number}', '')")
    assert {os.path.basename(path) for path in files.first.changed} == {f"result-{number}" for number in range(30)}
    assert not files.first.is_complete
