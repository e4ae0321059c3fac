"""What the runs of `allranks diff SCRIPT` do to files. Each run here is a plain process with a rank's audit hook."""

import errno
import os
import pickle
import re
import signal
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
ANOTHERS_ROW = "os.system('printf theirs, >> results.csv')\n"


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


def kept(files):
    """The copies in the folder that the notes name, by file and by when they were made."""
    folder = re.search(r" are in (\S+)\.", notes(files))[1]
    copies = [path for path in Path(folder).rglob("*") if path.is_file()]
    return {(path.name, path.relative_to(folder).parts[0]): path.read_text() for path in copies}


def test_what_only_its_time_ties_to_a_further_run_is_left_as_it_is(files):
    for number, turn in enumerate((files.first_run(), files.second_run())):
        run(turn, f"write_natively('fields.h5', 'whole'), write_natively('draft-{number}', 'first')")
    files.keep()
    with open("redirected", "w", buffering=1) as redirected, files.further_run(afresh=False):
        Path("fields.h5").write_text("edited")
        Path("draft-0").write_text("edited")
        Path("draft-1").rename("letter")
        print("progress", file=redirected)
    assert contents() == {"fields.h5": "edited", "draft-0": "edited", "letter": "first", "redirected": "progress\n"}
    assert "another program's work: draft-0, draft-1, fields.h5" in notes(files)
    assert kept(files) == {("fields.h5", "before-run-3"): "whole"}


def test_a_run_afresh_leaves_alone_what_other_jobs_keep_writing(files):
    Path("results.csv").write_text("old,")
    both = "open('results.csv', 'a').write('ours,'), write_natively('slurm.out', 'theirs'), write('state', '')\n"
    for turn in (files.first_run(), files.second_run()):
        run(turn, both)
    run_further(files, "assert sorted(os.listdir()) == ['results.csv', 'slurm.out']\n" + ANOTHERS_ROW, afresh=True)
    assert Path("results.csv").read_text() == "old,ours,ours,theirs,"


def test_the_rows_that_another_job_appends_to_a_shared_file_stay(files):
    Path("results.csv").write_text("old,")
    append = "open('results.csv', 'a').write('ours,')\n"
    run(files.first_run(), append)
    run_further(files, ANOTHERS_ROW + append)
    assert contents() == {"results.csv": "old,ours,theirs,ours,"}
    assert "another program's work: results.csv." in notes(files)


def test_the_file_that_takes_the_verdict_is_left_alone(files):
    with open("log", "a", buffering=1) as redirected:
        run(files.first_run(), "write('log', 'script ')")
        run_further(files, "write('log', 'again ')", afresh=True)
        print("verdict", file=redirected)
    assert contents() == {"log": "again verdict\n"}


def test_an_edit_between_two_further_runs_stays(files):
    run(files.first_run(), "write('settings', 'default')")
    run_further(files, "write('settings', 'half')")
    Path("settings").write_text("edited")
    run(files.further_run(afresh=False), "write('settings', 'half')")
    assert contents() == {"settings": "edited"}


def test_what_another_job_puts_into_a_folder_of_a_further_run_is_kept(files):
    ours = "write('runs/tmp/a', ''), write_natively('runs/tmp/b', ''), os.rename('runs/tmp', 'runs/ours')\n"
    run_further(files, ours + "write_natively('runs/theirs', 'weights')")
    assert contents() == {}
    assert kept(files) == {("theirs", "after-run-1"): "weights"}


def test_what_a_further_run_has_moved_is_not_deleted_for_lack_of_a_copy(files):
    Path("todo").mkdir()
    Path("todo/scan").write_text("precious")
    run_further(files, "sys.modules['allranks.protocol.file_uses'].Copies.keep = print\nos.rename('todo', 'done')")
    assert contents() == {"done": False, "done/scan": "precious"}


def test_nothing_is_put_back_through_a_link(files):
    Path("archive").mkdir()
    for name in ("best", "archive/weights"):
        Path(name).write_text("the user's")
    run(files.first_run(), "write('latest', 'second'), write('out/weights', 'second')")
    links = "os.remove('latest'), os.link('best', 'latest'), shutil.rmtree('out'), os.symlink('archive', 'out')"
    run_further(files, links)
    assert [Path(name).read_text() for name in ("best", "archive/weights")] == ["the user's"] * 2
    assert Path("latest").read_text() == "second"


def test_a_copy_that_a_full_disk_does_not_take_back_is_kept(files, monkeypatch):
    def fill_up(source, target, **_):
        Path(target).write_text("")
        raise OSError(errno.ENOSPC, "No space left on device")

    run(files.first_run(), "write('weights', 'whole')")
    files.keep()
    monkeypatch.setattr("shutil.copy2", fill_up)
    run(files.further_run(afresh=False), "write('weights', 'half')")
    assert contents() == {"weights": "half"}
    assert kept(files) == {("weights", "before-run-2"): "whole"}


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_waits_until_the_files_are_back(files, monkeypatch, number):
    told = file_uses.FileWatch.told
    run(files.first_run(), "write('weights', 'whole')")
    monkeypatch.setattr(file_uses.FileWatch, "told", lambda watch: signal.raise_signal(number) or told(watch))
    with pytest.raises((KeyboardInterrupt, SystemExit)):
        run_further(files, "write('weights', 'half')")
    assert contents() == {"weights": "whole"}


def test_a_file_without_a_copy_is_named(tmp_path, files, monkeypatch):
    monkeypatch.setattr(file_uses, "MOST_KEPT_BYTES", 3)
    files = SharedFiles(str(tmp_path / "scratch"), [])
    run(files.first_run(), "write('cache', 'large')")
    run(files.second_run(), "write('weights', 'large')")
    assert files.keep() == {os.path.abspath("weights")}
    run(files.further_run(afresh=False), "write('cache', 'half')")
    assert "could not be put back: cache." in notes(files)
    assert "cache of the first run" not in notes(files)


def test_a_large_folder_is_not_read_whole_and_none_of_it_is_taken_for_new(files, monkeypatch):
    monkeypatch.setattr(changes, "_MOST_IN_FOLDER", 5)
    for number in range(30):
        Path(f"image-{number}").touch()
        os.utime(f"image-{number}", (0, 0))
    run(files.first_run(), "for number in range(30): write(f'result-{number}', '')")
    assert {os.path.basename(path) for path in files.first.changed} == {f"result-{number}" for number in range(30)}
    assert not files.first.is_complete
