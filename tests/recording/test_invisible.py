"""A program under `record` prints, writes and exits as it does under `python`."""

import re
import shutil
import subprocess
import sys

import pytest

from tests.ranks import ALLRANKS, eventually
from tests.recording.corpus import CORPUS
from tests.recording.jobs import has_ended

pytestmark = pytest.mark.slow


def observe(folder, program, runner):
    for name, text in program.files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    shell = ["bash", "-c", f'ulimit -c 0; {program.before}; exec "$@"', "bash"]
    result = subprocess.run(
        [*shell, *runner, *program.words],
        cwd=folder,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=60,
        start_new_session=True,
    )
    eventually(lambda: has_ended(folder))
    paths = (path for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc")
    files = {str(path.relative_to(folder)): path.read_bytes() for path in paths}
    shutil.rmtree(folder)
    stderr = re.sub("0x[0-9a-f]+", "ADDRESS", result.stderr)
    return {"status": result.returncode, "stdout": result.stdout, "stderr": stderr, "files": files}


@pytest.mark.parametrize("name", CORPUS)
def test_a_recorded_program_behaves_as_a_plain_one(tmp_path, name):
    plain = observe(tmp_path / "work", CORPUS[name], [sys.executable])
    recorded = observe(tmp_path / "work", CORPUS[name], [ALLRANKS, "record", "--out", tmp_path / "trace"])
    assert recorded == plain
    assert list(tmp_path.glob("trace/run-*/rank-0"))
